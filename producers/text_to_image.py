"""Images from prompts, with Stable Diffusion and its kin."""

import inspect
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gensocket._core.checks import flag, location, whole
from gensocket._core.seeds import derive_seed
from gensocket._errors import UsageError
from gensocket._extras import require
from gensocket.producers._diffusion.base import DiffusionBase, check_guidance
from gensocket.producers._diffusion.classes import (
    Weights,
    check_names,
    check_weights,
    class_shares,
    draw,
)
from gensocket.producers._diffusion.noise import uniforms
from gensocket.producers._diffusion.parts import denoiser_of
from gensocket.producers._diffusion.prompts import Prompts, check_texts, from_file, from_templates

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
        self._latents = flag("latents", latents)
        self._file = None if prompt_file is None else Path(location("prompt_file", prompt_file))
        self._prompts = Prompts([], [], [])
        if (prompts is None) == (self._file is None and self._classes is None):
            raise UsageError(
                "Give one source of prompts: prompts=[...], prompt_file=FILE, or classes=[...] "
                "to fill the template."
            )
        if isinstance(prompts, str) and prompts.lower().endswith((".txt", ".csv", ".tsv")):
            raise UsageError(f"prompts holds the prompts themselves. Set prompt_file={prompts}.")
        if prompts is not None:
            self._prompts = Prompts(check_texts("prompts", prompts), [], [])
        elif self._classes and self._file is None:
            self._prompts = from_templates(check_texts("template", template), self._classes)
        if not isinstance(negative_prompt, str | None):
            raise UsageError(f"negative_prompt must be one text, not {negative_prompt!r}.")
        side = None if resolution is None else whole("resolution", resolution)
        if side and side % 8:
            raise UsageError(f"resolution must be a multiple of 8, not {side}.")
        options = {
            "negative_prompt": negative_prompt,
            "guidance_scale": check_guidance(guidance),
            "height": side,
            "width": side,
        }
        self._options: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
        self._pipeline: Any = None
        self._skipped = self._streak = 0

    def setup(self, device: torch.device, seed: int) -> None:
        self._arrange_prompts(seed)  # First, so that a bad file does not wait for a download.
        require("transformers", "text")
        pipeline = self._load(device, seed)
        accepted = inspect.signature(pipeline.__call__).parameters
        if "prompt" not in accepted or "image" in accepted:
            raise UsageError(
                f"{self._model!r} is a {type(pipeline).__name__}, which does not make images from "
                "text alone. For a model without text, use producer=diffusion or class_diffusion."
            )
        if refused := [name for name in self._options if name not in accepted]:
            raise UsageError(f"{type(pipeline).__name__} takes no {refused[0]}. Leave it null.")
        if self._latents and getattr(pipeline, "safety_checker", None) is not None:
            log.warning("The safety checker sees only pixels, so latents are served unchecked.")
        self._options["num_inference_steps"] = self._prepare(pipeline, self._scheduler)
        if self._compile:
            denoiser_of(pipeline).compile()
        self._pipeline = pipeline

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        chosen = self._choose(indices)
        options = dict(self._options)
        if "negative_prompt" in options:
            options["negative_prompt"] = [options["negative_prompt"]] * len(chosen)
        with torch.inference_mode():
            output = self._pipeline(
                prompt=[self._prompts.texts[number] for number in chosen],
                generator=self._generators(indices),
                output_type="latent" if self._latents else "pt",
                **options,
            )
        kept = self._unblanked(output, indices, chosen)
        batch = self._served(output.images[kept], self._latents)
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

    def _unblanked(self, output: Any, indices: list[int], chosen: list[int]) -> list[int]:
        """The rows that the safety checker left alone."""
        reports = [found for name in _BLANKED if (found := getattr(output, name, None)) is not None]
        kept = []
        for row, index in enumerate(indices):
            if any(found[row] for found in reports):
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

    def _arrange_prompts(self, seed: int) -> None:
        if self._file is not None:
            self._prompts = from_file(self._file, self._classes)
        prompts = self._prompts
        if self._weights is None:
            # Shuffled, because files are often sorted by class. RandomState's stream is frozen.
            bits = np.random.MT19937(derive_seed(seed, self._split, "prompts"))
            self._order = np.random.RandomState(bits).permutation(len(prompts.texts))
            return
        if not prompts.labels:
            raise UsageError("class_weights needs classes, or a prompt file with a 'label' column.")
        shares = class_shares(self._weights, prompts.classes)
        counts = np.bincount(prompts.labels, minlength=len(shares))
        for label in np.flatnonzero((shares > 0) & (counts == 0)):
            raise UsageError(f"The class {prompts.classes[label]!r} has a weight but no prompt.")
        self._shares = shares[prompts.labels] / counts[prompts.labels]

    def _choose(self, indices: list[int]) -> list[int]:
        """Each sample's prompt: all in turn, or drawn by the weight of its class."""
        if self._weights is None:
            return [int(self._order[index % len(self._order)]) for index in indices]
        return draw(self._shares, uniforms(self._seed, self._split, indices, "label"))
