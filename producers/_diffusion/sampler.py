"""The denoising loop, for UNets and DiTs with or without labels."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from gensocket._errors import UsageError
from gensocket.producers._diffusion.graph import Network, graphed
from gensocket.producers._diffusion.noise import draw_noise


def denoiser_of(pipeline: Any) -> Any:
    """The pipeline's UNet or transformer, or `None`."""
    parts = (getattr(pipeline, name, None) for name in ("unet", "transformer"))
    return next((part for part in parts if part is not None), None)


def decoder_of(pipeline: Any) -> Any:
    """The autoencoder of a latent pipeline, or `None`."""
    parts = (getattr(pipeline, name, None) for name in ("vae", "vqvae"))
    return next((part for part in parts if part is not None), None)


class Sampler:
    """Turns generators, and labels if the model takes them, into images. Use in inference mode.

    Only the network runs in half precision. The solver's state stays float32, because it takes
    small differences of large numbers.
    """

    def __init__(
        self,
        pipeline: Any,
        steps: int,
        *,
        compile: bool = False,
        guidance: float = 1.0,
        null_label: int | None = None,
    ) -> None:
        self._model = denoiser_of(pipeline)
        self._decoder = decoder_of(pipeline)
        self._scheduler = pipeline.scheduler
        self._steps = steps
        self._guidance = guidance
        self._null_label = null_label
        self._device, self._dtype = self._model.device, self._model.dtype
        config = self._model.config
        if config.sample_size is None:
            raise UsageError(
                "The model does not say its image size. Set sample_size in its config."
            )
        size = config.sample_size
        self._shape = (config.in_channels, *((size, size) if isinstance(size, int) else size))
        self._is_stochastic = "generator" in inspect.signature(self._scheduler.step).parameters
        # DDPM's scheduler uses a learned variance; the others take only the noise channels.
        variance = getattr(self._scheduler, "variance_type", None)
        self._keeps_variance = variance in ("learned", "learned_range")
        self._network: Network = torch.compile(self._predict) if compile else self._predict

    def warm_up(self, batch_size: int, labelled: bool) -> None:
        """On a GPU, capture the network's CUDA graph for full batches."""
        if self._device.type != "cuda":
            return
        self._scheduler.set_timesteps(self._steps)
        examples = [
            torch.zeros(batch_size, *self._shape, device=self._device),
            self._scheduler.timesteps[0].to(self._device),
        ]
        if labelled:
            examples.append(torch.zeros(batch_size, dtype=torch.int64, device=self._device))
        self._network = graphed(self._network, examples)

    def denoise(
        self, generators: Sequence[torch.Generator], labels: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Clean samples in the model's own space: latents, or pixels in about [-1, 1]."""
        scheduler = self._scheduler
        scheduler.set_timesteps(self._steps)
        options = {"generator": list(generators)} if self._is_stochastic else {}
        condition = () if labels is None else (labels,)
        sample = draw_noise(generators, self._shape).to(self._device) * scheduler.init_noise_sigma
        # The scheduler gets its times on the CPU, so that reading one does not wait for the GPU.
        times = scheduler.timesteps
        for time, device_time in zip(times, times.to(self._device), strict=True):
            scaled = scheduler.scale_model_input(sample, time)
            prediction = self._network(scaled, device_time, *condition)
            sample = scheduler.step(prediction, time, sample, **options, return_dict=False)[0]
        return sample

    def decode(self, sample: torch.Tensor) -> torch.Tensor:
        """Float32 images in [0, 1]."""
        if self._decoder is not None:
            latents = sample / self._decoder.config.scaling_factor
            sample = self._decoder.decode(latents.to(self._decoder.dtype)).sample.float()
        return (sample / 2 + 0.5).clamp(0, 1)

    def _predict(
        self, sample: torch.Tensor, time: torch.Tensor, labels: torch.Tensor | None = None
    ) -> torch.Tensor:
        guided = labels is not None and self._guidance != 1
        if labels is not None and guided:
            sample = torch.cat([sample, sample])
            labels = torch.cat([labels, torch.full_like(labels, self._null_label or 0)])
        sample = sample.to(self._dtype, memory_format=torch.channels_last)
        output = self._model(sample, time.expand(len(sample)), class_labels=labels).sample.float()
        channels = self._shape[0]
        if guided:
            output, free = output.chunk(2)
            noise = torch.lerp(free[:, :channels], output[:, :channels], self._guidance)
            output = torch.cat([noise, output[:, channels:]], dim=1)
        return (output if self._keeps_variance else output[:, :channels]).contiguous()
