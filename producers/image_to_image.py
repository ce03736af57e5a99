"""Variations of a source's images, by noising them part of the way and denoising them."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gensocket.kit import Stage, UsageError, checks, splitter_for
from gensocket.producers._diffusion.base import DiffusionBase
from gensocket.producers._diffusion.families import arguments_of
from gensocket.producers._diffusion.loading import check_model, load_pipeline, name_of
from gensocket.producers._diffusion.noise import sample_generators
from gensocket.producers._diffusion.parts import denoiser_of
from gensocket.producers._diffusion.prompts import from_templates
from gensocket.producers._encode.inputs import is_text
from gensocket.producers._models.checkpoint import check_dtype
from gensocket.producers._pixel_option import as_pixels, outside_unit_range
from gensocket.producers._stages.common import field_of, replaced
from gensocket.producers._stages.model_labels import ModelLabels, labels_of
from gensocket.producers._tensors import upload
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.diffusion import Diffusion
from gensocket.producers.text_to_image import TextToImage

__all__ = ["ImageToImage"]


class ImageToImage(Stage):
    """Replaces each image by a variation of the same size, and leaves the other fields as they are.

    `model` is one that `Diffusion`, `ClassDiffusion` or `TextToImage` takes. The noise follows from
    the seed, the epoch and the sample's index. `conf/producer/image_to_image.yaml` describes the
    arguments.
    """

    def __init__(
        self,
        *,
        source: Any,
        model: Any = "google/ddpm-cifar10-32",
        revision: str | None = None,
        variant: str | None = None,
        strength: float = 0.3,
        field: str | int = "image",
        prompt_field: str | int | None = None,
        template: str = "a photo of a {}",
        negative_prompt: str | None = None,
        lora: str | os.PathLike[str] | None = None,
        lora_scale: float | None = None,
        classes: Sequence[str] | None = None,
        labels: str = "by_name",
        null_label: int | None = None,
        guidance: float | None = None,
        steps: int | None = None,
        scheduler: str | None = None,
        dtype: str = "auto",
        compile: bool = False,
        graphs: bool | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(source, batch_size)
        self._model, self._dtype = check_model(model), check_dtype(dtype)
        self._revision = None if revision is None else str(revision)
        self._variant = None if variant is None else str(variant)
        self._strength = checks.number("strength", strength, above=0, most=1)
        self._field, self._prompt_field, self._template = field, prompt_field, str(template)
        self._labels = ModelLabels(labels)
        options = {
            **dict(negative_prompt=negative_prompt, lora=lora, lora_scale=lora_scale),
            **dict(classes=classes, null_label=null_label, guidance=guidance),
            **dict(steps=steps, scheduler=scheduler, compile=compile, graphs=graphs),
        }
        self._options = {name: value for name, value in options.items() if value is not None}
        self._generator: Any = None
        self._about: dict[str, Any] = {}

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self._device, classes = device, self.source.info().get("classes") or []
        self._class_prompts = from_templates([self._template], classes).texts
        pipeline, commit = load_pipeline(
            self._model, self._revision, self._variant, self._dtype, device
        )
        self._about = {"model": name_of(self._model), "revision": commit}
        self._generator = self._generator_for(pipeline)
        self._generator.setup_to_vary(pipeline, self._strength, device)
        self._model_classes = self._generator.info().get("classes", [])
        self._labels.settle(classes, self._model_classes)

    def transform(self, batch: Any) -> Any:
        images = field_of(batch, self._field)
        if not isinstance(images, torch.Tensor) or images.ndim != 4:
            raise UsageError(f"{self._field!r} must be a tensor of NCHW images. Check field.")
        if not len(images):
            return batch
        pixels = "uint8" if images.dtype == torch.uint8 else "float32"
        images = upload(images, self._device).float() / (255 if pixels == "uint8" else 1)
        if span := pixels != "uint8" and outside_unit_range(images):
            raise UsageError(
                f"The images range from {span[0]:.3g} to {span[1]:.3g}. Give uint8, or floats in "
                "[0, 1], and normalise in a map around this stage."
            )
        # A stage seeds each row of this draw by its sample.
        generators = sample_generators(0, "", torch.randint(2**62, (len(images),)).tolist())
        varied, kept = self._generator.vary(images.clamp_(0, 1), generators, self._given(batch))
        batch = replaced(batch, self._field, as_pixels(varied, pixels))
        if len(kept) < len(images):
            return splitter_for(self.source).split(batch, len(images)).take(kept).batch()
        return batch

    def info(self) -> dict[str, Any]:
        info = {**self.source.info(), "variations": self._about}
        if isinstance(self._generator, TextToImage):
            info["skipped"] = info.get("skipped", 0) + self._generator.info()["skipped"]
        return info

    def close(self) -> None:
        self._generator = None
        super().close()

    def _generator_for(self, pipeline: Any) -> DiffusionBase:
        options: dict[str, Any] = dict(self._options)
        kind: type[DiffusionBase] = ClassDiffusion
        if "prompt" in arguments_of(pipeline):
            kind, options["prompts"] = TextToImage, [self._template]  # Ours take their place.
        elif getattr(denoiser_of(pipeline), "class_embedding", True) is None:
            kind = Diffusion
        taken = {*inspect.signature(kind).parameters, *inspect.signature(DiffusionBase).parameters}
        for name in sorted(options.keys() - taken):
            raise UsageError(f"{self._about['model']!r} takes no {name}. Leave it null.")
        return kind(model=self._model, dtype=self._dtype, batch_size=self.batch_size, **options)

    def _given(self, batch: Any) -> list[Any]:
        """What the model is told about each image."""
        if isinstance(self._generator, ClassDiffusion):
            return self._labels.of(batch, len(self._model_classes))
        if not isinstance(self._generator, TextToImage):
            return []
        usual = (
            key for key in ("caption", "prompt") if isinstance(batch, Mapping) and key in batch
        )
        key = next(usual, None) if self._prompt_field is None else self._prompt_field
        if key is None and self._class_prompts:
            return [self._class_prompts[n] for n in labels_of(batch, len(self._class_prompts))]
        if key is None or not is_text(prompts := field_of(batch, key, "prompt_field")):
            raise UsageError(
                "A text model needs a prompt for each image. Set prompt_field to a field of "
                "strings, or give the source a `caption`, or labels with named classes."
            )
        return list(map(str, prompts))
