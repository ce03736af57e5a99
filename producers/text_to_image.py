"""Images from prompts, with Stable Diffusion and its kin."""

import contextlib
import logging
import os
from collections.abc import Sequence
from typing import Any

import torch

from gensocket.kit import UsageError, checks, require
from gensocket.producers._diffusion import families
from gensocket.producers._diffusion.base import DiffusionBase, check_guidance
from gensocket.producers._diffusion.classes import Weights, check_names, check_weights
from gensocket.producers._diffusion.guidance import distilled_defaults, guidance_options
from gensocket.producers._diffusion.lora import check_lora, find_lora, merge_lora
from gensocket.producers._diffusion.noise import Float32Noise, noise_depends_on
from gensocket.producers._diffusion.parts import denoiser_of
from gensocket.producers._diffusion.prompt_order import PromptOrder
from gensocket.producers._diffusion.prompts import (
    Prompts,
    check_file,
    check_texts,
    from_file,
    from_templates,
)
from gensocket.producers._files.text import check_encoding
from gensocket.producers._tensors import upload

__all__ = ["TextToImage"]

log = logging.getLogger(__name__)

# Where pipelines report the images that their safety checker blanked.
_BLANKED = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")
# Trainers would wait for ever on a stream whose every image is blanked.
_LONGEST_STREAK = 100


class TextToImage(DiffusionBase):
    """Batches of `image`, `prompt`, `index` and, where prompts have classes, `label`.

    An image that the pipeline's safety checker blanks is left out of its batch, and counted in
    `info()["skipped"]`. `conf/producer/text_to_image.yaml` describes the arguments.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str] = "stable-diffusion-v1-5/stable-diffusion-v1-5",
        revision: str | None = None,
        prompts: str | Sequence[str] | None = None,
        prompt_file: str | os.PathLike[str] | None = None,
        prompt_field: str | None = None,
        encoding: str = "utf-8",
        classes: Sequence[str] | None = None,
        template: str | Sequence[str] = "a photo of a {}",
        class_weights: Weights | None = None,
        negative_prompt: str | None = None,
        guidance: float | None = None,
        resolution: int | None = None,
        latents: bool = False,
        batch_size: int | None = None,
        steps: int | None = None,
        scheduler: str = "checkpoint",
        dtype: str = "auto",
        compile: bool = False,
        size: int | None = None,
        split: str = "train",
        variant: str | None = None,
        pixels: str = "float32",
        lora: str | os.PathLike[str] | None = None,
        lora_scale: float = 1.0,
    ) -> None:
        super().__init__(
            model=model,
            revision=revision,
            batch_size=batch_size,
            steps=steps,
            scheduler=scheduler,
            dtype=dtype,
            compile=compile,
            size=size,
            split=split,
            variant=variant,
            pixels=pixels,
        )
        check_weights(class_weights)
        self._weights = class_weights
        self._classes = check_names(classes)
        self._latents = checks.flag("latents", latents)
        self._file, self._field = check_file(prompts, prompt_file, prompt_field), prompt_field
        self._encoding = check_encoding(encoding)
        self._prompts = Prompts([], [], [])
        if (prompts is None) == (self._file is None and self._classes is None):
            raise UsageError(
                "Give one source of prompts: prompts=[...], prompt_file=FILE, or classes=[...] "
                "to fill the template."
            )
        if prompts is not None:
            self._prompts = Prompts(check_texts("prompts", prompts), [], [])
        elif self._classes and self._file is None:
            self._prompts = from_templates(check_texts("template", template), self._classes)
        if not isinstance(negative_prompt, str | None):
            raise UsageError(f"negative_prompt must be one text, not {negative_prompt!r}.")
        side = None if resolution is None else checks.whole("resolution", resolution)
        if side and side % 8:
            raise UsageError(f"resolution must be a multiple of 8, not {side}.")
        self._side = side
        self._negative = negative_prompt
        self._guidance = check_guidance(guidance)
        self._lora, self._lora_scale = check_lora(lora, lora_scale)
        self._options: dict[str, Any] = {}
        self._noise: Any = contextlib.nullcontext()
        self._pipeline: Any = None
        self._skipped = self._streak = 0

    def setup(self, device: torch.device, seed: int) -> None:
        if self._file is not None:  # First, so that a bad file does not wait for a download.
            self._prompts = from_file(self._file, self._classes, self._field, self._encoding)
        self._order = PromptOrder(self._prompts, self._weights, seed, self._split)
        require("transformers", "text")
        lora = None if self._lora is None else find_lora(self._lora)
        pipeline = self._load(device, seed)
        families.check_pipeline(pipeline, self._model, self._latents)
        if self._latents and getattr(pipeline, "safety_checker", None) is not None:
            log.warning("The safety checker sees only pixels, so latents are served unchecked.")
        names = [name for name in (self._model, self._lora) if name]
        distilled = distilled_defaults(pipeline, names, self._steps)
        guidance = self._guidance
        if distilled:
            self._steps = self._steps or distilled.steps
            guidance = distilled.guidance if guidance is None else guidance
        options = guidance_options(pipeline, guidance, self._negative, self._steps)
        scheduler = families.scheduler_for(pipeline, self._scheduler, distilled is not None)
        steps = self._prepare(pipeline, scheduler)
        self._options = options | families.call_options(pipeline, steps, self._side, self._latents)
        if lora is not None:
            merge_lora(pipeline, lora, self._lora_scale)
        if self._compile:
            if denoiser_of(pipeline) is None:
                raise UsageError(f"{type(pipeline).__name__} cannot compile. Set compile=false.")
            denoiser_of(pipeline).compile()
        parts = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        dtypes = {weight.dtype for part in parts for weight in part.parameters()}
        if any(map(noise_depends_on, dtypes & {torch.float16, torch.bfloat16})):
            self._noise = Float32Noise()
            if denoiser_of(pipeline) is not None and not self._compile:
                self._noise.skip(denoiser_of(pipeline))
        self._pipeline = pipeline

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        chosen = self._order.choose(indices)
        count = len(indices) if families.takes_batches(self._pipeline) else 1
        runs = [
            self._run(indices[at : at + count], chosen[at : at + count])
            for at in range(0, len(indices), count)
        ]
        samples = torch.cat([samples for samples, _ in runs])
        kept = self._unblanked([row for _, blanked in runs for row in blanked], indices, chosen)
        if len(kept) < len(indices):
            samples = samples[self._tensor(kept)]
        batch = self._served(samples, self._latents)
        if self._prompts.labels:
            batch["label"] = self._tensor([self._prompts.labels[chosen[row]] for row in kept])
        batch["prompt"] = [self._prompts.texts[chosen[row]] for row in kept]
        batch["index"] = self._tensor([indices[row] for row in kept])
        return batch

    def info(self) -> dict[str, Any]:
        classes = {"classes": list(self._prompts.classes)} if self._prompts.classes else {}
        return {**super().info(), **classes, "skipped": self._skipped}

    def close(self) -> None:
        self._pipeline = None

    def _run(self, indices: list[int], chosen: list[int]) -> tuple[torch.Tensor, list[bool]]:
        """One call of the pipeline: its samples, and whether the safety checker blanked each."""
        options = dict(self._options)
        if "negative_prompt" in options:
            options["negative_prompt"] = [options["negative_prompt"]] * len(chosen)
        generators = self._generators(indices)
        families.seed_steps(self._pipeline.scheduler, generators)
        with torch.inference_mode(), self._noise:
            output = self._pipeline(
                prompt=[self._prompts.texts[number] for number in chosen],
                generator=generators,
                **options,
            )
        read = families.latents_of if self._latents else families.images_of
        samples = upload(read(self._pipeline, output, self._side), self._device)
        reports = [found for name in _BLANKED if (found := getattr(output, name, None)) is not None]
        return samples, [any(found[row] for found in reports) for row in range(len(indices))]

    def _unblanked(self, blanked: list[bool], indices: list[int], chosen: list[int]) -> list[int]:
        """The rows that the safety checker left alone."""
        kept = []
        for row, index in enumerate(indices):
            if blanked[row]:
                self._skipped += 1
                self._streak += 1
                prompt = self._prompts.texts[chosen[row]]
                log.warning("Skipped sample %d (%r): the safety checker blanked it.", index, prompt)
            else:
                self._streak = 0
                kept.append(row)
        if self._streak >= _LONGEST_STREAK:
            raise UsageError(
                f"The safety checker blanked {self._streak} images in a row. Change the prompts, "
                "or raise steps or resolution: it also mistakes unfinished images."
            )
        return kept
