"""The options and the set-up that all diffusion producers have."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gensocket.kit import UsageError, checks
from gensocket.producer import Producer
from gensocket.producers._diffusion.loading import check_model, load_pipeline, name_of
from gensocket.producers._diffusion.noise import sample_generators
from gensocket.producers._diffusion.parts import (
    decoder_of,
    denoiser_of,
    image_shape,
    use_channels_last,
)
from gensocket.producers._diffusion.sampler import Sampler
from gensocket.producers._diffusion.schedulers import (
    build_scheduler,
    check_fittable,
    check_scheduler,
)
from gensocket.producers._diffusion.solver_file import SHIPPED, fitted_table
from gensocket.producers._models.checkpoint import check_dtype
from gensocket.producers._pixel_option import as_pixels, check_pixels, pixels_info
from gensocket.producers._tensors import upload

log = logging.getLogger(__name__)


def has_bfloat16() -> bool:
    """Whether the CPU has it in hardware. Otherwise it is slower than float32."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(flags)


def check_guidance(value: float | None) -> float | None:
    """`value`, if it is `None` or can be a guidance scale."""
    return None if value is None else float(checks.number("guidance", value, least=0))


Varied = tuple[torch.Tensor, Sequence[int]]
"""A variation of each image, and the rows that are fit to serve."""


class DiffusionBase(Producer):
    """An indexed producer whose sample i depends on the seed, the split and i alone."""

    _taken_over: Any = None
    _strength = 0.0
    """Both are set by `setup_to_vary`."""
    _push: Any = None

    def __init__(
        self,
        *,
        model: Any = "google/ddpm-cifar10-32",
        revision: str | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        scheduler: str | os.PathLike[str] = "auto",
        dtype: str = "auto",
        compile: bool = False,
        size: int | None = None,
        split: str = "train",
        variant: str | None = None,
        pixels: str = "float32",
        graphs: bool = True,
        noise: bool = False,
        views: int | None = None,
    ) -> None:
        counts = {"batch_size": batch_size, "steps": steps, "size": size, "views": views}
        for name, value in counts.items():
            if value is not None:
                checks.whole(name, value)
        self.size = size
        self.shuffle = size is not None
        self.batch_size = batch_size or 0  # Zero is settled in setup, unless a wrapper sets it.
        self._model = check_model(model)
        self._serves_noise, self._views = checks.flag("noise", noise), views
        self._revision = None if revision is None else str(revision)
        self._steps = steps
        self._scheduler = check_scheduler(scheduler)
        self._dtype = check_dtype(dtype)
        self._compile = checks.flag("compile", compile)
        self._graphs = checks.flag("graphs", graphs)
        self._split = str(split)
        self._variant = None if variant is None else str(variant)
        self._pixels = check_pixels(pixels)
        self._seed = 0
        self._device = torch.device("cpu")
        self._commit: str | None = None
        self._sampler: Any = None

    def setup_to_vary(self, pipeline: Any, strength: float, device: torch.device) -> None:
        """In place of `setup`: take over `pipeline`, to run the last `strength` of its steps."""
        self._taken_over, self._strength = pipeline, strength
        self.setup(device, 0)

    def vary(self, images: torch.Tensor, generators: list[Any], given: list[Any]) -> Varied:
        """`images` are in [0, 1]. `given` has their labels or prompts, if the model takes any."""
        if images.shape[1:] != (shape := image_shape(self._taken_over)):
            raise UsageError(
                f"{self._name!r} takes images of shape {shape}, not {tuple(images.shape[1:])}. Set "
                "the source's resolution, or resize in a map stage."
            )
        samples = self._sampler.vary(images, generators, *([self._tensor(given)] if given else []))
        return self._finite(self._sampler.decode(samples)).clamp_(0, 1), range(len(images))

    def info(self) -> dict[str, Any]:
        about = {"revision": self._commit, "views": self._views}
        return {key: value for key, value in about.items() if value} | pixels_info(self._pixels)

    def close(self) -> None:
        self._sampler = None

    @property
    def _name(self) -> str:
        return name_of(self._model)

    def _load(self, device: torch.device, seed: int) -> Any:
        """The checkpoint's pipeline, still on the CPU, so that it can be refused cheaply."""
        self._device, self._seed = device, seed
        if self._taken_over is not None:
            return self._taken_over
        pipeline, self._commit = load_pipeline(
            self._model, self._revision, self._variant, self._dtype, device
        )
        return pipeline

    def _prepare(self, pipeline: Any, scheduler: str | Path) -> int:
        """Put the pipeline on the device with its scheduler, and return the number of steps."""
        if isinstance(scheduler, Path):
            raise UsageError(
                "A fitted solver is for producer=diffusion and class_diffusion. "
                "Set scheduler to a name, such as checkpoint or unipc."
            )
        pipeline.scheduler, steps = build_scheduler(scheduler, pipeline, self._steps)
        if self._strength and not int(steps * self._strength):
            raise UsageError(f"strength={self._strength} runs none of {steps} steps. Raise either.")
        log.info("Sampling with %d steps of %s.", steps, type(pipeline.scheduler).__name__)
        self._place(pipeline)
        return steps

    def _build_sampler(
        self, pipeline: Any, labelled: bool, guidance: float = 1.0, null_label: int = 0
    ) -> Sampler:
        """Our own loop around the pipeline's denoiser, ready on the device."""
        scheduler, table = self._scheduler, None
        if scheduler == "auto" and self._steps is None and self._commit:
            scheduler = SHIPPED.get(self._model, scheduler)
        if isinstance(scheduler, Path) and not self._strength:  # It must start from pure noise.
            pipeline.scheduler, _ = build_scheduler("auto", pipeline, None)
            check_fittable(pipeline.scheduler)
            table = fitted_table(scheduler, pipeline, self._name, guidance, self._steps)
            steps = len(table.timesteps)
            log.info("Sampling with %d steps of the fitted solver %s.", steps, scheduler.name)
            self._place(pipeline)
        else:
            steps = self._prepare(pipeline, scheduler)
        on_cpu = self._device.type == "cpu"
        if self._dtype == "auto" and on_cpu and table and table.bfloat16 and has_bfloat16():
            denoiser_of(pipeline).bfloat16()
        sampler = Sampler(
            pipeline,
            steps,
            table,
            compile=self._compile,
            guidance=guidance,
            null_label=null_label,
            first=steps - int(steps * self._strength) if self._strength else None,
            push=self._push,
        )
        if self._graphs and self._device.type == "cuda":
            sampler.capture(self.batch_size * (self._views or 1), labelled)
        return sampler

    def _place(self, pipeline: Any) -> None:
        pipeline.to(self._device)
        for part in (denoiser_of(pipeline), decoder_of(pipeline)):
            if part is not None and self._device.type == "cpu":
                use_channels_last(part)
        usual = _batch_size_for(pipeline, self._device) // (self._views or 1)
        self.batch_size = self.batch_size or usual or 1

    def _generators(self, indices: list[int]) -> list[torch.Generator]:
        return sample_generators(self._seed, self._split, indices, self._views or 1)

    def _labels(self, indices: list[int]) -> list[torch.Tensor]:
        """What the denoiser is told about these samples."""
        return []

    def _tensor(self, numbers: Any) -> torch.Tensor:
        return upload(numbers, self._device, torch.int64)

    def _sampled(self, indices: list[int], latents: bool = False) -> dict[str, Any]:
        """A batch's first fields, from our own sampler."""
        generators, noise = self._generators(indices), None
        samples = self._sampler.denoise(generators, *self._labels(indices))
        if self._serves_noise:
            fresh = self._generators(indices)
            noise = self._sampler.noise(fresh)
            self._check_paired(fresh[0].get_state().equal(generators[0].get_state()))
        samples = samples if latents else self._sampler.decode(samples)
        return self._served(samples.to(self._device), latents, noise)

    def _check_paired(self, drew_once: bool) -> None:
        if not drew_once:
            raise UsageError(
                f"{self._name!r} draws more noise as it goes, so its starting noise does not "
                "decide the image. Set a scheduler that draws none, such as ddim, or noise=false."
            )

    def _served(
        self, samples: torch.Tensor, latents: bool, noise: torch.Tensor | None
    ) -> dict[str, Any]:
        """A batch's first fields, from tensors with a row for each view."""
        samples = self._finite(samples)
        if latents:
            batch = {"latent": samples}
        else:
            batch = {"image": as_pixels(samples.clamp_(0, 1), self._pixels)}
        if noise is not None:
            batch["noise"] = noise.float()
        if self._views:
            return {key: rows.unflatten(0, (-1, self._views)) for key, rows in batch.items()}
        return batch

    def _finite(self, samples: torch.Tensor) -> torch.Tensor:
        """`samples` in float32, unless the model overflowed: no trainer should learn from NaN."""
        if not samples.isfinite().all():
            raise UsageError(
                f"{self._name!r} gave NaN or infinite values. In half precision, set "
                "dtype=bfloat16 or float32; otherwise try scheduler=checkpoint."
            )
        # A copy, because autograd refuses a tensor that was made in inference mode.
        return samples.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _batch_size_for(pipeline: Any, device: torch.device) -> int:
    """Enough pixels to fill a GPU, or few enough that a CPU's first batch comes in seconds."""
    size = getattr(getattr(denoiser_of(pipeline), "config", None), "sample_size", None) or 128
    pixels = size * size if isinstance(size, int) else math.prod(size)
    if decoder_of(pipeline) is not None:
        pixels *= 16  # Latent models are far larger, and decoding takes memory too.
    budget, most = (256 * 32 * 32, 256) if device.type == "cuda" else (8 * 32 * 32, 64)
    return max(1, min(most, budget // pixels))
