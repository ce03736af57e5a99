"""Images from prompts, with Stable Diffusion and its kin."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import torch

from gensocket.kit import UsageError, checks, require
from gensocket.producers._diffusion import families
from gensocket.producers._diffusion.base import Varied, check_guidance
from gensocket.producers._diffusion.classes import Weights, check_names, check_weights
from gensocket.producers._diffusion.guidance import distilled_defaults, guidance_options
from gensocket.producers._diffusion.hardness import Steerable
from gensocket.producers._diffusion.lora import check_lora, find_lora, merge_lora
from gensocket.producers._diffusion.noise import Float32Noise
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
from gensocket.producers._learner import steered
from gensocket.producers._tensors import upload

__all__ = ["TextToImage"]

log = logging.getLogger(__name__)

# Where pipelines report the images that their safety checker blanked.
_BLANKED = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")
# Trainers would wait for ever on a stream whose every image is blanked.
_LONGEST_STREAK = 100
# Their schedulers step on latents that `decoded` can read.
_STEERED = re.compile(r"(StableDiffusion(3|XL)?|LatentConsistencyModel)Pipeline")


class TextToImage(Steerable):
    """Batches of `image`, `prompt`, `index` and, where prompts have classes, `label`.

    An image that the pipeline's safety checker blanks is left out of its batch, and counted in
    `info()["skipped"]`. `conf/producer/text_to_image.yaml` describes the arguments.
    `common` are `Steerable`'s.
    """

    def __init__(
        self,
        *,
        model: Any = "stable-diffusion-v1-5/stable-diffusion-v1-5",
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
        scheduler: str = "checkpoint",
        lora: str | os.PathLike[str] | None = None,
        lora_scale: float = 1.0,
        **common: Any,
    ) -> None:
        if "graphs" in common:
            raise UsageError("A text-to-image model takes no graphs. Leave it out.")
        super().__init__(model=model, scheduler=scheduler, **common)
        check_weights(class_weights)
        self._weights = class_weights
        self._classes = check_names(classes)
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
        self._draws: Float32Noise | None = None
        self._pipeline: Any = None
        self._skipped = self._streak = 0

    def setup(self, device: torch.device, seed: int) -> None:
        if self._file is not None:  # First, so that a bad file does not wait for a download.
            self._prompts = from_file(self._file, self._classes, self._field, self._encoding)
        self._order = PromptOrder(self._prompts, self._weights, seed, self._split)
        require("transformers", "text")
        lora = None if self._lora is None else find_lora(self._lora)
        pipeline = self._load(device, seed)
        families.check_pipeline(pipeline, self._name, self._latents)
        if self._hardness and not _STEERED.fullmatch(type(pipeline).__name__):
            raise UsageError(
                f"hardness cannot steer a {type(pipeline).__name__}, only Stable Diffusion (1 to "
                "3, or XL) and LCM. Give the learner to producer=select, around this one."
            )
        self._steer(pipeline)
        if self._latents and getattr(pipeline, "safety_checker", None) is not None:
            log.warning("The safety checker sees only pixels, so latents are served unchecked.")
        names = [name for name in (self._name, self._lora) if name]
        distilled = distilled_defaults(pipeline, names, self._steps)
        guidance = self._guidance
        if distilled:
            self._steps = self._steps or distilled.steps
            guidance = distilled.guidance if guidance is None else guidance
        options = guidance_options(pipeline, guidance, self._negative, self._steps)
        keeps_its_own = distilled and self._scheduler == "auto"
        steps = self._prepare(pipeline, "checkpoint" if keeps_its_own else self._scheduler)
        self._options = options | families.call_options(pipeline, steps, self._side, self._latents)
        if lora is not None:
            merge_lora(pipeline, lora, self._lora_scale)
        if self._compile:
            if denoiser_of(pipeline) is None:
                raise UsageError(f"{type(pipeline).__name__} cannot compile. Set compile=false.")
            denoiser_of(pipeline).compile()
        parts = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        dtypes = {weight.dtype for part in parts for weight in part.parameters()}
        if self._serves_noise or dtypes & {torch.float16, torch.bfloat16}:
            self._draws = Float32Noise()
            if denoiser_of(pipeline) is not None and not self._compile:
                self._draws.skip(denoiser_of(pipeline))
        self._takes_batches = families.takes_batches(pipeline)
        if self._strength:
            pipeline, options = families.from_images(pipeline, self._options)
            self._options = options | {"strength": self._strength}
        self._pipeline = pipeline

    @steered
    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        chosen, views = self._order.choose(indices), self._views or 1
        prompts = [self._prompts.texts[number] for number in chosen]
        each = [prompt for prompt in prompts for _ in range(views)]
        samples, noise, blanked = self._run(each, self._generators(indices))
        names = [f"sample {n} ({prompt!r})" for n, prompt in zip(indices, prompts, strict=True)]
        kept = self._unblanked(blanked.view(-1, views).any(1).tolist(), names)
        batch = self._served(samples, self._latents, noise)
        if len(kept) < len(indices):
            batch = {key: column[self._tensor(kept)] for key, column in batch.items()}
        if self._prompts.labels:
            batch["label"] = self._tensor([self._prompts.labels[chosen[row]] for row in kept])
        batch["prompt"] = [prompts[row] for row in kept]
        batch["index"] = self._tensor([indices[row] for row in kept])
        return batch

    def vary(self, images: torch.Tensor, generators: list[Any], given: list[Any]) -> Varied:
        side = self._pipeline.image_processor.config.vae_scale_factor
        if images.shape[1] != 3 or any(length % side for length in images.shape[2:]):
            raise UsageError(
                f"{self._name!r} takes RGB images whose sides are multiples of {side}, not of "
                f"shape {tuple(images.shape[1:])}. Set the source's resolution."
            )
        samples, _, blanked = self._run(given, generators, images)
        names = [f"a variation of {prompt!r}" for prompt in given]
        return self._finite(samples), self._unblanked(blanked.tolist(), names)

    def info(self) -> dict[str, Any]:
        classes = {"classes": list(self._prompts.classes)} if self._prompts.classes else {}
        return {**super().info(), **classes, "skipped": self._skipped}

    def close(self) -> None:
        self._pipeline = None

    def _run(
        self, prompts: list[str], generators: list[Any], images: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """The samples, their noise if it is served, and which the safety checker blanked."""
        count = len(prompts) if self._takes_batches else 1
        read = families.latents_of if self._latents else families.images_of
        samples, blanked = [], torch.zeros(len(prompts), dtype=torch.bool)
        drawn: list[torch.Tensor] = []
        if self._draws is not None:
            self._draws.drawn = drawn
        for rows in (slice(at, at + count) for at in range(0, len(prompts), count)):
            starts = None if images is None else images[rows]
            output = self._call(prompts[rows], generators[rows], starts)
            samples.append(upload(read(self._pipeline, output, self._side), self._device))
            for name in _BLANKED:
                if (found := getattr(output, name, None)) is not None:
                    blanked[rows] |= torch.tensor(list(map(bool, found)))
        self._check_paired(not self._serves_noise or len(drawn) == len(prompts))
        noise = upload(torch.cat(drawn), self._device) if self._serves_noise else None
        return torch.cat(samples), noise, blanked

    def _call(self, prompts: list[str], generators: list[Any], images: torch.Tensor | None) -> Any:
        options = dict(self._options)
        if "negative_prompt" in options:
            options["negative_prompt"] = [options["negative_prompt"]] * len(prompts)
        if images is not None:
            options["image"] = images
            if "height" in families.arguments_of(self._pipeline):
                options["height"], options["width"] = images.shape[2:]
        scheduler = self._pipeline.scheduler
        vars(scheduler).pop("step", None)  # The last call's.
        families.seed_steps(scheduler, generators)
        if self._push:
            _push_steps(scheduler, self._push)
        with torch.inference_mode(), self._draws or contextlib.nullcontext():
            return self._pipeline(prompt=prompts, generator=generators, **options)

    def _unblanked(self, blanked: list[bool], names: list[str]) -> list[int]:
        """The rows that the safety checker left alone."""
        kept = []
        for row, name in enumerate(names):
            if blanked[row]:
                self._skipped += 1
                self._streak += 1
                log.warning("Skipped %s: the safety checker blanked it.", name)
            else:
                self._streak = 0
                kept.append(row)
        if self._streak >= _LONGEST_STREAK:
            raise UsageError(
                f"The safety checker blanked {self._streak} images in a row. Change the prompts, "
                "or raise steps or resolution: it also mistakes unfinished images."
            )
        return kept


def _push_steps(scheduler: Any, push: Any) -> None:
    """Pipelines have their own loops, but each hands the guided output to its scheduler."""
    step, scale = scheduler.step, getattr(scheduler, "scale_model_input", lambda sample, _: sample)

    @functools.wraps(step)  # They look up which arguments it takes.
    def pushed(output: Any, time: Any, sample: Any, **options: Any) -> Any:
        return step(push(output, time, scale(sample, time)), time, sample, **options)

    scheduler.step = pushed
