"""Choosing how to run what `model` names."""

import inspect
import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from gensocket.kit import UsageError, require
from gensocket.producers._encode.function import Function
from gensocket.producers._encode.request import FROM_LOGITS, SOFTMAXED, Request
from gensocket.producers._encode.runner import Runner
from gensocket.producers._encode.sequence import SequenceModel
from gensocket.producers._encode.sound import Sound
from gensocket.producers._encode.tokens import Tokens
from gensocket.producers._encode.vision import Vae, Vision
from gensocket.producers._models.checkpoint import Checkpoint, run_in_float32
from gensocket.producers._models.hub import INDEX, Repository, explained

_TEXT_FIELDS = re.compile(r".*input_ids|text|caption|prompt")
_PROCESSED = ("input_values", "input_features", "inputs")
_VAE_PARTS = ("vae", "vqvae", "movq")
_SCALING = ("scaling_factor", "shift_factor", "latents_mean")
# These give T5 no mask, and their denoisers read its states at the padding too.
_UNMASKED = re.compile(r"Flux(?!2)|StableDiffusion3|CogView3|CogVideoX")


def own_runner(model: Any, request: Request) -> Runner:
    """For a module or function. The libraries' own classes run as they do when named."""
    libraries = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    takes_ids = getattr(model, "main_input_name", None) == "input_ids"
    if request.output == "latent" and "diffusers" in libraries:
        return Vae(model, request, own=True)
    if libraries[0] == "transformers" and takes_ids and request.output != "latent":
        origin = Checkpoint(model.name_or_path, None, "text") if model.name_or_path else None
        return SequenceModel(model, request, Tokens(request, origin), own=True)
    return Function(model, request)


def named_runner(
    name: str, revision: str | None, subfolder: str | None, first: Any, request: Request
) -> Runner:
    """`first` names the first input, which decides for a model of both images and text."""
    repository = Repository(name, revision)
    top = repository.file(INDEX, "config.json")
    config = _json(top)
    family = str(config.get("_class_name")) if top and top.name == INDEX else None
    # A pipeline's index gives the library and the class of each part.
    parts = {key: kind[-1] for key, kind in config.items() if isinstance(kind, list) and any(kind)}
    part = subfolder or (_usual_part(name, parts, request.output) if family else "")
    if part and not (config := _json(repository.file(os.path.join(part, "config.json")))):
        fix = f"Set subfolder to one of {list(parts)}" if family else "Check subfolder"
        raise UsageError(f"{name!r} has no model in {part}/. {fix}.")
    checkpoint = Checkpoint(name, revision, "text" if part else "models", part)
    words = part.replace("text_encoder", "tokenizer")
    if "_class_name" in config:
        runner = _diffusers(checkpoint, config, family, request)
    elif family and words != part and words in parts:
        is_clip = str(config.get("model_type")).startswith("clip")
        tokens = Tokens(request, Checkpoint(name, revision, "text", words))
        tokens.length = tokens.length or _pipeline_length(family, is_clip, tokens.tokenizer)
        masks = bool(config.get("use_attention_mask")) if is_clip else not _UNMASKED.match(family)
        runner = _transformers(checkpoint, "input_ids", request, tokens, masks)
    else:
        runner = _transformers(checkpoint, first, request, Tokens(request, checkpoint))
    runner.about |= {"revision": checkpoint.commit} | ({"subfolder": part} if part else {})
    return runner


def _json(file: Path | None) -> dict[str, Any]:
    with explained(str(file), "the config"):
        return dict(json.loads(file.read_bytes())) if file else {}


def _usual_part(name: str, parts: dict[str, str], output: str | None) -> str:
    if output == "hidden" and "text_encoder" in parts:
        if "text_encoder_2" in parts or not re.match("CLIP|U?M?T5", parts["text_encoder"]):
            raise UsageError(
                f"The denoiser of {name!r} takes several encoders, an earlier layer or a templated "
                "prompt, and hidden is one encoder's last state. If that is what you want, name "
                "the encoder: subfolder=text_encoder, or in latents, text_encoder=text_encoder."
            )
        return "text_encoder"
    if output == "latent" and (found := [part for part in _VAE_PARTS if part in parts]):
        return found[0]
    raise UsageError(
        f"{name!r} is a pipeline with no usual part for output={output}. Set subfolder to one of "
        f"{list(parts)}. output=latent takes a VAE, and output=hidden text_encoder."
    )


def _pipeline_class(family: str) -> Any:
    return getattr(require("diffusers", "text"), family, None)


def _pipeline_length(family: str, is_clip: bool, tokenizer: Any) -> int | None:
    """The length that the pipeline pads its prompts to."""
    if not is_clip and (pipeline := _pipeline_class(family)):
        stated = inspect.signature(pipeline.__call__).parameters.get("max_sequence_length")
        if stated and isinstance(stated.default, int):
            return stated.default
    # A tokenizer that has no limit states a huge one.
    return int(tokenizer.model_max_length) if tokenizer.model_max_length <= 4096 else None


def _diffusers(checkpoint: Checkpoint, config: Any, family: str | None, request: Request) -> Runner:
    name = config["_class_name"]
    is_vae = request.output == "latent" or "Autoencoder" in name or name == "VQModel"
    if is_vae and request.output not in ("latent", None):
        raise UsageError(f"{checkpoint.name!r} is a VAE. Set output=latent.")
    overflows = config.get("force_upcast", True) and request.precision == torch.float16
    dtype = request.precision if is_vae and not overflows else torch.float32
    module, missing = checkpoint.model(name, dtype, "diffusers")
    _check_whole(missing, "Copy it again, whole.")
    if not is_vae:
        return Function(module, request)
    unused: tuple[str, ...] = ()
    if family and (pipeline := _pipeline_class(family)):
        # No setting says which of these a pipeline applies: only its code does.
        classes = (one for one in pipeline.__mro__ if one.__module__.startswith("diffusers."))
        code = "".join(inspect.getsource(inspect.getmodule(one) or one) for one in classes)
        unused = tuple(setting for setting in _SCALING if setting not in code)
    return Vae(module, request, unused)


def _transformers(
    checkpoint: Checkpoint, first: Any, request: Request, tokens: Tokens, masks: bool | None = None
) -> Runner:
    transformers = require("transformers", "models")
    config = checkpoint.load("AutoConfig")
    if request.output == "latent":
        raise UsageError(
            f"output=latent needs a VAE, not a {config.model_type} model. Set model to a diffusers "
            "pipeline or VAE."
        )
    saved = next((one for one in config.architectures or () if hasattr(transformers, one)), "")
    kind = (
        getattr(transformers, saved)
        if saved
        else transformers.MODEL_MAPPING.get(type(config), None)
    )
    takes_both = hasattr(kind, "get_image_features")
    if takes_both:
        reads_text = _TEXT_FIELDS.fullmatch(str(first)) is not None
    else:
        reads_text = getattr(kind, "main_input_name", None) != "pixel_values"
    scores = request.output in FROM_LOGITS
    problem = getattr(config, "problem_type", None) or "single_label_classification"
    if request.output in SOFTMAXED and not problem.startswith("single_label"):
        raise UsageError(
            f"output={request.output} is a softmax over classes, which a model for {problem} was "
            "not trained with. Set output=logits."
        )
    if not reads_text:
        body = saved if saved.endswith("WithProjection") else "AutoModel"
        saved = "AutoModelForImageClassification" if scores else body
    elif request.resolution:
        raise UsageError("resolution is for a model that is given images. Leave it null.")
    # Text runs in the class that was saved, so that layers have its names for any output.
    elif scores and not re.search("For[A-Z]|LMHead", saved):
        saved = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    module, missing = checkpoint.model(saved or "AutoModel", request.precision)
    missing = [name for name in missing if not name.endswith("masked_spec_embed")]  # For training.
    # Many checkpoints have no pooler, which only pooled features would need.
    fix = "Choose another model" + (", or output=features or hidden." if scores else ".")
    _check_whole([name for name in missing if not name.startswith("pooler.")], fix)
    if not reads_text:
        return Vision(module, request, checkpoint.load("AutoImageProcessor"), pooled=not missing)
    if scores and module.get_output_embeddings() is not None:
        run_in_float32(module.get_output_embeddings(), request.device)
    if module.main_input_name in _PROCESSED and first != module.main_input_name:
        return Sound(module, request, checkpoint)
    return SequenceModel(module, request, tokens, masks=masks)


def _check_whole(missing: list[str], fix: str) -> None:
    if missing:
        raise UsageError(
            f"The checkpoint has no weights for {missing[:3]}, so its output would be noise. {fix}"
        )
