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
        if hasattr(pipeline.scheduler, "step_correct") and isinstance(self._scheduler, str):
            if self._serves_noise or self._strength:
                raise UsageError("A score-based model can neither serve its noise nor vary images.")
            self._sampler = _PredictorCorrector(pipeline, self._prepare(pipeline, self._scheduler))
        else:
            self._sampler = self._build_sampler(pipeline, labelled=False)

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        return {**self._sampled(indices), "index": self._tensor(indices)}


class _PredictorCorrector:
    """Score-based models run in their own pipeline.

    It makes one image at a time, because the corrector's step size is an average over the batch.
    """

    def __init__(self, pipeline: Any, steps: int) -> None:
        self._pipeline, self._steps = pipeline, steps

    def denoise(self, generators: list[torch.Generator]) -> list[Any]:
        options = {"num_inference_steps": self._steps, "output_type": "np"}
        return [self._pipeline(generator=one, **options).images[0] for one in generators]

    def decode(self, images: list[Any]) -> torch.Tensor:
        return torch.stack([torch.from_numpy(image) for image in images]).permute(0, 3, 1, 2)
