"""Reading an exact stretch of a sound file through FFmpeg, unless it is one for `waves`.

A header's length may be missing, estimated, or that of the first of several joined files, and a
seek lands only near its target. So a file is decoded once to count its samples, which leaves marks
to count from after a seek.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gensocket.kit import require
from gensocket.producers._files.containers import open_container
from gensocket.producers._files.sound_damage import Inspection

_MP3_DELAY = 529  # Samples of the decoder's own, which FFmpeg cuts only if a header tells it to.
_VORBIS = "ogg", "vorbis"
_VORBIS_BLOCK = 8192  # Samples, at most.
_NEAR = 0.05  # Of a sample.
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)


class Sound:
    """Raises if the file is damaged."""

    def __init__(self, path: str) -> None:
        self._path = path
        with _open(path) as container:
            if not container.streams.audio:
                raise ValueError("it has no sound track")
            stream = container.streams.audio[0]
            self.rate = rate = _recorded_rate(stream)
            is_bare_mp3 = _kind(stream) == ("mp3", "mp3")
            self._origin = -_MP3_DELAY if is_bare_mp3 and not stream.start_time else 0
            """The place of the first decoded sample."""
            at, due, marks = float(self._origin), 0.0, []
            inspection = Inspection(path, stream)
            for packet, frames in _decode(container):
                inspection.see(packet, frames)
                # At another rate, packets start between samples, so a mark waits for a near one.
                wait = rate * (abs(at - round(at)) > _NEAR)
                if frames and at >= due + wait and packet.pts is not None:
                    marks.append((round(at), packet.pts, packet.pos or 0))
                    due = at + rate
                at += sum(frame.samples * rate / frame.sample_rate for frame in frames or ())
            inspection.finish(at / rate)
            if _kind(stream) == _VORBIS and 0 < at - (stream.duration or 0) < _VORBIS_BLOCK:
                at = stream.duration or at
        if at < 1:
            raise ValueError("it holds no sound")
        self.length = round(at)
        self._marks = np.array(marks, np.int64).reshape(-1, 3)
        """A row for each second or so: a packet's first sample, time stamp and file offset."""

    def read(self, start: int, count: int) -> np.ndarray:
        """Mono float32 samples at `rate`: fewer than `count` only at the file's end."""
        mark = int(np.searchsorted(self._marks[:, 0], start, "right")) - 1
        at, frames = self._frames(mark, start + count) if mark > 1 else (0, [])
        if not frames:  # Near the beginning, or the seek missed the mark.
            at, frames = self._frames(None, start + count)
        runs = itertools.groupby(frames, lambda frame: frame.sample_rate)
        parts = [resample(np.concatenate([*map(_mono, run)]), own, self.rate) for own, run in runs]
        return np.concatenate(parts)[start - at :][: min(count, self.length - start)]

    def _frames(self, mark: int | None, stop: int) -> tuple[int, list[Any]]:
        """The place of a mark or of the beginning, and the frames from there to `stop`."""
        with _open(self._path) as container:
            first, packets = self._origin, _decode(container)
            if mark is not None:
                first, *key = self._marks[mark].tolist()
                try:  # From the mark before, since a frame depends on those before it.
                    container.seek(int(self._marks[mark - 1, 1]), stream=container.streams.audio[0])
                except require("av", "audio").FFmpegError:
                    return first, []
                packets = itertools.dropwhile(lambda p: [p[0].pts, p[0].pos or 0] != key, packets)
            at, found = float(first), []
            for frame in (frame for _, frames in packets for frame in frames or ()):
                found.append(frame)
                at += frame.samples * self.rate / frame.sample_rate
                if at >= stop:
                    break
            return first, found


def resample(wave: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    return wave if rate == new_rate else require("soxr", "audio").resample(wave, rate, new_rate)


def _open(path: str) -> Any:
    # Searching a WAV's samples for a hidden codec takes longer than all the rest.
    return open_container(path, container_options={"max_probe_packets": "1"})


def _decode(container: Any) -> Iterator[tuple[Any, list[Any] | None]]:
    """Each packet and its frames, or None if it cannot be decoded."""
    av, stream = require("av", "audio"), container.streams.audio[0]
    stream.codec_context.thread_count = 1  # The pool already has a thread per core.
    # FFmpeg cuts too much padding off a short Vorbis file, so `Sound` does that instead.
    keeps_padding = _kind(stream) == _VORBIS
    for packet in container.demux(stream):
        is_cut = keeps_padding and packet.has_sidedata("skip_samples")
        try:
            yield packet, stream.decode(av.Packet(bytes(packet)) if is_cut else packet)
        except av.FFmpegError:
            yield packet, None


def _kind(stream: Any) -> tuple[str, str]:
    return stream.container.format.name, stream.codec_context.codec.canonical_name


def _recorded_rate(stream: Any) -> int:
    codec = stream.codec_context
    if codec is None or not codec.sample_rate:
        raise ValueError("it holds no sound that FFmpeg can decode")
    if codec.name == "opus" and codec.extradata:  # FFmpeg decodes any Opus at 48 kHz.
        stated = int.from_bytes(codec.extradata[12:16], "little")
        return next((rate for rate in _OPUS_RATES if 0 < stated <= rate), codec.sample_rate)
    return codec.sample_rate


def _mono(frame: Any) -> np.ndarray:
    samples = frame.to_ndarray()
    channels = samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T
    wave = np.ascontiguousarray(channels, np.float32).mean(axis=0)
    if samples.dtype.kind == "f":
        return wave
    return wave / np.float32(2 ** (frame.format.bits - 1)) - np.float32(samples.dtype.kind == "u")
