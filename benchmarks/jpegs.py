"""A folder of photo-like JPEGs to benchmark on, made without a download."""

from pathlib import Path

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 500, 375
_MARGIN = 128
_TEXTURES = 8


def write_jpegs(root: Path, count: int, classes: int = 10) -> None:
    """Write `count` 500x375 JPEGs into `classes` sub-folders of `root`; the same ones each time.

    Each is a coloured texture with a photograph's 1/f spectrum and about a photograph's file
    size. Its class sets the colour and direction of soft stripes, which crops and flips keep.
    """
    rng = np.random.default_rng(0)
    textures = [_texture(rng) for _ in range(_TEXTURES)]
    for number in range(count):
        label = number % classes
        top, left = rng.integers(_MARGIN, size=2)
        texture = textures[rng.integers(_TEXTURES)][top : top + HEIGHT, left : left + WIDTH]
        pixels = texture * rng.uniform(28, 44) + _stripes(label, classes, rng)
        pixels += (rng.uniform(100, 150) + rng.normal(0, 8, 3)).astype(np.float32)
        folder = root / f"class{label:03}"
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(folder / f"{number:07}.jpg", quality=90)


def _texture(rng: np.random.Generator) -> np.ndarray:
    shape = HEIGHT + _MARGIN, WIDTH + _MARGIN
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    spectrum = np.fft.rfft2(rng.normal(size=(4, *shape))) / np.maximum(frequency, 0.004)
    fields = np.fft.irfft2(spectrum, shape)
    fields /= fields.std(axis=(1, 2), keepdims=True)
    # As in photographs, brightness varies more than colour.
    return np.ascontiguousarray((fields[0] + 0.3 * fields[1:]).transpose(1, 2, 0), np.float32)


def _stripes(label: int, classes: int, rng: np.random.Generator) -> np.ndarray:
    hue = (label // 2 + rng.normal(0, 0.1)) / ((classes + 1) // 2)
    colour = 24 * np.cos(2 * np.pi * (hue + np.arange(3) / 3))
    upright = label % 2
    steps = np.arange(WIDTH if upright else HEIGHT) / rng.uniform(50, 90) + rng.random()
    wave = np.sin(2 * np.pi * steps)[:, None]
    line = ((1 + wave) * colour + 40 * wave).astype(np.float32)
    return line[None] if upright else line[:, None]
