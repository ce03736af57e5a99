"""A folder of sound files."""

import math
import random
from typing import Any

import numpy as np
import torch

from gensocket.kit import checks, require
from gensocket.producers._files.folder import Folder
from gensocket.producers._files.sounds import Sound, resample
from gensocket.producers._files.waves import Wave, measure_wave

__all__ = ["AudioFolder"]

_MARGIN = 0.05  # Seconds read around a clip, so that the resampler has settled within it.


class AudioFolder(Folder):
    """Batches of `audio` (float32, mono, N x samples), `length`, `label` and `index`.

    Each sub-folder of `root` is a class. A sample is `seconds` of a file, from a random place
    with `augment` and otherwise from its middle. A shorter file is padded with zeros, and
    `length` counts the samples before them. `folder` is `root` and the other options of `Folder`.
    """

    _extensions = frozenset(
        {".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf"}
        | {".m4a", ".m4b", ".aac", ".wma", ".mka", ".weba", ".ac3", ".eac3", ".mp2", ".amr"}
        | {".aifc", ".w64", ".rf64", ".sph", ".wv", ".ape", ".tta", ".spx"}
    )
    _unread = (".mp4", ".webm", ".mkv", ".mov", ".3gp")

    def __init__(self, *, sample_rate: int = 16000, seconds: float = 1.0, **folder: Any) -> None:
        super().__init__(**folder)
        self._rate = checks.whole("sample_rate", sample_rate)
        self._samples = max(1, round(checks.number("seconds", seconds, above=0) * sample_rate))
        self._columns = {"audio": ((self._samples,), np.float32), "length": ((), np.int64)}

    def setup(self, device: torch.device, seed: int) -> None:
        for library in ("av", "soundfile", "soxr"):
            require(library, "audio")
        self._measured: dict[str, Sound | Wave] = {}
        super().setup(device, seed)

    def info(self) -> dict[str, Any]:
        return super().info() | {"sample_rate": self._rate}

    def _load(self, path: str, rng: random.Random | None, row: dict[str, np.ndarray]) -> None:
        if path not in self._measured:
            self._measured[path] = measure_wave(path) or Sound(path)
        sound = self._measured[path]
        rate = sound.rate
        wanted = math.ceil(self._samples * rate / self._rate)
        spare = max(0, sound.length - wanted)
        start = spare // 2 if rng is None else rng.randint(0, spare)
        margin = round(_MARGIN * rate)
        lead = min(start, margin)
        # A lead of whole samples at both rates can be cut off again exactly.
        step = rate // math.gcd(rate, self._rate)
        lead = lead // step * step or lead
        wave = resample(sound.read(start - lead, lead + wanted + margin), rate, self._rate)
        wave = wave[int(lead * self._rate / rate) :][: self._samples]
        if len(wave) == 0:
            raise ValueError("it holds no sound")
        if not np.isfinite(wave).all():
            raise ValueError("it holds samples that are not finite")
        row["audio"][: len(wave)] = wave
        row["audio"][len(wave) :] = 0
        row["length"][...] = len(wave)
