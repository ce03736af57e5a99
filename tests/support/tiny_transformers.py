"""Transformers models of the real classes, with random weights, that need no download."""

import tokenizers
import torch
import transformers

WORDS = ["<end>", *"abcdefg"]


def gpt2(**options):
    torch.manual_seed(0)
    sizes = dict(vocab_size=8, n_positions=32, n_embd=16, n_layer=1, n_head=1)
    config = transformers.GPT2Config(**sizes, initializer_range=0.4, **options)
    return transformers.GPT2LMHeadModel(config)


def llama(**options):
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes, **options))


def vit():
    torch.manual_seed(0)
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, num_labels=3))


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    return transformers.ResNetModel(config)


def save_with_words(model, folder, order=WORDS):
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(order)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    return model.eval()


def save_with_processor(model, folder):
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return model.eval()


def words(template="$A", **options):
    """A tokenizer that also has `<s>` (8), `</s>` (9) and `<pad>` (10), and adds `template`."""
    numbers = {word: n for n, word in enumerate([*WORDS, "<s>", "</s>", "<pad>"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[(name, numbers[name]) for name in ("<s>", "</s>")]
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **options)
