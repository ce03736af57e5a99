"""Reading WAV, AIFF, AU, CAF and their relatives through libsndfile.

FFmpeg takes a big-endian WAV's samples for little-endian, decodes G.721 to other values, loses the
end of some lossless CAF files, and refuses several more kinds.
"""

import os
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

    def read(self, start: int, count: int) -> np.ndarray:
        with open(self.path, "rb") as raw, require("soundfile", "audio").SoundFile(raw) as file:
            at = file.seek(start) if file.seekable() else 0  # GSM and G.721 cannot seek.
            return file.read(start - at + count, "float32", always_2d=True)[start - at :].mean(1)


def measure_wave(path: str) -> Wave | None:
    """None if the file is one for FFmpeg, such as a WAV that holds MP3."""
    soundfile = require("soundfile", "audio")
    # Given a path, libsndfile would also read a Mac's `._` file beside it, and can fail on it.
    with open(path, "rb") as raw:
        if (magic := os.pread(raw.fileno(), 4, 0)) not in _MAGIC:
            return None
        try:
            file = soundfile.SoundFile(raw)
        except soundfile.LibsndfileError as error:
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
