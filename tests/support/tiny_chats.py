"""Chat models of twelve words, with random weights."""

import torch
import transformers
from tiny_transformers import WORDS, save_with_words

VOCABULARY = [*WORDS, "system", "user", "assistant", "\ufffd"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
PROMPTS = ["a", "b c d e f g a b", "c d", "g g g g", "e", "f a b"]


def save_chat(folder, family="llama", template=TEMPLATE, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        **dict(vocab_size=12, hidden_size=16, num_hidden_layers=2, num_attention_heads=2),
        **dict(intermediate_size=16, num_key_value_heads=2, max_position_embeddings=40),
        **dict(bos_token_id=0, eos_token_id=0, pad_token_id=0, initializer_range=0.4),
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    save_with_words(model, folder, VOCABULARY)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return model.eval().requires_grad_(False)


def said(ids):
    return " ".join(VOCABULARY[token] for token in ids)


def parts(batch):
    """Each sample's prompt and answer, as words."""
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    return [
        (said(ids[(mask == 1) & (labels < 0)]), said(labels[labels >= 0]))
        for ids, mask, labels in rows
    ]
