"""Stand-ins for the default models: the same architectures with random weights, as folders."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import processes
from benchmarks.gpu.parts import Bench
from gensocket.producers._diffusion.solver_file import SHIPPED, mark_of, read_fitted, write_fitted

DDPM = "google/ddpm-cifar10-32"


def _saved(bench: Bench, name: str, save: Callable[[Path, bool], None]) -> str:
    path = bench.scratch / "models" / name
    if not path.exists():
        torch.manual_seed(0)
        # Its part may be ended half-way through this.
        save(path.with_suffix(".partial"), bench.rehearsal)
        path.with_suffix(".partial").rename(path)
    return str(path)


def apart(model: Callable[[Bench], str], bench: Bench) -> str:
    """A model's folder, made in a child so that this process can still fork users of CUDA."""
    child = processes.CONTEXT.Process(target=model, args=(bench,))
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError("Building the model failed. Its error is above.")
    return model(bench)


def _ddpm(folder: Path, tiny: bool) -> None:
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=32,
        block_out_channels=(8, 8, 8, 8) if tiny else (128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1 if tiny else 2,
        norm_num_groups=2 if tiny else 32,
        norm_eps=1e-6,
        attention_head_dim=None,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )
    DDPMPipeline(unet, DDPMScheduler(variance_type="fixed_large")).save_pretrained(folder)
    fitted = read_fitted(SHIPPED[DDPM])
    fitted.mark = mark_of(unet)
    write_fitted(folder / "solver.json", fitted)


def _dinov2(folder: Path, tiny: bool) -> None:
    from transformers import Dinov2Config, Dinov2Model

    width, layers = (12, 1) if tiny else (384, 12)
    config = Dinov2Config(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=6,
        image_size=518,
        patch_size=14,
    )
    Dinov2Model(config).save_pretrained(folder)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "crop_size": {"height": 224, "width": 224},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def _gpt2(folder: Path, tiny: bool) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    size, width, layers = (100, 12, 1) if tiny else (50257, 768, 6)
    config = GPT2Config(
        vocab_size=size, n_embd=width, n_layer=layers, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(folder)
    _words(folder, size)


def _smollm(folder: Path, tiny: bool) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    size, width, layers = (100, 18, 1) if tiny else (49152, 576, 30)
    config = LlamaConfig(
        vocab_size=size,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        initializer_range=0.1,
        pad_token_id=0,
    )
    model = LlamaForCausalLM(config)
    model.generation_config.eos_token_id = list(range(0, size, 16))  # Answers of many lengths.
    model.save_pretrained(folder)
    _words(folder, size)
    (folder / "chat_template.jinja").write_text("w2 w3 w4 {{ messages[0].content }} w5")


def _words(folder: Path, size: int) -> None:
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from tokenizers.pre_tokenizers import WhitespaceSplit
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({f"w{number}": number for number in range(size)}, unk_token="w1"))
    words.pre_tokenizer = WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w0", eos_token="w0")
    tokenizer.save_pretrained(folder)


ddpm = partial(_saved, name=DDPM, save=_ddpm)
dinov2 = partial(_saved, name="facebook/dinov2-small", save=_dinov2)
gpt2 = partial(_saved, name="distilbert/distilgpt2", save=_gpt2)
smollm = partial(_saved, name="HuggingFaceTB/SmolLM2-135M-Instruct", save=_smollm)


def diffusion_options(bench: Bench) -> dict[str, str | int]:
    """What gives the stand-in the default model's solver, which `auto` picks by the hub name."""
    options: dict[str, str | int] = {
        "scheduler": str(bench.scratch / "models" / DDPM / "solver.json")
    }
    return options | ({"batch_size": 1} if bench.rehearsal else {})
