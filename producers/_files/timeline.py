"""When a video's pictures start and end, going by its packets.

Headers cannot say: a duration may count from zero or from the first picture, may be that of a
longer sound track, and is missing from a browser's recording.
"""

import contextlib
from typing import Any

_EXACT_FORMATS = {"matroska", "mov", "flv"}  # Others' durations may be estimates.
_SHORTFALL = 1.0  # Seconds. A last picture may be held for a while without saying so.


def measure(av: Any, path: str) -> tuple[float, float]:
    """The first video track's start and end, in seconds. Raises if the file is cut short."""
    with av.open(path, metadata_errors="ignore") as container:
        if not container.streams.video:
            raise ValueError("it has no video track")
        stream = container.streams.video[0]
        start = float((stream.start_time or 0) * stream.time_base)
        is_exact = container.format.name.partition(",")[0] in _EXACT_FORMATS
        own = float((stream.duration or 0) * stream.time_base)
        stated = own or (container.duration or 0) / av.time_base
        least = stated - _SHORTFALL - _interval(stream)
        end = reach = None
        if stated:  # The packets after the last key frame are usually enough.
            with contextlib.suppress(av.FFmpegError):
                container.seek(int((start + stated) / stream.time_base), stream=stream)
                end, reach = _ends(container)
    if end is None or reach is None or reach < least:
        with av.open(path, metadata_errors="ignore") as container:
            end, reach = _ends(container)
    if end is None or reach is None:
        raise ValueError("it has no frames, or they have no times")
    if is_exact and reach < least:
        raise ValueError(f"it is cut short, at {reach:.1f} of {stated:.1f} seconds")
    # A trimmed MP4 keeps packets that it does not show.
    return start, min(end, start + own) if is_exact and own else end


def _interval(stream: Any) -> float:
    return float(1 / stream.guessed_rate) if stream.guessed_rate else 0.0


def _ends(container: Any) -> tuple[float | None, float | None]:
    """Where the remaining packets end: those of the video, and those of any track."""
    video = container.streams.video[0]
    ends: dict[int, float] = {}
    for packet in container.demux(video, *container.streams.audio, *container.streams.subtitles):
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            length = float((packet.duration or 0) * packet.time_base) or _interval(video)
            end = float(stamp * packet.time_base) + length
            ends[packet.stream.index] = max(end, ends.get(packet.stream.index, end))
    return ends.get(video.index), max(ends.values(), default=None)
