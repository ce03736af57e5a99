"""Reading WAV, AIFF, AU, CAF and their relatives through libsndfile.

FFmpeg takes a big-endian WAV's samples for little-endian, decodes G.721 to other values, loses the
end of some lossless CAF files, and refuses several more kinds.
"""

import re
from dataclasses import dataclass

import numpy as np

from gensocket.kit import require

_MAGIC = {b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b".snd", b"dns.", b"caff"}
# How libsndfile's log notes a wrong size: of the samples, or in W64 and RF64 of the whole file.
_SIZES = re.compile(r"(?m)^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_UNKNOWN = range(0x7F000000, 0x80000001), range(0xFFFF0000, 1 << 32), range(1 << 62, 1 << 64)
"""Sizes that programs state when they write to a pipe."""


@dataclass(slots=True)
class Wave:
    path: str
    rate: int
    length: int


class Waves:
    def __init__(self) -> None:
        self._soundfile = require("soundfile", "audio")

    def measure(self, path: str) -> Wave | None:
        """None if the file is one for FFmpeg, such as a WAV that holds MP3."""
        # Given a path, libsndfile would also read a Mac's `._` file beside it, and can fail on it.
        with open(path, "rb") as raw:
            if (magic := raw.read(4)) not in _MAGIC:
                return None
            raw.seek(0)
            try:
                file = self._soundfile.SoundFile(raw)
            except self._soundfile.LibsndfileError as error:
                if magic == b"RIFX":
                    raise ValueError(error.error_string) from None
                return None
            with file:
                if magic != b"RIFX" and (not file.frames or file.subtype.startswith("MPEG")):
                    return None
                for stated, found in _SIZES.findall(file.extra_info):
                    if int(stated) > int(found) + 1 and not any(int(stated) in x for x in _UNKNOWN):
                        raise ValueError(f"it is cut short, at {found} of {stated} bytes")
                return Wave(path, file.samplerate, file.frames)

    def read(self, wave: Wave, start: int, count: int) -> np.ndarray:
        with open(wave.path, "rb") as raw, self._soundfile.SoundFile(raw) as file:
            at = file.seek(start) if file.seekable() else 0  # GSM and G.721 cannot seek.
            channels: np.ndarray = file.read(start - at + count, "float32", always_2d=True)
        mono: np.ndarray = channels[start - at :].mean(axis=1)
        return mono
