"""Loading a model with its tokenizer or processor, and choosing its precision."""

import functools
import os
import re
from typing import Any

import torch

from gensocket.kit import OwnGenerators, UsageError, require
from gensocket.producers._models.hub import Repository

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def check_dtype(name: str) -> str:
    if name not in ("auto", *DTYPES):
        raise UsageError(f"dtype must be one of {['auto', *DTYPES]}, not {name!r}.")
    return name


def dtype_for(name: str, device: torch.device) -> torch.dtype:
    """`auto` is half precision on a GPU: bfloat16, which cannot overflow, where it is native."""
    if name != "auto":
        return DTYPES[name]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def leave_out_cudnn_attention(device: torch.device) -> None:
    """For inputs of many lengths. New GPUs prefer cuDNN, which builds a plan for each shape.

    Torch has one switch for the process. It stays off, since turning it on again between calls
    would make another thread's kernels, and so its bits, depend on timing.
    """
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


class _Float32Sums(torch.nn.Linear):
    """Multiplies in the weight's half precision, on tensor cores, and does not round the sums."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, input.shape[-1]).to(self.weight.dtype)
        sums = torch.mm(rows, self.weight.T, out_dtype=torch.float32)
        if self.bias is not None:
            sums += self.bias
        return sums.unflatten(0, input.shape[:-1])


def run_in_float32(head: torch.nn.Module, device: torch.device) -> None:
    """Logits can lie near -100, where bfloat16 has steps of 0.5: a factor of 1.6 in probability."""
    has_out_dtype = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    if has_out_dtype and type(head) is torch.nn.Linear and head.weight.dtype != torch.float32:
        head.__class__ = _Float32Sums
        return
    for name, weight in list(head.named_parameters(recurse=False)):
        if weight.dtype in (torch.float16, torch.bfloat16):
            # A new parameter, because the embeddings may share the old one.
            setattr(head, name, torch.nn.Parameter(weight.detach().float(), requires_grad=False))
    head.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))


class Checkpoint(Repository):
    """A model in a folder or on the hub, or in the subfolder `part` of either."""

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None, extra: str, part: str = ""
    ) -> None:
        super().__init__(model, revision)
        self._extra, self.part = extra, part

    def load(self, kind: str) -> Any:
        """What a class of transformers reads, such as a config or a processor."""
        return self.read(f"the {kind} of", self._reader(kind))

    def model(
        self, kind: str, dtype: torch.dtype, library: str = "transformers"
    ) -> tuple[Any, list[str]]:
        """The model in `dtype`, and the names of the weights that the checkpoint lacks."""

        def read(**options: Any) -> Any:
            variant = self.variant(re.escape(self.part), None, options["local_files_only"])
            # Casting it afterwards would also round what must stay float32, such as rotary angles.
            options.update(dtype=dtype, variant=variant, output_loading_info=True)
            with OwnGenerators(0):
                return self._reader(kind, library)(**options)

        model, report = self.read(f"the {kind} of", read)
        return model.eval(), sorted(report["missing_keys"])

    def tokenizer(self) -> Any:
        """The whole tokenizer. transformers would build one from whichever files it finds."""
        load, cached = self._reader("AutoTokenizer"), True
        if not self.is_local and not all(map(self._is_known, _TOKENIZER_FILES)):
            try:
                cached = not self.files
            except UsageError:
                # `hf download` fills a cache without noting which files do not exist.
                if not self._is_known(_TOKENIZER_FILES[0]):
                    raise
        return self.read("the tokenizer of", lambda **how: _with_words(load(**how)), cached)

    def _reader(self, kind: str, library: str = "transformers") -> Any:
        load = getattr(require(library, self._extra), kind).from_pretrained
        # Left unset, transformers would stop to ask on the terminal.
        return functools.partial(load, self.name, subfolder=self.part, trust_remote_code=False)

    def _is_known(self, file: str) -> bool:
        """Whether the cache has the file, or has noted that there is none."""
        from huggingface_hub import try_to_load_from_cache

        path, commit = os.path.join(self.part, file), self.commit
        return bool(commit and try_to_load_from_cache(self.name, path, revision=commit))


def _with_words(tokenizer: Any) -> Any:
    # With no files, a tokenizer has its special tokens, and perhaps SentencePiece's space.
    built_in = {*tokenizer.all_special_tokens, *getattr(tokenizer, "added_tokens_encoder", ()), "▁"}
    if tokenizer.get_vocab().keys() <= built_in:
        raise ValueError(
            "its tokenizer has no vocabulary. Save the tokenizer's files beside the model, with "
            "tokenizer.save_pretrained."
        )
    return tokenizer
