"""Decoding an image file to upright 8-bit RGB: libjpeg-turbo for plain JPEGs, else Pillow.

OpenCV reads the deep TIFFs for which Pillow has no mode.
"""

import contextlib
import io
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from gensocket.kit import require
from gensocket.producers._files.pixels import Crop

Chooser = Callable[[int, int], Crop]
"""Given the upright image's width and height, returns the part that is wanted. Asked twice, it
returns the same part."""

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_TAG = ExifTags.Base
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_EXIF_MARKER, _SCAN_MARKER = 0xE1, 0xDA
# Phones take 200 million, over twice what Pillow allows. `share` compares this setting, so it must
# not depend on which run sets a producer up.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, 2**28)
_FEWEST_ROWS = 64  # With fewer, two of libjpeg's scales can give one size, and it takes the lower.
_UPRIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels),
}


@dataclass(slots=True)
class Picture:
    """An upright image of `width` x `height`, as H x W x 3 `pixels`."""

    pixels: np.ndarray
    width: int
    height: int
    shrink: int | None = None
    """How many times smaller `pixels` are, for a file decoded at a size to suit its crop."""

    def part(self, crop: Crop) -> tuple[np.ndarray, Crop]:
        """The pixels, and where in them this part of the image is."""
        scale = 1 / (self.shrink or 1)
        return self.pixels, crop.scaled(scale, scale)


def shrink_for(crop: Crop, side: int) -> int:
    """libjpeg can decode at 1/2, 1/4 or 1/8 size for less work."""
    return next((n for n in (8, 4, 2) if min(crop.width, crop.height) >= n * side), 1)


class Decoder:
    """Tells formats apart by their content, never by a file's name."""

    def __init__(self, side: int) -> None:
        self._jpeg = require("simplejpeg", "image")
        self._cv2 = require("cv2", "image")
        self._side = side
        # Pillow refuses a PNG with a profile or a text of over 1 MB, and has only this setting for
        # the whole process. Its limit on all of a file's text still stops a decompression bomb.
        PngImagePlugin.MAX_TEXT_CHUNK = max(
            PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
        )
        Image.init()
        self._formats = [name for name in _FORMATS if name in Image.OPEN]

    def decode(self, data: bytes, choose: Chooser, *, all_rows: bool = False) -> Picture:
        """The image, fine enough for the chosen part. It may end below that, unless `all_rows`."""
        try:
            found = self._quickly(data, choose, all_rows)
        except Exception:  # Pillow reads more kinds of JPEG, and has the last word on damage.
            found = None
        if found is not None:
            return found
        tags = _tiff_tags(data)
        image = self._with_opencv(data, tags) if _is_deep(tags) else self._with_pillow(data, tags)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        return Picture(pixels, *image.size)

    def _quickly(self, data: bytes, choose: Chooser, all_rows: bool) -> Picture | None:
        height_at, orientation = _scan_header(data)
        if height_at is None:
            return None
        height, width, colours, _ = self._jpeg.decode_jpeg_header(data)
        _check_size(width, height)
        if colours in ("CMYK", "YCCK"):
            return None
        upright = (height, width) if orientation in (5, 6, 7, 8) else (width, height)
        crop = choose(*upright)
        shrink = shrink_for(crop, self._side)
        is_whole = data.endswith(b"\xff\xd9")
        if is_whole and not all_rows and orientation not in _UPRIGHT:
            # Rows are stored top down, so a header that claims fewer saves all work on those
            # below the crop. The decoder then warns of left-over bytes, and so cannot be strict.
            height = min(height, max(crop.top + crop.height + shrink, _FEWEST_ROWS))
            data = b"".join(
                (data[:height_at], height.to_bytes(2, "big"), memoryview(data)[height_at + 2 :])
            )
        pixels = self._jpeg.decode_jpeg(
            data,
            min_width=math.ceil(width / shrink),
            min_height=math.ceil(height / shrink),
            strict=not is_whole,
        )
        if pixels.shape[:2] != (math.ceil(height / shrink), math.ceil(width / shrink)):
            return None
        if orientation in _UPRIGHT:
            pixels = _UPRIGHT[orientation](pixels)
        return Picture(pixels, *upright, shrink)

    def _with_pillow(self, data: bytes, tags: dict[int, Any]) -> Image.Image:
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=self._formats)
        except UnidentifiedImageError:
            cause = "it is not an image, or not of a kind that can be read"
            raise ValueError(cause if data else "it is empty") from None
        _check_size(*image.size)
        image.load()
        with contextlib.suppress(SyntaxError, ValueError, struct.error):  # Damaged EXIF data.
            ImageOps.exif_transpose(image, in_place=True)
        if not image.mode.startswith(("I", "F")):
            return image
        levels = np.asarray(image)  # Pillow would clip these at 255, not scale them.
        grey = _eight_bits(levels, tags)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        return Image.fromarray(grey)

    def _with_opencv(self, data: bytes, tags: dict[int, Any]) -> Image.Image:
        _check_size(tags[_TAG.ImageWidth], tags[_TAG.ImageLength])
        levels = self._cv2.imdecode(np.frombuffer(data, np.uint8), self._cv2.IMREAD_UNCHANGED)
        if levels is None:
            raise ValueError("it is damaged, or a kind of TIFF that cannot be read")
        if levels.ndim == 3:
            levels = levels[..., [2, 1, 0, 3][: levels.shape[2]]]
        return Image.fromarray(_eight_bits(levels, tags))


def _check_size(width: int, height: int) -> None:
    if width * height > (most := Image.MAX_IMAGE_PIXELS or math.inf):
        raise ValueError(f"it is {width} x {height}, over the limit of {most:,} pixels")


def _tiff_tags(data: bytes) -> dict[int, Any]:
    """Those that say how a TIFF's first picture is stored. Empty for other files."""
    if not data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return {}
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    return {tag: tags[tag] for tag in tags if tag <= _TAG.PlanarConfiguration}


def _is_deep(tags: dict[int, Any]) -> bool:
    """Whether this is a TIFF that OpenCV reads rightly, and Pillow does not."""
    bits, samples = tags.get(_TAG.BitsPerSample, (1,))[0], tags.get(_TAG.SamplesPerPixel, 1)
    if samples == 1:
        return bits in (10, 12, 14, 64)
    is_rgb = tags.get(_TAG.PhotometricInterpretation) == 2
    return bits in (10, 12, 14, 32, 64) and is_rgb and tags.get(_TAG.PlanarConfiguration, 1) == 1


def _eight_bits(levels: np.ndarray, tags: dict[int, Any]) -> np.ndarray:
    """Scale floats, or integers that a decoder has widened to 16 bits or more."""
    white = 1 if levels.dtype.kind == "f" else 65535
    if white > 1 and tags.get(_TAG.BitsPerSample, (16,))[0] >= 32 and levels.max() <= 255:
        white = 255  # Nothing fills 32 bits: these are 8-bit levels in a wide array.
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its pixels are not all between 0 and {white}")
    scaled = np.rint(levels * np.float32(255 / white)).astype(np.uint8)
    return 255 - scaled if tags.get(_TAG.PhotometricInterpretation) == 0 else scaled  # 0 is white.


def _scan_header(data: bytes) -> tuple[int | None, int]:
    """Where a JPEG stores its height (`None` if `data` is not one), and its EXIF orientation."""
    height_at, orientation, at = None, 1, 2
    if not data.startswith(b"\xff\xd8"):
        return None, orientation
    while (marker := data[at + 1]) != _SCAN_MARKER:
        if data[at] != 0xFF or marker == 0xFF:
            return None, orientation
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if marker in _FRAME_MARKERS:
            height_at = at + 5
        elif marker == _EXIF_MARKER and data.startswith(b"Exif\0\0", at + 4):
            exif = Image.Exif()
            exif.load(data[at + 4 : end])
            orientation = exif.get(ExifTags.Base.Orientation, 1)
        at = end
    return height_at, orientation
