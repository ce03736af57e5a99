"""Noticing lost sound, which FFmpeg passes over as a player would."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

_BARE_FRAMES = {"mp3", "aac"}  # Tags may lie between their frames, and reach the decoder.
_TAGS = re.compile(rb"(?s)ID3[\2-\4]\0.([\0-\x7f]{4})|APETAGEX....(....)|LYRICSBEGIN|TAG")
_PADDING = 4096  # Bytes that may follow the last whole frame.
_SLACK = 0.1  # Seconds. Time stamps are rounded, and a recorder's jitter.


class Inspection:
    """Shown a file's packets in order, it raises `ValueError` if sound is missing."""

    def __init__(self, path: str, stream: Any) -> None:
        self._path, self._stream, self._kind = Path(path), stream, stream.container.format.name
        self._packets = 0
        self._due: float | None = None
        """When the next packet's sound should begin."""

    def see(self, packet: Any, frames: list[Any] | None) -> None:
        self._packets += 1
        if frames is None and not (self._kind in _BARE_FRAMES and self._is_no_sound(packet)):
            raise ValueError("it is damaged or cut short")
        if frames and packet.pts is not None and self._kind not in _BARE_FRAMES:
            start = float(packet.pts * packet.time_base)
            length = sum(frame.samples / frame.sample_rate for frame in frames)
            if self._due is not None and start - self._due > max(_SLACK, length):
                raise ValueError(f"it is damaged: sound is missing after {self._due:.1f} seconds")
            self._due = start + length

    def finish(self, seconds: float) -> None:
        """Compare with the stated length, where that is no estimate."""
        stream = self._stream
        stated = float((stream.duration or 0) * stream.time_base)
        # An MP3's length is estimated from its size, unless a header promises more than that.
        promised = (stated - _SLACK) * (stream.codec_context.bit_rate or 0) / 8
        is_exact = self._kind == "mp3" and promised > stream.container.size
        if (self._kind == "flac" or is_exact) and seconds < stated - 1e-3:
            raise ValueError(
                f"it is damaged or cut short, at {seconds:.1f} of {stated:.1f} seconds"
            )

    def _is_no_sound(self, packet: Any) -> bool:
        """Whether it is a tag, or the part of a frame at either end of a recorded stream."""
        start = packet.pos or 0
        end = start + packet.size
        if packet.size <= _PADDING and (self._packets == 1 or end >= self._stream.container.size):
            return True
        return any(first < end and start < last for first, last in self._tags)

    @cached_property
    def _tags(self) -> list[tuple[int, int]]:
        spans = []
        for tag in _TAGS.finditer(self._path.read_bytes()):
            id3 = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[1] or b"")))
            ape = int.from_bytes(tag[2] or b"", "little")  # Its mark may come first or last.
            spans.append((tag.start() - ape, tag.end() + id3 + ape))
        return spans
