"""A folder of videos."""

import itertools
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gensocket.kit import checks, require
from gensocket.producers._files.folder import Folder
from gensocket.producers._files.pixels import Resampler, choose_crop
from gensocket.producers._files.timeline import measure
from gensocket.producers._pixel_option import check_pixels, pixels_info

__all__ = ["VideoFolder"]

_SLACK = 1e-3  # Seconds. Some containers round their times to a millisecond.


class VideoFolder(Folder):
    """Batches of `video` (float32, N x frames x 3 x H x W, in [0, 1]), `label` and `index`.

    Each sub-folder of `root` is a class. A sample is `frames` pictures of a file, `1 / fps`
    seconds apart whatever the file's own rate; a file that is too short repeats its last one.
    `augment` picks a random start, and one crop and flip for the whole clip. Without it a sample
    is the central square of the middle of the file. `pixels="uint8"` serves 0 to 255.
    """

    _extensions = frozenset(
        {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv"}
    )

    def __init__(
        self,
        *,
        root: str | os.PathLike[str],
        frames: int = 16,
        fps: float = 8.0,
        resolution: int = 112,
        augment: bool = True,
        min_area: float = 0.3,
        labels: bool = True,
        batch_size: int = 8,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int | None = None,
        on_error: str = "raise",
        pixels: str = "float32",
    ) -> None:
        super().__init__(
            root=root,
            labels=labels,
            augment=augment,
            batch_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            num_workers=num_workers,
            on_error=on_error,
        )
        self._frames = checks.whole("frames", frames)
        self._fps = checks.number("fps", fps, above=0)
        self._min_area = checks.number("min_area", min_area, above=0, most=1)
        side = checks.whole("resolution", resolution)
        self._pixels = check_pixels(pixels)
        self._columns = {"video": ((frames, 3, side, side), np.dtype(pixels).type)}

    def setup(self, device: torch.device, seed: int) -> None:
        self._av = require("av", "video")
        self._resampler = Resampler("video")
        self._spans: dict[str, tuple[float, float]] = {}
        super().setup(device, seed)

    def info(self) -> dict[str, Any]:
        return super().info() | pixels_info(self._pixels)

    def _load(self, path: str, rng: random.Random | None, row: dict[str, np.ndarray]) -> None:
        if path not in self._spans:
            self._spans[path] = measure(self._av, path)
        start, end = self._spans[path]
        with self._av.open(path, metadata_errors="ignore") as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1  # The pool already has a thread per core.
            spare = max(0.0, end - start - self._frames / self._fps)
            offset = spare / 2 if rng is None else rng.uniform(0, spare)
            first = start + offset
            times = [first + number / self._fps for number in range(self._frames)]
            frames = _shown_at(times, _decode(container, stream, first if offset else None))
            crop = None
            for frame, out in zip(frames, row["video"], strict=True):
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                height, width = pixels.shape[:2]
                if crop is None:
                    # Pixels need not be square, and the crop is chosen on the picture as shown.
                    stretch = float(stream.sample_aspect_ratio or 1)
                    stretch = 1 / stretch if frame.rotation % 180 else stretch
                    shown = max(1, round(width * stretch)), height
                    crop = choose_crop(*shown, rng, self._min_area)
                self._resampler.write(pixels, crop.scaled(width / shown[0], height / shown[1]), out)


def _decode(container: Any, stream: Any, start: float | None) -> Iterator[Any]:
    """Frames from no later than `start`, or from the beginning."""
    if start is not None:
        container.seek(int(start / stream.time_base), stream=stream)
        frames = container.decode(stream)
        head = next(frames, None)
        if head is not None and head.time is not None and head.time <= start + _SLACK:
            return itertools.chain([head], frames)
        container.seek(0)  # Without an index, a seek can land too late.
    return container.decode(stream)


def _shown_at(times: list[float], frames: Iterator[Any]) -> Iterator[Any]:
    """The frame that a player shows at each of `times`."""
    current = next(frames, None)
    if current is None:
        raise ValueError("it has no frames")
    coming = next(frames, None)
    for time in times:
        while coming is not None and (coming.time or 0) <= time + _SLACK:
            current, coming = coming, next(frames, None)
        yield current
