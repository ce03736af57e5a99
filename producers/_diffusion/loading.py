"""Reading a checkpoint in the right precision, from a folder, a single file or the hub."""

import copy
import functools
import json
import logging
import os
from pathlib import Path
from typing import Any

import torch

from gensocket.kit import UsageError
from gensocket.producers._diffusion import single_file
from gensocket.producers._models import hub
from gensocket.producers._models.checkpoint import DTYPES
from gensocket.producers._models.hub import INDEX

log = logging.getLogger(__name__)

# Like the UNets, these were published for float16. Later transformers overflow it.
_FLOAT16 = ("DiT", "PixArt", "StableDiffusion3", "HunyuanDiT", "AuraFlow")
_PARTS = "[^/]+"


def check_model(model: Any) -> Any:
    """A name or path as a string, or a loaded pipeline."""
    if isinstance(model, str | os.PathLike) and str(model):
        return os.fspath(model)
    if not any(kind.__name__ == "DiffusionPipeline" for kind in type(model).__mro__):
        raise UsageError(
            f"model must be a hub name, a folder or a pipeline, not {type(model).__name__}. "
            "Give a network with its scheduler, as in DDPMPipeline(unet, scheduler)."
        )
    return model


def name_of(model: Any) -> str:
    return model if isinstance(model, str) else str(model.name_or_path or type(model).__name__)


def load_pipeline(
    model: Any, revision: str | None, variant: str | None, precision: str, device: torch.device
) -> tuple[Any, str | None]:
    """The diffusers pipeline in a folder, a file or on the hub, and its commit if it has one."""
    commit, dtypes = None, functools.partial(dtypes_for, precision=precision, device=device)
    if not isinstance(model, str):
        if (revision, variant) != (None, None):
            raise UsageError("revision and variant choose files. Unset them for a loaded pipeline.")
        pipeline = _copy(model, precision)
    elif (file := Path(model).expanduser()).is_file():
        if variant is not None:
            raise UsageError(f"{model!r} is a single file, which has no variants. Unset variant.")
        with hub.explained(model, "the pipeline"):
            pipeline = _read(single_file.configs_for(file), dtypes, file=file)
    else:
        repository = hub.Repository(model, revision)
        pipeline, commit = _from_repository(repository, variant, dtypes), repository.commit
    for part in vars(pipeline).values():
        # Such a model learned unscaled latents, but diffusers fills in Stable Diffusion's factor.
        is_vq = type(part).__name__ == "VQModel"
        if is_vq and "scaling_factor" in part.config.get("_use_default_values", ()):
            part.register_to_config(scaling_factor=1.0)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, commit


def dtypes_for(
    index: dict[str, Any], precision: str, device: torch.device
) -> dict[str, torch.dtype]:
    """The `default` precision for the pipeline that `index` describes, and any part's own."""
    family = str(index.get("_class_name"))
    if "ScoreSde" in str(index.get("scheduler")):
        # Half precision spoils their Fourier features, and their noise levels overflow it.
        if precision not in ("auto", "float32"):
            log.warning("Score-based models need float32, so dtype=%s is not used.", precision)
        return {"default": torch.float32}
    if precision != "auto":
        dtype = DTYPES[precision]
    elif device.type != "cuda":
        dtype = torch.float32
    else:
        dtype = torch.float16 if "unet" in index or family.startswith(_FLOAT16) else torch.bfloat16
    # Sana's text encoder and autoencoder overflow float16.
    if dtype == torch.float16 and family.startswith("Sana"):
        return {"default": dtype, "text_encoder": torch.bfloat16, "vae": torch.bfloat16}
    return {"default": dtype}


def _copy(loaded: Any, precision: str) -> Any:
    """We change a pipeline's parts, and its owner may go on using or training them."""
    pipeline = copy.deepcopy(loaded)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    if precision != "auto":
        pipeline.to(DTYPES[precision])
    return pipeline


def _from_repository(repository: hub.Repository, variant: str | None, dtypes: Any) -> Any:
    from diffusers import DiffusionPipeline

    def read(revision: str | None, local_files_only: bool) -> Any:
        chosen = repository.variant(_PARTS, variant, cached=local_files_only)
        if not local_files_only:
            DiffusionPipeline.download(name, revision=revision, variant=chosen)
        return _read(repository.folder, dtypes, chosen)

    name = repository.name
    is_hub_name = hub.HUB_NAME.fullmatch(name) and not name.endswith(single_file.SUFFIXES)
    if not (repository.is_local or is_hub_name):
        raise UsageError(
            f"No model at {name!r}. Set model to a pipeline's folder, a checkpoint file, or a hub "
            "name such as google/ddpm-cifar10-32."
        )
    if (index := repository.file(INDEX)) is None:
        raise UsageError(
            f"{name!r} has no {INDEX}. Set model to what a diffusers pipeline's save_pretrained "
            "wrote, or to the path of a checkpoint file."
        )
    try:
        return repository.read("the pipeline", read)
    except UsageError as error:
        cached = set().union(*hub.variants_in(hub.files_in(index.parent), _PARTS))
        if not (variant or repository.is_local) and (only := min(filter(None, cached), default="")):
            raise UsageError(f"{error} For the cached weights, set variant={only}.") from error
        raise


def _read(folder: Any, dtypes: Any, variant: str | None = None, file: Path | None = None) -> Any:
    """The pipeline that `folder` describes, with its own weights or those of `file`."""
    import diffusers

    index = json.loads((folder / INDEX).read_bytes())
    if "IFSafetyChecker" in str(index.get("safety_checker")):
        from diffusers.pipelines.deepfloyd_if import IFSafetyChecker

        # It skips the call that would set this, without which transformers 5 cannot load it.
        IFSafetyChecker.all_tied_weights_keys = {}
    if file:
        cls = getattr(diffusers, index["_class_name"])
        pipeline = single_file.read_file(cls, file, folder, dtypes(index))
    else:
        lean = diffusers.utils.is_accelerate_available()
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            folder, variant=variant, low_cpu_mem_usage=lean, dtype=dtypes(index)
        )
    for name, part in vars(pipeline).items():
        # Without its files a tokenizer loads empty, and every prompt would be ignored.
        if name in index and (files := getattr(part, "vocab_files_names", None)):
            names = {*files.values(), "tokenizer.json", "tekken.json"}
            if not any((folder / name / one).is_file() for one in names):
                raise ValueError(f"it has no vocabulary in {name}/. Copy it again, whole.")
    return pipeline
