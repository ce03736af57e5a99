"""Loading a transformers checkpoint, and choosing its precision."""

import os
from collections.abc import Callable
from typing import Any

import torch

from gensocket.kit import OwnGenerators, UsageError, require
from gensocket.producers._models import hub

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


class Checkpoint:
    """A folder or a hub name. The cache comes first, so a second run needs no network."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None,
        extra: str,
        variant: str | None = None,
    ) -> None:
        self._library = require("transformers", extra)
        self._extra = extra
        self._name = os.path.expanduser(model)
        self._revision, self._variant = revision, variant

    @property
    def commit(self) -> str | None:
        """The hub commit that was loaded. A folder has none."""
        folder = None if os.path.isdir(self._name) else hub.cached(self._name, self._revision)
        return folder.name if folder else None

    def model(self, auto_class: str, dtype: torch.dtype) -> tuple[Any, list[str]]:
        """The model in `dtype`, and the names of the weights that the checkpoint lacks."""
        # Casting it afterwards would also round what must stay float32, such as rotary angles.
        with OwnGenerators(0):
            model, report = self.load(
                auto_class, dtype=dtype, variant=self._variant, output_loading_info=True
            )
        self._revision = self.commit or self._revision  # What is fetched later must match it.
        return model.eval(), sorted(report["missing_keys"])

    def tokenizer(self) -> Any:
        """The whole tokenizer. transformers would build one from whichever files it finds."""
        fetch = False
        if not os.path.isdir(self._name) and not all(map(self._cached, _TOKENIZER_FILES)):
            try:
                hub.list_files(self._name, self._revision)
                fetch = True
            except UsageError:
                # `hf download` fills a cache without noting which files do not exist.
                if not self._cached("tokenizer_config.json"):
                    raise
        return self.load("AutoTokenizer", fetch=fetch, check=_check_vocabulary)

    def load(
        self,
        auto_class: str,
        *,
        fetch: bool = False,
        check: Callable[[Any], Any] = lambda loaded: loaded,
        **options: Any,
    ) -> Any:
        """`fetch` goes straight to the hub. `check` raises `ValueError` if files were missing."""
        load = getattr(self._library, auto_class).from_pretrained
        # Left unset, transformers would stop to ask on the terminal.
        options.update(revision=self._revision, trust_remote_code=False)
        with hub.explained(self._name, f"the {auto_class} of", self._extra):
            if not fetch:
                try:
                    return check(load(self._name, local_files_only=True, **options))
                except (OSError, ValueError):
                    if os.path.isdir(self._name):
                        raise
                hub.list_files(self._name, self._revision)
            return check(load(self._name, **options))

    def _cached(self, file: str) -> Any:
        """The file's path, another true value if it is known not to exist, or `None`."""
        from huggingface_hub import try_to_load_from_cache

        try:
            return try_to_load_from_cache(self._name, file, revision=self._revision)
        except ValueError:  # Not a hub name, which asking the hub will report.
            return None


def _check_vocabulary(tokenizer: Any) -> Any:
    # With no files, a tokenizer has its special tokens, and perhaps SentencePiece's space.
    built_in = {*tokenizer.all_special_tokens, *getattr(tokenizer, "added_tokens_encoder", ()), "▁"}
    if tokenizer.get_vocab().keys() <= built_in:
        raise ValueError(
            "its tokenizer has no vocabulary. Save the tokenizer's files beside the model, with "
            "tokenizer.save_pretrained."
        )
    return tokenizer
