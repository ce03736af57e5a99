"""The parts of a pipeline, whatever it calls them."""

from typing import Any

import torch

from gensocket.kit import UsageError


def _first(pipeline: Any, *names: str) -> Any:
    parts = (getattr(pipeline, name, None) for name in names)
    return next((part for part in parts if part is not None), None)


def denoiser_of(pipeline: Any) -> Any:
    """The pipeline's UNet or transformer, or `None`."""
    return _first(pipeline, "unet", "transformer")


def decoder_of(pipeline: Any) -> Any:
    """The autoencoder of a latent pipeline, or `None`."""
    return _first(pipeline, "vae", "vqvae")


def sample_shape(pipeline: Any) -> tuple[int, ...]:
    """The channels, height and width that the denoiser works on."""
    config = denoiser_of(pipeline).config
    size = config.get("sample_size")
    if size is None:
        raise UsageError("The model does not say its image size. Set sample_size in its config.")
    return (config.in_channels, *((size, size) if isinstance(size, int) else size))


def image_shape(pipeline: Any) -> tuple[int, ...]:
    """The channels, height and width of its images."""
    shape, decoder = sample_shape(pipeline), decoder_of(pipeline)
    if decoder is None:
        return shape
    factor = 2 ** (len(decoder.config.block_out_channels) - 1)
    return (decoder.config.in_channels, *(side * factor for side in shape[1:]))


def use_channels_last(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
