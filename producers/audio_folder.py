"""A folder of sound files."""

import math
import os
import random
from typing import Any, BinaryIO

import numpy as np
import torch

from gensocket.kit import checks, require
from gensocket.producers._files.folder import Folder
from gensocket.producers._files.mp3 import Lengths

__all__ = ["AudioFolder"]

_MARGIN = 0.05  # Seconds read around a clip, so that the resampler has settled within it.
_MP3_LEAD = 1.0  # An MP3 frame borrows bits from many frames before it.


class AudioFolder(Folder):
    """Batches of `audio` (float32, mono, N x samples), `length`, `label` and `index`.

    Each sub-folder of `root` is a class. A sample is `seconds` of a file, from a random place
    with `augment` and otherwise from its middle. A shorter file is padded with zeros, and
    `length` counts the samples before them.
    """

    _extensions = frozenset(
        {".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf"}
    )

    def __init__(
        self,
        *,
        root: str | os.PathLike[str],
        sample_rate: int = 16000,
        seconds: float = 1.0,
        augment: bool = True,
        labels: bool = True,
        batch_size: int = 64,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(
            root=root,
            labels=labels,
            augment=augment,
            batch_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            num_workers=num_workers,
            on_error=on_error,
        )
        self._rate = checks.whole("sample_rate", sample_rate)
        self._samples = max(1, round(checks.number("seconds", seconds, above=0) * sample_rate))
        self._columns = {"audio": ((self._samples,), np.float32), "length": ((), np.int64)}

    def setup(self, device: torch.device, seed: int) -> None:
        self._soundfile = require("soundfile", "audio")
        self._soxr = require("soxr", "audio")
        self._mp3_lengths = Lengths()
        super().setup(device, seed)

    def _load(self, path: str, rng: random.Random | None, row: dict[str, np.ndarray]) -> None:
        # Given a path, libsndfile would also read a Mac's `._` file beside it, and can fail on it.
        with open(path, "rb") as raw, self._open(path, raw) as file:
            rate = file.samplerate
            wanted = math.ceil(self._samples * rate / self._rate)
            spare = max(0, file.frames - wanted)
            start = spare // 2 if rng is None else rng.randint(0, spare)
            margin = round(_MARGIN * rate)
            lead = min(start, round(_MP3_LEAD * rate) if file.format == "MP3" else margin)
            # A lead of whole samples at both rates can be cut off again exactly.
            step = rate // math.gcd(rate, self._rate)
            lead = lead // step * step or lead
            file.seek(start - lead)
            channels = file.read(lead + wanted + margin, dtype="float32", always_2d=True)
        wave = channels.mean(axis=1)
        if rate != self._rate:
            wave = self._soxr.resample(wave, rate, self._rate)
        wave = wave[int(lead * self._rate / rate) :][: self._samples]
        if len(wave) == 0:
            raise ValueError("it holds no sound, or less than its header says")
        if not np.isfinite(wave).all():
            raise ValueError("it holds samples that are not finite")
        row["audio"][: len(wave)] = wave
        row["audio"][len(wave) :] = 0
        row["length"][...] = len(wave)

    def _open(self, path: str, raw: BinaryIO) -> Any:
        try:
            file = self._soundfile.SoundFile(raw)
            if (file.format, file.subtype) != ("MP3", "MPEG_LAYER_III"):
                return file
            file.close()
            return self._soundfile.SoundFile(self._mp3_lengths.stated(path, raw))
        except self._soundfile.LibsndfileError as error:
            raise ValueError(error.error_string) from None
