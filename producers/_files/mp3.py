"""Giving an MP3 the Xing header that states its length.

Without one, libsndfile estimates the length from the first frame's bit rate, and reads no further
than that. At a variable bit rate the estimate can be several times too long or too short.
"""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

_KILOBITS_1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_RATES = (44100, 48000, 32000, 0)
_LAYER_3 = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..", re.DOTALL)
_HEAD = 8192  # Bytes: room for some padding and two frames.


class Lengths:
    """Counts the frames of each file that needs it, once."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def stated(self, path: str, raw: BinaryIO) -> BinaryIO:
        """The MP3 file `raw`, or a copy with a header in front, ready to be read."""
        raw.seek(0)
        while tag := _tag_size(raw.read(10)):
            raw.seek(tag - 10, io.SEEK_CUR)
        start = raw.seek(-10, io.SEEK_CUR)
        head = raw.read(_HEAD)
        first = next(_frames(head), None)
        if first is None or _has_count(head[first:]):
            raw.seek(0)
            return raw
        raw.seek(start + first)
        data = raw.read()
        if path not in self._counts:
            self._counts[path] = sum(1 for _ in _frames(data))
        # The same kind of frame, with no checksum and a bit rate that leaves room for the count.
        header = bytes([0xFF, data[1] | 1, 0x90 | data[2] & 0x0C, data[3]])
        frame = header.ljust(_xing_at(header), b"\0") + b"Xing\0\0\0\1"
        frame += self._counts[path].to_bytes(4, "big")
        return io.BytesIO(frame.ljust(_frame_size(header, 0), b"\0") + data)


def _tag_size(head: bytes) -> int:
    """The length of the ID3v2 tag that starts with these ten bytes, or 0."""
    if len(head) < 10 or not head.startswith(b"ID3"):
        return 0
    size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[9:5:-1]))
    return size + (20 if head[5] & 0x10 else 10)


def _frame_size(data: bytes, at: int) -> int:
    """The length of the frame at `at`, or 0 if none starts there."""
    if not _LAYER_3.match(data, at):
        return 0
    version, bits = data[at + 1] >> 3 & 3, data[at + 2]
    kilobits = (_KILOBITS_1 if version == 3 else _KILOBITS_2)[bits >> 4]
    rate = _RATES[bits >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version]
    if not (kilobits and rate):
        return 0
    return (144_000 if version == 3 else 72_000) * kilobits // rate + (bits >> 1 & 1)


def _frames(data: bytes) -> Iterator[int]:
    """Where each whole frame starts."""
    at = 0
    while found := _LAYER_3.search(data, at):
        at = found.start()
        # Tags and pictures can look like one frame, but seldom like two in a row.
        if (size := _frame_size(data, at)) and _frame_size(data, at + size):
            while (size := _frame_size(data, at)) and at + size <= len(data):
                yield at
                at += size
        at += 1


def _xing_at(frame: bytes) -> int:
    is_mono = frame[3] >> 6 == 3
    if frame[1] >> 3 & 3 == 3:
        return 21 if is_mono else 36
    return 13 if is_mono else 21


def _has_count(frame: bytes) -> bool:
    xing = frame[_xing_at(frame) :][:12]
    return xing[:4] in (b"Xing", b"Info") and bool(xing[7] & 1) and any(xing[8:])
