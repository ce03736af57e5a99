"""Running a vision model, or the encoder of a VAE."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.layers import Layers
from gensocket.producers._encode.logits import draws_for, from_logits
from gensocket.producers._encode.request import FROM_LOGITS, MAIN, Fields, Inputs, Request
from gensocket.producers._models.image import Processor, unit_images
from gensocket.producers._tensors import upload

_VIDEO_VAES = {"AutoencoderKLQwenImage", "AutoencoderKLWan"}
_VAES = _VIDEO_VAES | {
    *("AutoencoderKL", "AsymmetricAutoencoderKL", "AutoencoderDC", "AutoencoderTiny"),
    *("AutoencoderKLFlux2", "AutoencoderKLHunyuanImage", "VQModel"),
}


class Vision:
    """`pooled` says whether the checkpoint has the weights of its pooler."""

    def __init__(self, module: Any, processor: Any, request: Request, pooled: bool) -> None:
        self.module, self._request, self._pooled = module.to(request.device), request, pooled
        config = getattr(module.config, "vision_config", module.config)
        timm = getattr(processor, "data_config", None)
        channels = timm["input_size"][0] if timm else getattr(config, "num_channels", 3)
        self._processor = Processor(processor, channels, request.resolution)
        self._layers = Layers(module, request)
        self._has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name, _ in module.named_parameters()
        )
        self.about: dict[str, Any] = {}
        if request.output in FROM_LOGITS:
            names = module.config.id2label or {}
            self.about["classes"] = [names[label] for label in sorted(names)]

    def __call__(self, inputs: Inputs) -> Fields:
        request, images = self._request, _images(inputs, self._request)
        given = self._processor(images)
        pixels = given["pixel_values"] = given["pixel_values"].to(request.precision)
        if self.module.config.model_type == "vit_mae":
            # It keeps a share of the patches, sorted by this noise.
            self.module.config.mask_ratio = 0.0
            count = pixels.shape[2:].numel() // self.module.config.patch_size**2
            given["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        result, layers = self._layers.run(lambda: self._output(given))
        if request.output is None:
            return layers
        return from_logits(result, request, draws_for(len(images), request)) | layers

    def _output(self, given: Inputs) -> Tensor:
        if self._request.output in FROM_LOGITS:
            return self.module(**given).logits
        is_paired = hasattr(self.module, "get_image_features")
        output = (self.module.get_image_features if is_paired else self.module)(**given)
        if self._request.output == "hidden":
            return output.last_hidden_state
        for name in ("image_embeds", "pooler_output") if self._pooled else ():
            if getattr(output, name, None) is not None:
                return output[name].flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)


class Vae:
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
        self.module, self._request = module.to(request.device).eval(), request
        self._layers, self._is_video = Layers(module, request), bool(classes & _VIDEO_VAES)
        self._precision = request.autocast if own else contextlib.nullcontext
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
        self.about: dict[str, Any] = {
            "scale": scale.squeeze().tolist(),
            "shift": shift.squeeze().tolist(),
        }

    def __call__(self, inputs: Inputs) -> Fields:
        side, config = self._request.resolution, self.module.config
        channels = 3 if self._is_video else config.get("in_channels", 3)
        images = unit_images(_images(inputs, self._request), channels, side)
        pixels = (images * 2 - 1).expand(-1, channels, -1, -1).to(self.module.dtype)
        pixels = pixels[:, :, None] if self._is_video else pixels
        with self._precision():
            encoded, layers = self._layers.run(lambda: self.module.encode(pixels))
        if self._request.output is None:
            return layers
        if isinstance(latent := encoded[0], Tensor):
            latent = latent.float()
        else:
            # On the CPU, so that every device gets the same. A stage seeds each row by its sample.
            noise = upload(torch.randn(latent.mean.shape), pixels.device)
            latent = latent.mean.float() + latent.std.float() * noise
        latent = latent[:, :, 0] if self._is_video else latent
        if self._patch > 1:
            if latent.shape[2] % self._patch or latent.shape[3] % self._patch:
                raise UsageError("This VAE needs sides that are multiples of 16. Set resolution.")
            latent = torch.pixel_unshuffle(latent, self._patch)
        return {MAIN: (latent - self._shift) * self._scale} | layers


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
