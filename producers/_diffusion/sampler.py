"""The denoising loop, for UNets and DiTs with or without labels."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gensocket.producers._diffusion.graph import graphed
from gensocket.producers._diffusion.noise import draw_noise
from gensocket.producers._diffusion.parts import decoder_of, denoiser_of, sample_shape
from gensocket.producers._diffusion.solver import Guesser, Network, Solver
from gensocket.producers._diffusion.table import Table, tabulate
from gensocket.producers._diffusion.winograd import use_winograd
from gensocket.producers._tensors import upload

# Capturing takes as long as launching, for each size of batch, so longer runs replay call by call.
_MOST_STEPS_IN_A_GRAPH = 32


class Sampler:
    """Turns generators, and labels if the model takes them, into images.

    It follows `table`, or else the table of the pipeline's scheduler, or else that scheduler.
    Only the network runs in half precision. The solver's state stays float32, because it takes
    small differences of large numbers. With `first` it starts at that step, from images.
    `push` changes each of the network's outputs, and runs outside any CUDA graph.
    """

    def __init__(
        self,
        pipeline: Any,
        steps: int,
        table: Table | None = None,
        *,
        compile: bool = False,
        guidance: float = 1.0,
        null_label: int = 0,
        first: int | None = None,
        push: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        self.scheduler = pipeline.scheduler
        self.model = denoiser_of(pipeline)
        self._decoder = decoder_of(pipeline)
        self._steps, self._first, self._compiles = steps, first, compile
        self.guidance = guidance
        self._null_label, self._push = null_label, push
        self._device, self._weight = self.model.device, next(self.model.parameters())
        self._shape = sample_shape(pipeline)
        # DDPM's scheduler uses a learned variance; the others take only the noise channels.
        variance = self.scheduler.config.get("variance_type") or ""
        is_ddpm = type(self.scheduler).__name__.startswith("DDPM")
        self._keeps_variance = is_ddpm and variance.startswith("learned")
        is_plain = (self._device.type, self._weight.dtype) == ("cpu", torch.float32) and not compile
        # With AVX-512, direct convolutions measured faster.
        if is_plain and torch.backends.cpu.get_cpu_capability() == "AVX2":
            use_winograd(self.model)
        self.network: Network = _compiled(self.predict) if compile else self.predict
        table = table or tabulate(self.scheduler, steps, first or 0)
        self._solver = None
        if table is not None:
            self._solver = Solver.of(
                table, Guesser(self.scheduler.config), self._shape, self._device
            )
        self._replay: Network | None = None
        self._noising = () if first is None else _noising(self.scheduler, steps, first)

    @torch.inference_mode()
    def capture(self, batch_size: int, labelled: bool) -> None:
        """Capture CUDA graphs: of a whole trajectory, or else of one network call."""
        from gensocket.producers._diffusion.group_norm import keep_channels_last

        if not self._compiles:
            keep_channels_last(self.model)
        states = torch.zeros(batch_size, *self._shape, device=self._device)
        labels = [states.new_zeros(batch_size, dtype=torch.int64)] * labelled
        if self._solver and len(self._solver.times) <= _MOST_STEPS_IN_A_GRAPH and not self._push:
            self._replay = graphed(self._solve, [states, *labels])
        else:
            self.scheduler.set_timesteps(self._steps)
            first = (self._solver.times if self._solver else self.scheduler.timesteps)[0]
            times = first.to(self._device).expand(batch_size)
            self.network = graphed(self.network, [states, times, *labels])

    def noise(self, generators: Sequence[torch.Generator]) -> torch.Tensor:
        return upload(draw_noise(generators, self._shape), self._device)

    @torch.inference_mode()
    def denoise(self, generators: Sequence[torch.Generator], *labels: torch.Tensor) -> torch.Tensor:
        """Clean samples in the model's own space: latents, or pixels in about [-1, 1]."""
        return self._finish(self.noise(generators), generators, labels)

    @torch.inference_mode()
    def vary(
        self, images: torch.Tensor, generators: Sequence[torch.Generator], *labels: torch.Tensor
    ) -> torch.Tensor:
        """Like `denoise`, from these images in [0, 1], noised as far as the first step."""
        clean = images * 2 - 1
        if self._decoder is not None:
            clean = self._decoder.encode(clean.to(self._decoder.dtype))[0]
            if not isinstance(clean, torch.Tensor):
                spread = upload(draw_noise(generators, clean.mean.shape[1:]), self._device)
                clean = clean.mean + clean.std * spread
            clean = clean.float() * self._decoder.config.scaling_factor
        signal, noise = self._noising
        return self._finish(signal * clean + noise * self.noise(generators), generators, labels)

    def _finish(
        self, start: torch.Tensor, generators: Sequence[torch.Generator], labels: Sequence[Any]
    ) -> torch.Tensor:
        if self._solver:
            return (self._replay or self._solve)(start, *labels)
        network = self._given(labels)
        return step_through(self.scheduler, self._steps, network, start, generators, self._first)

    @torch.inference_mode()
    def decode(self, sample: torch.Tensor) -> torch.Tensor:
        return decoded(self._decoder, sample)

    def _solve(self, noise: torch.Tensor, *labels: torch.Tensor) -> torch.Tensor:
        assert self._solver is not None
        return self._solver(self._given(labels), noise)

    def _given(self, labels: Sequence[torch.Tensor]) -> Network:
        def network(states: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
            output = self.network(states, times, *labels)
            return self._push(output, times, states) if self._push else output

        return network

    def predict(
        self, sample: torch.Tensor, times: torch.Tensor, labels: torch.Tensor | None = None
    ) -> torch.Tensor:
        """From states, their timesteps and any labels to the model's guided output."""
        guided = labels is not None and self.guidance != 1
        if labels is not None and guided:
            sample, times = torch.cat([sample, sample]), torch.cat([times, times])
            labels = torch.cat([labels, torch.full_like(labels, self._null_label)])
        if self.model.config.get("time_embedding_type") == "learned":  # It looks times up.
            times = times.round().long()
        sample = sample.to(self._weight.dtype)
        output = self.model(sample, times, class_labels=labels).sample.float()
        channels = self._shape[0]
        if guided:
            output, free = output.chunk(2)
            noise = torch.lerp(free[:, :channels], output[:, :channels], self.guidance)
            output = torch.cat([noise, output[:, channels:]], dim=1)
        return (output if self._keeps_variance else output[:, :channels]).contiguous()


def decoded(decoder: Any, sample: torch.Tensor, shift: float = 0) -> torch.Tensor:
    """Float32 images in about [0, 1]."""
    if decoder is not None:
        latents = sample / decoder.config.scaling_factor + shift
        sample = decoder.decode(latents.to(decoder.dtype)).sample.float()
    return sample / 2 + 0.5


def _compiled(network: Network) -> Network:
    compiled = torch.compile(network)

    def call(*columns: torch.Tensor) -> torch.Tensor:
        columns = tuple(column.contiguous() for column in columns)
        for column in columns:
            if column.is_cuda:  # One compilation then serves every size of graph.
                torch._dynamo.maybe_mark_dynamic(column, 0)
        return compiled(*columns)

    return call


def _times(scheduler: Any, steps: int, first: int | None) -> torch.Tensor:
    """Start the scheduler afresh at step `first`, and return the timesteps that are left."""
    scheduler.set_timesteps(steps)
    skipped = (first or 0) * getattr(scheduler, "order", 1)
    if first is not None and hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(skipped)
    return scheduler.timesteps[skipped:]


def _noising(scheduler: Any, steps: int, first: int) -> Sequence[float]:
    """The weights of an image and its noise at step `first`. Noising is linear in the two."""
    image, noise = torch.eye(2)[:, None]
    time = _times(scheduler, steps, first)[:1]
    if hasattr(scheduler, "add_noise"):
        return scheduler.add_noise(image, noise, time)[0].tolist()
    return scheduler.scale_noise(image, time, noise)[0].tolist()


def step_through(
    scheduler: Any,
    steps: int,
    network: Network,
    noise: torch.Tensor,
    generators: Sequence[torch.Generator] = (),
    first: int | None = None,
) -> torch.Tensor:
    """From noise, or from the state at step `first`, to clean samples, by any scheduler."""
    times = _times(scheduler, steps, first)
    is_stochastic = "generator" in inspect.signature(scheduler.step).parameters
    options = {"generator": list(generators) or None} if is_stochastic else {}
    # Flow matching starts from plain noise and scales nothing, so its schedulers have neither.
    sample = noise * getattr(scheduler, "init_noise_sigma", 1) if first is None else noise
    scale = getattr(scheduler, "scale_model_input", lambda sample, time: sample)
    # The scheduler gets its times on the CPU, so that reading one does not wait for the GPU.
    for time, device_time in zip(times, upload(times, noise.device), strict=True):
        prediction = network(scale(sample, time), device_time.expand(len(sample)))
        sample = scheduler.step(prediction, time, sample, **options, return_dict=False)[0]
    return sample
