"""Loading a transformers checkpoint, and saying briefly why it cannot be had."""

import os
from pathlib import Path
from typing import Any

import torch

from gensocket._errors import UsageError
from gensocket._extras import require
from gensocket.producers._own_generators import OwnGenerators

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def check_dtype(name: str) -> str:
    if name not in ("auto", *_DTYPES):
        raise UsageError(f"dtype must be one of {['auto', *_DTYPES]}, not {name!r}.")
    return name


def dtype_for(name: str, device: torch.device) -> torch.dtype:
    """`auto` is half precision on a GPU: bfloat16, which cannot overflow, where it is native."""
    if name != "auto":
        return _DTYPES[name]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


class Checkpoint:
    """A folder or a hub name. The cache comes first, so a second run needs no network."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None, extra: str) -> None:
        self._library = require("transformers", extra)
        self._extra = extra
        self._name = os.path.expanduser(model)
        self._revision = revision

    @property
    def commit(self) -> str | None:
        """The hub commit that was loaded. A folder has none."""
        from huggingface_hub import try_to_load_from_cache

        if os.path.isdir(self._name):
            return None
        config = try_to_load_from_cache(self._name, "config.json", revision=self._revision)
        return Path(config).parent.name if isinstance(config, str) else None

    def model(self, auto_class: str) -> tuple[Any, list[str]]:
        """The model, and the names of the weights that the checkpoint lacks."""
        with OwnGenerators(0):
            model, report = self.load(auto_class, output_loading_info=True)
        return model.eval(), sorted(report["missing_keys"])

    def load(self, auto_class: str, **options: Any) -> Any:
        load = getattr(self._library, auto_class).from_pretrained
        # Left unset, transformers would stop to ask on the terminal.
        options.update(revision=self._revision, trust_remote_code=False)
        try:
            try:
                return load(self._name, local_files_only=True, **options)
            except (OSError, ValueError):
                if os.path.isdir(self._name):
                    raise
            self._check_hub()
            return load(self._name, **options)
        except UsageError:
            raise
        except ImportError as error:
            raise UsageError(
                f"{self._name!r} needs a library that is missing: {_brief(error)} "
                f'In your gensocket checkout, run: pip install ".[{self._extra}]"'
            ) from error
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Cannot load {self._name!r} with {auto_class}: {_brief(error)}"
            ) from error

    def _check_hub(self) -> None:
        """Asking fails at once, where a download would retry for a minute."""
        from huggingface_hub import model_info

        try:
            model_info(self._name, revision=self._revision)
        except Exception as error:  # The HTTP library, and so its errors, varies with the release.
            raise UsageError(
                f"No model {self._name!r}: it is not a folder or in the cache, and asking the hub "
                f"failed ({_brief(error)}). Check the name and the network; a private or gated "
                "model needs `hf auth login`."
            ) from error


def _brief(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
