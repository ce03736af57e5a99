"""Reading a checkpoint in the right precision, from a folder, a single file or the hub."""

import copy
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable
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
    if not isinstance(model, str):
        if (revision, variant) != (None, None):
            raise UsageError("revision and variant choose files. Unset them for a loaded pipeline.")
        return _copy(model, precision), None
    path = Path(model).expanduser()
    if path.is_dir():
        return _read_folder(path, model, variant, precision, device), None
    if path.is_file():
        if variant is not None:
            raise UsageError(f"{model!r} is a single file, which has no variants. Unset variant.")
        return _read_file(path, model, precision, device), None
    if not hub.HUB_NAME.fullmatch(model) or path.suffix in single_file.SUFFIXES:
        raise UsageError(
            f"No model at {model!r}. Set model to a pipeline's folder, a checkpoint file, or a hub "
            "name such as google/ddpm-cifar10-32."
        )
    folder, fix = hub.cached(model, revision), ""
    if folder and (folder / INDEX).is_file():
        revision = folder.name
        try:
            if variant or not (only := _choose_variant(_files(folder), model, None)):
                return _read_folder(folder, model, variant, precision, device), folder.name
            # The samples must not depend on which weights another run cached.
            fix = f" To use the weights that are cached, set variant={only}."
        except UsageError as error:
            log.info("The cached copy is incomplete: %s", error)
    try:
        folder = _download(model, revision, variant)
    except UsageError as error:
        raise UsageError(f"{error}{fix}") from error
    return _read_folder(folder, model, variant, precision, device), folder.name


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
    return _settle(pipeline)


def _files(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.glob("*/*")]


def _choose_variant(files: Iterable[str], model: str, wanted: str | None) -> str | None:
    """`wanted`, or else the plain weights, or else the one variant that fills their gaps."""
    parts: dict[str, set[str | None]] = defaultdict(set)
    for match in map(hub.WEIGHTS.fullmatch, files):
        if match and match.string.count("/") == 1:
            parts[match["part"]].add(match["variant"])
    known = sorted({name for names in parts.values() for name in names if name})
    if wanted is not None and wanted not in known:
        raise UsageError(
            f"{model!r} has no variant {wanted!r}. Set variant to {' or '.join([*known, 'null'])}."
        )
    gaps = [names for names in parts.values() if None not in names]
    if wanted is not None or not gaps:
        return wanted
    fitting = [name for name in known if all(name in names for names in gaps)]
    if len(fitting) != 1:
        raise UsageError(f"{model!r} has no plain weights. Set variant to {' or '.join(known)}.")
    return fitting[0]


def _download(model: str, revision: str | None, variant: str | None) -> Path:
    from diffusers import DiffusionPipeline

    files = hub.list_files(model, revision)
    if INDEX not in files:
        raise UsageError(
            f"{model!r} is not a diffusers pipeline: it has no {INDEX}. If it holds a single "
            "checkpoint file, download that and set model to its path."
        )
    variant = _choose_variant(files, model, variant)
    with hub.downloading(model):
        return Path(DiffusionPipeline.download(model, revision=revision, variant=variant))


def _read_folder(
    folder: Path, model: str, variant: str | None, precision: str, device: torch.device
) -> Any:
    if not (folder / INDEX).is_file():
        raise UsageError(
            f"{model!r} has no {INDEX}. Set model to the folder that a diffusers "
            "pipeline's save_pretrained wrote, or to a checkpoint file."
        )
    import diffusers
    from diffusers.utils import is_accelerate_available

    variant = _choose_variant(_files(folder), model, variant)
    with hub.explained(model, "the pipeline", "text"):
        index = json.loads((folder / INDEX).read_bytes())
        dtypes = dtypes_for(index, precision, device)
        if "IFSafetyChecker" in str(index.get("safety_checker")):
            from diffusers.pipelines.deepfloyd_if import IFSafetyChecker

            # It skips the call that would set this, without which transformers 5 cannot load it.
            IFSafetyChecker.all_tied_weights_keys = {}
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            folder,
            variant=variant,
            low_cpu_mem_usage=is_accelerate_available(),
            dtype=dtypes,
        )
    return _finish(pipeline, folder, model)


def _read_file(file: Path, model: str, precision: str, device: torch.device) -> Any:
    import diffusers

    with hub.explained(model, "the pipeline", "text"):
        folder = single_file.configs_for(file, model)
        index = json.loads((folder / INDEX).read_bytes())
        dtype, *others = dtypes_for(index, precision, device).values()
        if others:
            raise UsageError(f"{model!r} cannot run in float16 from one file. Set dtype=bfloat16.")
        cls = getattr(diffusers, index["_class_name"])
        pipeline = single_file.read_file(cls, file, folder, model, dtype=dtype)
    return _finish(pipeline, folder, model)


def _finish(pipeline: Any, folder: Path, model: str) -> Any:
    for name in pipeline.config:
        part: Any = vars(pipeline).get(name)
        # Without its files a tokenizer loads empty, and every prompt would be ignored.
        if files := getattr(part, "vocab_files_names", None):
            names = {*files.values(), "tokenizer.json", "tekken.json"}
            if not any((folder / name / file).is_file() for file in names):
                raise UsageError(f"{model!r} has no vocabulary in {name}/. Copy it again, whole.")
    return _settle(pipeline)


def _settle(pipeline: Any) -> Any:
    """Undo what the libraries assume where a checkpoint is silent."""
    for part in vars(pipeline).values():
        # Such a model learned unscaled latents, but diffusers fills in Stable Diffusion's factor.
        is_vq = type(part).__name__ == "VQModel"
        if is_vq and "scaling_factor" in part.config.get("_use_default_values", ()):
            part.register_to_config(scaling_factor=1.0)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
