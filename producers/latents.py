"""A folder of captioned images, as a latent diffusion model's inputs."""

import os
from typing import Any

from gensocket.kit import UsageError, checks
from gensocket.producer import Producer
from gensocket.producers.encode import Encode
from gensocket.producers.image_folder import ImageFolder

__all__ = ["Latents"]


class Latents(Encode):
    """Batches of `latent`, `hidden`, `attention_mask`, `caption` and `index`.

    It is an `ImageFolder` of `root` under two `Encode` stages, for the text encoder and the VAE of
    the diffusers pipeline `model`. `folder` is `root` and any other option of that folder.
    `conf/producer/latents.yaml` describes the rest.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str],
        revision: str | None = None,
        resolution: int = 512,
        augment: bool = False,
        min_area: float = 0.8,
        captions: bool | str | os.PathLike[str] = True,
        text_encoder: str | None = None,
        max_length: int | None = None,
        labels: bool = False,
        keep_image: bool = False,
        dtype: str = "auto",
        store_dtype: str = "float32",
        batch_size: int = 8,
        **folder: Any,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UsageError(f"model must be a pipeline's hub name or folder, not {model!r}.")
        if captions is None:
            raise UsageError("captions cannot be null here. Set true, or false for latents alone.")
        source: Producer = ImageFolder(
            resolution=resolution,
            augment=augment,
            min_area=min_area,
            labels=labels,
            captions=captions,
            batch_size=batch_size,
            **folder,
        )
        if captions:
            source = Encode(
                source=source,
                model=model,
                revision=revision,
                subfolder=text_encoder,
                field="caption",
                output="hidden",
                max_length=max_length,
                dtype=dtype,
                store_dtype=store_dtype,
            )
        super().__init__(
            source=source,
            model=model,
            revision=revision,
            output="latent",
            keep_field=checks.flag("keep_image", keep_image),
            dtype=dtype,
            store_dtype=store_dtype,
        )
