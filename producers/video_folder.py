"""A folder of videos."""

import contextlib
import random
from typing import Any

import numpy as np
import torch

from gensocket.kit import checks, require
from gensocket.producers._files.containers import open_container
from gensocket.producers._files.folder import Folder
from gensocket.producers._files.pixels import Resampler, choose_crop
from gensocket.producers._files.timeline import Timeline, measure, shown_at, track
from gensocket.producers._pixel_option import check_pixels, pixels_info

__all__ = ["VideoFolder"]

_OFTEN_SOUND = (".ogg", ".3g2")


class VideoFolder(Folder):
    """Batches of `video` (float32, N x frames x 3 x H x W, in [0, 1]), `label` and `index`.

    Each sub-folder of `root` is a class. A sample is `frames` pictures of a file, `1 / fps`
    seconds apart whatever the file's own rate; a file that is too short repeats its last one.
    `augment` picks a random start, and one crop and flip for the whole clip. Without it a sample
    is the central square of the middle of the file. `pixels="uint8"` serves 0 to 255.
    `folder` is `root` and the other options of `Folder`.
    """

    _extensions = frozenset(
        {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv"}
        | {".ts", ".mts", ".m2ts", ".vob", ".3gp", ".asf", ".mxf", ".y4m"}
        | {".h264", ".264", ".h265", ".hevc", *_OFTEN_SOUND}
    )

    def __init__(
        self,
        *,
        frames: int = 16,
        fps: float = 8.0,
        resolution: int = 112,
        min_area: float = 0.3,
        batch_size: int = 8,
        pixels: str = "float32",
        **folder: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **folder)
        self._frames = checks.whole("frames", frames)
        self._fps = checks.number("fps", fps, above=0)
        self._min_area = checks.number("min_area", min_area, above=0, most=1)
        side = checks.whole("resolution", resolution)
        self._pixels = check_pixels(pixels)
        self._columns = {"video": ((frames, 3, side, side), np.dtype(pixels).type)}

    def setup(self, device: torch.device, seed: int) -> None:
        self._av = require("av", "video")
        self._resampler = Resampler("video")
        self._timelines: dict[str, Timeline] = {}
        super().setup(device, seed)

    def info(self) -> dict[str, Any]:
        return super().info() | pixels_info(self._pixels)

    def _is_sample(self, path: str) -> bool:
        if path.lower().endswith(_OFTEN_SOUND):
            with contextlib.suppress(self._av.FFmpegError), open_container(path) as container:
                return track(container) is not None
        return super()._is_sample(path)  # Loading reports it if it is broken.

    def _load(self, path: str, rng: random.Random | None, row: dict[str, np.ndarray]) -> None:
        if path not in self._timelines:
            self._timelines[path] = measure(path)
        timeline = self._timelines[path]
        spare = max(0.0, timeline.end - timeline.start - self._frames / self._fps)
        first = timeline.start + (spare / 2 if rng is None else rng.uniform(0, spare))
        times = [first + number / self._fps for number in range(self._frames)]
        frames = shown_at(path, timeline, times)
        crop = None
        for (stream, frame), out in zip(frames, row["video"], strict=True):
            if crop is None:
                swap, down, across = _orientation(self._av, frame)
            # PyAV keeps a converter for each thread, and a fork hangs if that has threads too.
            pixels = frame.to_ndarray(format="rgb24", threads=1)
            pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]
            height, width = pixels.shape[:2]
            if crop is None:
                # Pixels need not be square, and the crop is chosen on the picture as shown.
                stretch = float(stream.sample_aspect_ratio or 1)
                shown = max(1, round(width * (1 / stretch if swap else stretch))), height
                crop = choose_crop(*shown, rng, self._min_area)
            self._resampler.write(pixels, crop.scaled(width / shown[0], height / shown[1]), out)


def _orientation(av: Any, frame: Any) -> tuple[bool, int, int]:
    """Whether a player swaps rows and columns, and then its step along each: 1 or -1."""
    # `frame.side_data` would tie the frame into a cycle, and keep its pixels until a collection.
    matrix = av.sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # The point (x, y) is shown at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    swap = abs(b) > abs(a)
    down, across = (b, c) if swap else (d, a)
    return swap, -1 if down < 0 else 1, -1 if across < 0 else 1
