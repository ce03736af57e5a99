"""A folder of images."""

import os
import random
from collections.abc import Collection
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from gensocket.kit import checks, derive_seed
from gensocket.producers._files.captions import CaptionFiles, check_captions
from gensocket.producers._files.folder import Folder
from gensocket.producers._files.images import Chooser, Decoder, Picture
from gensocket.producers._files.kept import PictureCache
from gensocket.producers._files.pixels import Crop, Resampler, choose_crop
from gensocket.producers._files.text import check_encoding
from gensocket.producers._pixel_option import check_pixels, pixels_info

__all__ = ["ImageFolder"]


class ImageFolder(Folder):
    """Batches of `image` (float32, N x 3 x resolution x resolution, in [0, 1]), `label`, `index`.

    Each sub-folder of `root` is a class. With none, or with `labels=False`, there is no `label`.
    `augment` takes a random crop of at least `min_area` of the image and flips half of them;
    without it a sample is the image's central square. `pixels="uint8"` serves 0 to 255.
    `cache_gb` keeps that many gigabytes of decoded images for later epochs, and changes no sample.
    `caption` is a list of strings, from a metadata table or a text file beside each image. An image
    with none has "", unless `captions=True` insists; `False` reads none. Several take turns.
    `folder` is `root` and the other options of `Folder`.
    """

    _extensions = frozenset(
        {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".jp2"}
        | {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"}
    )
    _unread = (".heic", ".heif", ".jxl", ".exr", ".tga", ".dcm", ".dng", ".cr2", ".nef", ".arw")

    def __init__(
        self,
        *,
        resolution: int = 224,
        min_area: float = 0.08,
        pixels: str = "float32",
        cache_gb: float = 0,
        captions: bool | str | os.PathLike[str] | None = None,
        caption_field: str | None = None,
        encoding: str = "utf-8",
        **folder: Any,
    ) -> None:
        super().__init__(**folder)
        self._resolution = checks.whole("resolution", resolution)
        self._min_area = checks.number("min_area", min_area, above=0, most=1)
        self._pixels = check_pixels(pixels)
        self._cache_gb = checks.number("cache_gb", cache_gb, least=0)
        self._cache: PictureCache | None = None
        self._wants_captions = check_captions(captions, caption_field)
        self._caption_field = caption_field
        self._encoding = check_encoding(encoding)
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

    def _read_others(self, samples: list[str], others: list[str]) -> Collection[str]:
        options = self._wants_captions, self._caption_field, self._encoding
        files, skips = CaptionFiles(self._root, *options, used=set()), self._broken.skips
        self._captions = files.read(self._paths, samples, others, self._warnings.add, skips)
        self._uncaptioned = {self._path(at) for at, own in enumerate(self._captions) if not own}
        return files.used

    def _extras(self, indices: list[int], epoch: int) -> dict[str, Any]:
        return {"caption": [self._caption(i, epoch) for i in indices]} if self._captions else {}

    def _caption(self, index: int, epoch: int) -> str:
        texts = self._captions[index]
        if len(texts) == 1 or not self._augment:
            return texts[0]
        return texts[(derive_seed(self._seed, "caption", index) + epoch) % len(texts)]

    def _load(self, path: str, rng: random.Random | None, row: dict[str, np.ndarray]) -> None:
        if path in self._uncaptioned:
            raise ValueError("it has no caption")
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
