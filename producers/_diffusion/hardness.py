"""Steering diffusion toward images on which a learner is unsure."""

from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError, checks
from gensocket.producers._diffusion.base import DiffusionBase
from gensocket.producers._diffusion.parts import decoder_of
from gensocket.producers._diffusion.sampler import decoded
from gensocket.producers._learner import entropy, learner_of, logits_of

_USUAL = 0.4


class Steerable(DiffusionBase):
    """A diffusion producer that may have a learner. Its `make` is `steered`."""

    def __init__(
        self,
        *,
        learner: Any = None,
        max_staleness: int | None = None,
        hardness: float | None = None,
        latents: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.learner = learner_of(learner, max_staleness)
        self._latents = checks.flag("latents", latents)
        usual = _USUAL if self.learner else 0
        self._hardness = usual if hardness is None else checks.number("hardness", hardness, least=0)
        if self._hardness and not self.learner:
            raise UsageError("hardness needs a learner to steer by. Set one, or leave it null.")
        if self._hardness and self._serves_noise:
            raise UsageError("With hardness, the noise does not decide the image. Set noise=false.")

    def _steer(self, pipeline: Any) -> None:
        if self.learner:
            self.learner.setup(self._device)
        if self.learner and self._hardness:
            pixels = None if self._latents else self._pixels
            self._push = Push(self.learner.module, self._hardness, pipeline, pixels, self._device)


class Push:
    """Moves a denoiser's guess at the clean sample up the gradient of a learner's entropy.

    The move's root mean square is `hardness` times the noise's variance, whatever the gradient's
    scale, so the last steps clean up after it. That makes another denoiser, which any solver can
    follow in any number of steps.
    """

    def __init__(
        self, learner: Any, hardness: float, pipeline: Any, pixels: str | None, device: torch.device
    ) -> None:
        """`pixels` is how images are served, or `None` if latents are."""
        self._learner, self._hardness, self._pixels = learner, hardness, pixels
        self._decoder = decoder_of(pipeline) if pixels else None
        is_shifted = type(pipeline).__name__ == "StableDiffusion3Pipeline"
        self._shift = pipeline.vae.config.shift_factor if is_shifted else 0
        self._is_checked = pixels != "uint8"
        scheduler = pipeline.scheduler
        name, kind = type(scheduler).__name__, scheduler.config.get("prediction_type")
        # By timestep: the guess's weights of the state and the output, and a move's in the output.
        if name == "FlowMatchEulerDiscreteScheduler":
            noise = torch.linspace(0, 1, scheduler.config.num_train_timesteps + 1)
            rows = torch.ones_like(noise), noise, noise
        elif hasattr(scheduler, "alphas_cumprod") and kind in ("epsilon", "v_prediction", "sample"):
            signal, noise = scheduler.alphas_cumprod.sqrt(), (1 - scheduler.alphas_cumprod).sqrt()
            rows = {
                "epsilon": (1 / signal, noise / signal, signal * noise),
                "v_prediction": (signal, noise, noise),
                "sample": (0 * noise, -torch.ones_like(noise), -(noise**2)),
            }[kind]
        else:
            raise UsageError(f"hardness cannot steer a model of {name}. Use producer=select.")
        self._table = torch.stack(rows, 1).to(device)

    def __call__(self, output: Tensor, times: Tensor, states: Tensor) -> Tensor:
        """The network's `output` for these inputs, moved. Any learned variance stays."""
        rows = times.to(self._table.device, non_blocking=True).round().long().view(-1)
        of_state, of_output, gain = self._table[rows].T[..., None, None, None]
        pushed, channels = output.clone(), states.shape[1]
        guesses = of_state * states - of_output * output[:, :channels]
        # A backward pass through a decoder takes gigabytes for each image.
        slopes = torch.cat([*map(self._slope, guesses.split(1 if self._decoder else len(states)))])
        unit = torch.nn.functional.normalize(slopes.double().flatten(1), eps=1e-100)
        pushed[:, :channels] -= self._hardness * unit.shape[1] ** 0.5 * gain * unit.view_as(states)
        return pushed

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _slope(self, guesses: Tensor) -> Tensor:
        seen = guesses = guesses.clone().requires_grad_()
        if self._pixels:
            seen = decoded(self._decoder, guesses, self._shift).clamp(0, 1)
        if self._pixels == "uint8":
            seen = seen * 255
        logits = logits_of(self._learner, seen)
        if not self._is_checked:
            self._check_bytes(seen.detach().round())
        if logits.ndim != 2 or not logits.requires_grad:
            raise UsageError("hardness needs one row of logits an image, which have a gradient.")
        # The logarithm has the same direction, which does not vanish where the learner is sure.
        unsure = entropy(logits.double()).clamp(min=1e-300).log()
        return torch.autograd.grad(unsure.sum(), guesses)[0]

    def _check_bytes(self, images: Tensor) -> None:
        """uint8 has no gradient, so floats stand in. The learner must not tell them apart."""
        ours, served = (logits_of(self._learner, one).float() for one in (images, images.byte()))
        if not torch.allclose(ours, served, rtol=0.05, atol=0.05):
            raise UsageError(
                "hardness gives the learner floats from 0 to 255, which it reads otherwise than "
                "uint8. Have it scale both alike, or set pixels=float32."
            )
        self._is_checked = True
