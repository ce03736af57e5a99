"""Images from an unconditional diffusion model."""

import os
from typing import Any

import torch

from gensocket._errors import UsageError
from gensocket.producers._diffusion.base import DiffusionBase
from gensocket.producers._diffusion.sampler import Sampler, denoiser_of

__all__ = ["Diffusion"]


class Diffusion(DiffusionBase):
    """Batches of `image` and `index` from an unconditional diffusers checkpoint.

    `conf/producer/diffusion.yaml` describes the arguments.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str] = "google/ddpm-cifar10-32",
        revision: str | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        scheduler: str = "auto",
        dtype: str = "auto",
        compile: bool = False,
        size: int | None = None,
        split: str = "train",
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
        )
        self._sampler: Any = None

    def setup(self, device: torch.device, seed: int) -> None:
        pipeline = self._load(device, seed)
        model = denoiser_of(pipeline)
        if type(model).__name__ != "UNet2DModel" or model.class_embedding is not None:
            raise UsageError(
                f"{self._model!r} is not an unconditional image model. Use "
                "producer=class_diffusion if it takes labels, or producer=text_to_image."
            )
        steps = self._prepare(pipeline, self._scheduler)
        self._sampler = Sampler(pipeline, steps, compile=self._compile)
        with torch.inference_mode():
            self._sampler.warm_up(self.batch_size, labelled=False)

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        with torch.inference_mode():
            images = self._sampler.decode(
                self._checked(self._sampler.denoise(self._generators(indices)))
            )
        # A tensor from inference mode could not be trained on, so hand over an ordinary copy.
        images = images.clone(memory_format=torch.contiguous_format)
        return {"image": images, "index": self._tensor(indices)}

    def close(self) -> None:
        self._sampler = None
