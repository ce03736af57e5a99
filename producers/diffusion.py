"""Images from an unconditional diffusion model."""

from typing import Any

import torch

from gensocket.kit import UsageError
from gensocket.producers._diffusion.base import DiffusionBase
from gensocket.producers._diffusion.parts import denoiser_of

__all__ = ["Diffusion"]


class Diffusion(DiffusionBase):
    """Batches of `image` and `index` from an unconditional diffusers checkpoint.

    `conf/producer/diffusion.yaml` describes the arguments.
    """

    def setup(self, device: torch.device, seed: int) -> None:
        if self._views:
            raise UsageError("views share a class or a prompt, and this model has none. Unset it.")
        pipeline = self._load(device, seed)
        model = denoiser_of(pipeline)
        if type(model).__name__ != "UNet2DModel" or model.class_embedding is not None:
            raise UsageError(
                f"{self._name!r} is not an unconditional image model. Use "
                "producer=class_diffusion if it takes labels, or producer=text_to_image."
            )
        if hasattr(pipeline.scheduler, "step_correct"):
            raise UsageError(
                f"{self._name!r} is score-based, and its corrector makes each image depend on its "
                "batch. Choose another model, or run its pipeline in a producer of your own."
            )
        self._sampler = self._build_sampler(pipeline, labelled=False)

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        return {**self._sampled(indices), "index": self._tensor(indices)}
