"""A folder of images."""

import os
import random
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from gensocket.kit import checks
from gensocket.producers._files.folder import Folder
from gensocket.producers._files.images import Chooser, Decoder, Picture
from gensocket.producers._files.kept import PictureCache
from gensocket.producers._files.pixels import Crop, Resampler, choose_crop
from gensocket.producers._pixel_option import check_pixels, pixels_info

__all__ = ["ImageFolder"]


class ImageFolder(Folder):
    """Batches of `image` (float32, N x 3 x resolution x resolution, in [0, 1]), `label`, `index`.

    Each sub-folder of `root` is a class. With none, or with `labels=False`, there is no `label`.
    `augment` takes a random crop of at least `min_area` of the image and flips half of them;
    without it a sample is the image's central square. `pixels="uint8"` serves 0 to 255.
    `cache_gb` keeps that many gigabytes of decoded images for later epochs, and changes no sample.
    """

    _extensions = frozenset(
        {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".jp2"}
        | {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"}
    )

    def __init__(
        self,
        *,
        root: str | os.PathLike[str],
        resolution: int = 224,
        augment: bool = True,
        min_area: float = 0.08,
        labels: bool = True,
        classes: Sequence[str | int] | None = None,
        batch_size: int = 64,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int | None = None,
        on_error: str = "raise",
        pixels: str = "float32",
        cache_gb: float = 0,
    ) -> None:
        super().__init__(
            root=root,
            labels=labels,
            classes=classes,
            augment=augment,
            batch_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            num_workers=num_workers,
            on_error=on_error,
        )
        self._resolution = checks.whole("resolution", resolution)
        self._min_area = checks.number("min_area", min_area, above=0, most=1)
        self._pixels = check_pixels(pixels)
        self._cache_gb = checks.number("cache_gb", cache_gb, least=0)
        self._cache: PictureCache | None = None
        self._columns = {"image": ((3, resolution, resolution), np.dtype(pixels).type)}

    def setup(self, device: torch.device, seed: int) -> None:
        self._decoder = Decoder(self._resolution)
        self._resampler = Resampler("image")
        super().setup(device, seed)
        if self._cache_gb:
            self._cache = PictureCache(self._cache_gb, self._resolution, self._warnings.add)

    def info(self) -> dict[str, Any]:
        counts = self._cache.info() if self._cache else {}
        return super().info() | pixels_info(self._pixels) | counts

    def close(self) -> None:
        super().close()
        if self._cache:
            self._cache.clear()

    def _load(self, path: str, rng: random.Random | None, row: dict[str, np.ndarray]) -> None:
        # One draw for a sample, however often the cache and the decoder ask.
        choose = cache(partial(choose_crop, rng=rng, min_area=self._min_area))
        found = self._cache.find(path, choose) if self._cache else None
        self._resampler.write(*found or self._read(path, choose), row["image"])

    def _read(self, path: str, choose: Chooser) -> tuple[np.ndarray, Crop]:
        with open(path, "rb", buffering=0) as file:
            data = file.read()
        keep = self._cache.add if self._cache and not self._cache.is_full else None
        picture = self._decoder.decode(data, choose, all_rows=bool(keep) and self._augment)
        part = picture.part(choose(picture.width, picture.height))
        if keep and not self._augment:  # Every epoch has this crop, so only it is kept.
            side = self._resolution
            picture = Picture(self._resampler.resize(*part, side), side, side)
            part = picture.part(choose(side, side))
        if keep:
            keep(path, picture)
        return part
