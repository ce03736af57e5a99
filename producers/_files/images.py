"""Decoding an image file to upright 8-bit RGB: libjpeg-turbo for plain JPEGs, else Pillow."""

import io
import math
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from gensocket.kit import require
from gensocket.producers._files.pixels import Crop

Chooser = Callable[[int, int], Crop]
"""Given the upright image's width and height, returns the part that is wanted."""

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_EXIF_MARKER, _SCAN_MARKER = 0xE1, 0xDA
_UPRIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels),
}


class Decoder:
    """Tells formats apart by their content, never by a file's name."""

    def __init__(self, side: int) -> None:
        self._jpeg = require("simplejpeg", "image")
        self._side = side
        Image.init()
        self._formats = [name for name in _FORMATS if name in Image.OPEN]

    def decode(self, data: bytes, choose: Chooser) -> tuple[np.ndarray, Crop]:
        """H x W x 3 pixels, and where in them the chosen part is."""
        try:
            found = self._quickly(data, choose)
        except Exception:  # Pillow reads more kinds of JPEG, and has the last word on damage.
            found = None
        if found is not None:
            return found
        pixels = self._with_pillow(data)
        return pixels, choose(pixels.shape[1], pixels.shape[0])

    def _quickly(self, data: bytes, choose: Chooser) -> tuple[np.ndarray, Crop] | None:
        height_at, orientation = _scan_header(data)
        if height_at is None:
            return None
        height, width, colours, _ = self._jpeg.decode_jpeg_header(data)
        if colours in ("CMYK", "YCCK") or width * height > (Image.MAX_IMAGE_PIXELS or math.inf):
            return None
        crop = choose(height, width) if orientation in (5, 6, 7, 8) else choose(width, height)
        # libjpeg can decode at 1/2, 1/4 or 1/8 size for less work.
        shrink = next((n for n in (8, 4, 2) if min(crop.width, crop.height) >= n * self._side), 1)
        is_whole = data.endswith(b"\xff\xd9")
        if is_whole and orientation not in _UPRIGHT:
            # Rows are stored top down, so a header that claims fewer saves all work on those
            # below the crop. The decoder then warns of left-over bytes, and so cannot be strict.
            height = min(height, crop.top + crop.height + shrink)
            data = b"".join(
                (data[:height_at], height.to_bytes(2, "big"), memoryview(data)[height_at + 2 :])
            )
        pixels = self._jpeg.decode_jpeg(
            data,
            min_width=math.ceil(width / shrink),
            min_height=math.ceil(height / shrink),
            # Smoothing the half-size colour planes shows only where the crop is enlarged.
            fastupsample=min(crop.width, crop.height) > self._side,
            strict=not is_whole,
        )
        if pixels.shape[:2] != (math.ceil(height / shrink), math.ceil(width / shrink)):
            return None
        if orientation in _UPRIGHT:
            pixels = _UPRIGHT[orientation](pixels)
        return pixels, crop.scaled(1 / shrink, 1 / shrink)

    def _with_pillow(self, data: bytes) -> np.ndarray:
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=self._formats)
        except UnidentifiedImageError:
            raise ValueError("it is not an image" if data else "it is empty") from None
        is_32_bit = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (32,)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, not scale them.
            levels, white = np.asarray(image), 1 if image.mode == "F" else 65535
            if is_32_bit and image.mode == "I" and levels.max() <= 255:
                white = 255  # Nothing fills 32 bits: these are 8-bit levels in a wide array.
            if not 0 <= levels.min() <= levels.max() <= white:
                raise ValueError(f"its pixels are not all between 0 and {white}")
            image = Image.fromarray(np.rint(levels * np.float32(255 / white)).astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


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
