"""The denoising loop, for UNets and DiTs with or without labels."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from gensocket.producers._diffusion.graph import Network, graphed
from gensocket.producers._diffusion.noise import draw_noise
from gensocket.producers._diffusion.parts import decoder_of, denoiser_of, sample_shape
from gensocket.producers._diffusion.winograd import use_winograd


class Sampler:
    """Turns generators, and labels if the model takes them, into images.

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
        null_label: int = 0,
    ) -> None:
        self._model = denoiser_of(pipeline)
        self._decoder = decoder_of(pipeline)
        self._scheduler = pipeline.scheduler
        self._steps = steps
        self._guidance = guidance
        self._null_label = null_label
        self._device, self._dtype = self._model.device, self._model.dtype
        self._shape = sample_shape(pipeline)
        self._is_stochastic = "generator" in inspect.signature(self._scheduler.step).parameters
        # DDPM's scheduler uses a learned variance; the others take only the noise channels.
        variance = self._scheduler.config.get("variance_type") or ""
        is_ddpm = type(self._scheduler).__name__.startswith("DDPM")
        self._keeps_variance = is_ddpm and variance.startswith("learned")
        if (self._device.type, self._dtype) == ("cpu", torch.float32) and not compile:
            use_winograd(self._model)
        self._network: Network = torch.compile(self._predict) if compile else self._predict

    @torch.inference_mode()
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

    @torch.inference_mode()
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

    @torch.inference_mode()
    def decode(self, sample: torch.Tensor) -> torch.Tensor:
        """Float32 images in about [0, 1]."""
        if self._decoder is not None:
            latents = sample / self._decoder.config.scaling_factor
            sample = self._decoder.decode(latents.to(self._decoder.dtype)).sample.float()
        return sample / 2 + 0.5

    def _predict(
        self, sample: torch.Tensor, time: torch.Tensor, labels: torch.Tensor | None = None
    ) -> torch.Tensor:
        guided = labels is not None and self._guidance != 1
        if labels is not None and guided:
            sample = torch.cat([sample, sample])
            labels = torch.cat([labels, torch.full_like(labels, self._null_label)])
        sample = sample.to(self._dtype, memory_format=torch.channels_last)
        output = self._model(sample, time.expand(len(sample)), class_labels=labels).sample.float()
        channels = self._shape[0]
        if guided:
            output, free = output.chunk(2)
            noise = torch.lerp(free[:, :channels], output[:, :channels], self._guidance)
            output = torch.cat([noise, output[:, channels:]], dim=1)
        return (output if self._keeps_variance else output[:, :channels]).contiguous()
