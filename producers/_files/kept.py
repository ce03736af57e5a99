"""Decoded images that are kept in memory for later epochs."""

import dataclasses
import os
import threading
from collections.abc import Callable

import numpy as np

from gensocket.producers._files.images import Chooser, Picture, shrink_for
from gensocket.producers._files.pixels import Crop

_GB = 10**9
_BOOKKEEPING = 1024  # Bytes beside a picture's pixels. They matter for thumbnails.


class PictureCache:
    """Keeps pictures until one does not fit. Any thread may call it.

    Nothing is evicted: every epoch reads every file, so no picture is worth more than another.
    """

    def __init__(self, gigabytes: float, side: int, warn: Callable[[str], None]) -> None:
        self.is_full = False
        self._gigabytes, self._side, self._warn = gigabytes, side, warn
        self._room = gigabytes * _GB
        self._pictures: dict[str, tuple[Picture, ...]] = {}
        """By path. A large JPEG has one for each reduced size that its crops have called for."""
        self._hits = self._misses = 0
        self._lock = threading.Lock()
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self._room > memory:
            warn(
                f"cache_gb={gigabytes:g} is more than this machine's {memory / _GB:.1f} GB of "
                "memory, so a large folder would get the server killed. Lower it."
            )

    def find(self, path: str, choose: Chooser) -> tuple[np.ndarray, Crop] | None:
        """What the decoder would give, if that is kept. Counts a hit or a miss."""
        found = None
        for picture in self._pictures.get(path, ()):
            crop = choose(picture.width, picture.height)
            if picture.shrink in (None, shrink_for(crop, self._side)):
                found = picture.part(crop)
                break
        with self._lock:
            self._hits += found is not None
            self._misses += found is None
        return found

    def add(self, path: str, picture: Picture) -> None:
        # A picture that was turned upright is a view, which OpenCV would copy at every use.
        picture = dataclasses.replace(picture, pixels=np.ascontiguousarray(picture.pixels))
        size = picture.pixels.nbytes + _BOOKKEEPING
        with self._lock:
            kept = self._pictures.get(path, ())
            if self.is_full or any(other.shrink == picture.shrink for other in kept):
                return
            if size <= self._room:
                self._room -= size
                self._pictures[path] = (*kept, picture)
                return
            self.is_full = True
            self._warn(
                f"The cache of decoded images is full: cache_gb={self._gigabytes:g} holds "
                f"{len(self._pictures):,} of the files. The rest are decoded in every epoch. "
                "Raise cache_gb to keep more."
            )

    def info(self) -> dict[str, int]:
        return {"cache_hits": self._hits, "cache_misses": self._misses}

    def clear(self) -> None:
        self._pictures.clear()
