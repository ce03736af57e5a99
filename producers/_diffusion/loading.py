"""Finding a checkpoint, and saying briefly why it cannot be had."""

import logging
import re
from pathlib import Path
from typing import Any

import torch

from gensocket._errors import UsageError

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def load_pipeline(
    model: str, revision: str | None, variant: str | None, precision: str, device: torch.device
) -> tuple[Any, str | None]:
    """The diffusers pipeline in a folder or on the hub, and its commit if it has one."""
    dtype = DTYPES.get(precision, torch.float16 if device.type == "cuda" else torch.float32)
    folder = Path(model).expanduser()
    if folder.is_dir():
        return _read(folder, model, dtype), None
    if not _HUB_NAME.fullmatch(model):
        raise UsageError(
            f"No model at {model!r}. Set model to a pipeline's folder, or to a hub name such as "
            "google/ddpm-cifar10-32."
        )
    from huggingface_hub import try_to_load_from_cache

    # The cache comes first, so a run starts at once offline and keeps the weights that it had.
    index = try_to_load_from_cache(model, "model_index.json", revision=revision)
    if isinstance(index, str):
        folder = Path(index).parent
        try:
            return _read(folder, model, dtype), folder.name
        except UsageError as error:
            log.info("The cached copy is incomplete: %s", error)
    folder = _download(model, revision)
    return _read(folder, model, dtype), folder.name


def _download(model: str, revision: str | None) -> Path:
    from diffusers import DiffusionPipeline
    from huggingface_hub import model_info

    try:
        # Asked first because it fails at once and says why, where a download retries.
        files = {file.rfilename for file in model_info(model, revision=revision).siblings or ()}
    except Exception as error:  # The HTTP library, and so its errors, varies with the release.
        raise UsageError(_hub_failure(model, revision, error)) from error
    if "model_index.json" not in files:
        raise UsageError(f"{model!r} is not a diffusers pipeline: it has no model_index.json.")
    log.info("Downloading %s", model)
    try:
        return Path(DiffusionPipeline.download(model, revision=revision))
    except Exception as error:
        raise UsageError(
            f"Downloading {model!r} failed: {_first_line(error)} Check the network and the free "
            "disk space; a gated model needs `hf auth login`."
        ) from error


def _hub_failure(model: str, revision: str | None, error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        at = f" at revision {revision!r}" if revision else ""
        return (
            f"No model {model!r}{at}: it is not a folder here, and the hub answered {status}. "
            "Check the name; a private or gated model needs `hf auth login`."
        )
    return (
        f"{model!r} is not a folder or in the cache, and the hub cannot be reached "
        f"({_first_line(error)}). Connect once to download it, or set model to a local folder."
    )


def _read(folder: Path, model: str, dtype: torch.dtype) -> Any:
    if not (folder / "model_index.json").is_file():
        raise UsageError(
            f"{model!r} has no model_index.json. Set model to the folder that a diffusers "
            "pipeline's save_pretrained wrote."
        )
    import diffusers
    from diffusers.utils import is_accelerate_available

    release = tuple(int(part) for part in diffusers.__version__.split(".")[:2])
    # Releases before 0.43 may know only the old name, and later ones warn about it.
    key = "dtype" if release >= (0, 43) else "torch_dtype"
    try:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            folder, low_cpu_mem_usage=is_accelerate_available(), **{key: dtype}
        )
    except ImportError as error:
        raise UsageError(
            f"{model!r} needs a library that is missing: {_first_line(error)} "
            'For text encoders, run in your gensocket checkout: pip install ".[text]"'
        ) from error
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(f"Cannot load the pipeline {model!r}: {_first_line(error)}") from error
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
