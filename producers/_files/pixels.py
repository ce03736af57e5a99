"""Choosing a crop and resampling it. Pixels stay uint8 until they are written to the batch."""

import math
import random
import threading
from dataclasses import dataclass

import numpy as np

from gensocket.kit import require

_LOG_ASPECT = math.log(4 / 3)
_SHARP_ENOUGH = 1.25  # Shrinking by less than this aliases too little to need a filter.
_MOST_BY_BLUR = 3  # Shrinking by more needs over five taps. Averaging areas is slower.


@dataclass
class Crop:
    left: int
    top: int
    width: int
    height: int
    flip: bool = False

    def scaled(self, x: float, y: float) -> "Crop":
        """The same region of an image whose sides were multiplied by `x` and `y`."""
        right = max(1, round((self.left + self.width) * x))
        bottom = max(1, round((self.top + self.height) * y))
        left, top = min(round(self.left * x), right - 1), min(round(self.top * y), bottom - 1)
        return Crop(left, top, right - left, bottom - top, self.flip)


def choose_crop(width: int, height: int, rng: random.Random | None, min_area: float) -> Crop:
    """The central square, or with `rng` a random resized crop that is flipped half the time."""
    flip = rng is not None and rng.random() < 0.5
    if rng is not None:
        for _ in range(10):
            area = width * height * rng.uniform(min_area, 1)
            aspect = math.exp(rng.uniform(-_LOG_ASPECT, _LOG_ASPECT))
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                return Crop(rng.randint(0, width - w), rng.randint(0, height - h), w, h, flip)
    side = min(width, height)
    return Crop((width - side) // 2, (height - side) // 2, side, side, flip)


class Resampler:
    """Antialiased bilinear resizing, close to Pillow's and several times as fast."""

    def __init__(self, extra: str) -> None:
        self._cv2 = require("cv2", extra)
        # OpenCV's own threads would only compete with ours. Off the main thread the setting
        # belongs to the trainer whose process this is.
        if threading.current_thread() is threading.main_thread():
            self._cv2.setNumThreads(1)

    def resize(self, pixels: np.ndarray, crop: Crop, side: int) -> np.ndarray:
        """The crop of uint8 H x W x 3, as side x side x 3."""
        cv2 = self._cv2
        pixels = pixels[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
        if max(pixels.shape[:2]) > _MOST_BY_BLUR * side:
            size = min(pixels.shape[1], 2 * side), min(pixels.shape[0], 2 * side)
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        y, x = pixels.shape[0] / side, pixels.shape[1] / side
        if max(x, y) > _SHARP_ENOUGH:
            taps, (across, down) = zip(_gaussian(x), _gaussian(y), strict=True)
            pixels = cv2.GaussianBlur(
                pixels, taps, sigmaX=across, sigmaY=down, borderType=cv2.BORDER_REPLICATE
            )
        pixels = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)
        return cv2.flip(pixels, 1) if crop.flip else pixels

    def write(self, pixels: np.ndarray, crop: Crop, out: np.ndarray) -> None:
        """Fill `out` (contiguous 3 x side x side, float32 or uint8) from uint8 H x W x 3."""
        cv2, side = self._cv2, out.shape[-1]
        pixels = self.resize(pixels, crop, side)
        if out.dtype == np.uint8:
            cv2.split(pixels, list(out))
            return
        planes = np.empty(out.shape, np.uint8)
        cv2.split(pixels, list(planes))
        rows = planes.reshape(-1, side)
        # OpenCV's one call that converts and scales in a single pass; NumPy takes two.
        cv2.addWeighted(rows, 1 / 255, rows, 0, 0, dst=out.reshape(-1, side), dtype=cv2.CV_32F)


def _gaussian(shrink: float) -> tuple[int, float]:
    """The taps and sigma that widen bilinear sampling to a triangle `shrink` times as wide."""
    variance = max(shrink * shrink - 1, 1e-6) / 6
    if shrink > 2:
        return 5, math.sqrt(variance)
    outer = variance / 2
    return 3, math.sqrt(0.5 / math.log((1 - 2 * outer) / outer))
