"""Running a vision model, or the encoder of a VAE."""

from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.request import FROM_LOGITS, MAIN, Fields, Inputs, Request
from gensocket.producers._encode.runner import Runner
from gensocket.producers._models.image import Processor, unit_images
from gensocket.producers._tensors import upload

_VIDEO_VAES = {"AutoencoderKLQwenImage", "AutoencoderKLWan"}
_VAES = _VIDEO_VAES | {
    *("AutoencoderKL", "AsymmetricAutoencoderKL", "AutoencoderDC", "AutoencoderTiny"),
    *("AutoencoderKLFlux2", "AutoencoderKLHunyuanImage", "VQModel"),
}


class Vision(Runner):
    """`pooled` says whether the checkpoint has the weights of its pooler."""

    def __init__(self, module: Any, request: Request, processor: Any, pooled: bool) -> None:
        super().__init__(module, request)
        config = getattr(module.config, "vision_config", module.config)
        timm = getattr(processor, "data_config", None)
        channels = timm["input_size"][0] if timm else getattr(config, "num_channels", 3)
        self._processor = Processor(processor, channels, request.resolution)
        self._pooled = ("image_embeds", "pooler_output") if pooled else ()
        self._has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name, _ in module.named_parameters()
        )
        if request.output in FROM_LOGITS:
            names = module.config.id2label or {}
            self.about["classes"] = [names[label] for label in sorted(names)]

    def _forward(self, inputs: Inputs) -> Any:
        module, given = self.module, self._processor(_images(inputs, self._request))
        pixels = given["pixel_values"] = given["pixel_values"].to(self._request.precision)
        if module.config.model_type == "vit_mae":
            # It keeps a share of the patches, sorted by this noise.
            module.config.mask_ratio = 0.0
            count = pixels.shape[2:].numel() // module.config.patch_size**2
            given["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        is_paired = hasattr(module, "get_image_features") and "classes" not in self.about
        return (module.get_image_features if is_paired else module)(**given)

    def _read(self, result: Any, inputs: Inputs) -> Fields:
        if self._request.output != "features":
            return {MAIN: result["logits" if "classes" in self.about else "last_hidden_state"]}
        for name in self._pooled:
            if getattr(result, name, None) is not None:
                return {MAIN: result[name].flatten(1)}
        if (hidden := result.last_hidden_state).ndim == 4:
            return {MAIN: hidden.mean((2, 3))}
        return {MAIN: hidden[:, 0] if self._has_class_token else hidden.mean(1)}


class Vae(Runner):
    """`unused` names the VAE's settings that its pipeline does not apply."""

    def __init__(
        self, module: Any, request: Request, unused: tuple[str, ...] = (), own: bool = False
    ) -> None:
        classes = {kind.__name__ for kind in type(module).__mro__}
        if not classes & _VAES:
            raise UsageError(
                f"output=latent does not know how a {type(module).__name__}'s latents are scaled. "
                f"Set model to one of {sorted(_VAES)}, or to a function that returns the latents."
            )
        super().__init__(module, request, own)
        self._is_video = bool(classes & _VIDEO_VAES)
        config = {key: value for key, value in module.config.items() if key not in unused}
        scale, shift = config.get("scaling_factor") or 1.0, config.get("shift_factor") or 0.0
        if "VQModel" in classes and "scaling_factor" in config.get("_use_default_values", ()):
            scale = 1.0  # It learned unscaled latents, but diffusers fills in another's factor.
        scale, shift = torch.tensor(scale).double(), torch.tensor(shift).double()
        self._patch = 2 if "AutoencoderKLFlux2" in classes else 1
        if self._patch > 1:
            shift = module.bn.running_mean.double()
            scale = (module.bn.running_var.double() + config["batch_norm_eps"]).rsqrt()
        elif config.get("latents_mean") is not None and config.get("latents_std") is not None:
            shift = torch.tensor(config["latents_mean"])
            scale = scale / torch.tensor(config["latents_std"])
        self._scale, self._shift = (
            upload(one.float().reshape(-1, 1, 1), request.device) for one in (scale, shift)
        )
        self.about = {"scale": scale.squeeze().tolist(), "shift": shift.squeeze().tolist()}

    def _forward(self, inputs: Inputs) -> Any:
        side, config = self._request.resolution, self.module.config
        channels = 3 if self._is_video else config.get("in_channels", 3)
        images = unit_images(_images(inputs, self._request), channels, side)
        pixels = (images * 2 - 1).expand(-1, channels, -1, -1).to(self.module.dtype)
        return self.module.encode(pixels[:, :, None] if self._is_video else pixels)

    def _read(self, result: Any, inputs: Inputs) -> Fields:
        if isinstance(latent := result[0], Tensor):
            latent = latent.float()
        else:
            # On the CPU, so that every device gets the same. A stage seeds each row by its sample.
            noise = upload(torch.randn(latent.mean.shape), self._request.device)
            latent = latent.mean.float() + latent.std.float() * noise
        latent = latent[:, :, 0] if self._is_video else latent
        if self._patch > 1:
            if latent.shape[2] % self._patch or latent.shape[3] % self._patch:
                raise UsageError("This VAE needs sides that are multiples of 16. Set resolution.")
            latent = torch.pixel_unshuffle(latent, self._patch)
        return {MAIN: (latent - self._shift) * self._scale}


def _images(inputs: Inputs, request: Request) -> Tensor:
    (name, images), *others = inputs.items()
    if others:
        raise UsageError(f"The model takes only images, not {list(inputs)}. Set field to one.")
    if not isinstance(images, Tensor):
        raise UsageError(
            f"{name!r} is a {type(images).__name__}, not a tensor of images. If the model also "
            f"reads text, set field={{input_ids: {name}}}."
        )
    return upload(images, request.device)
