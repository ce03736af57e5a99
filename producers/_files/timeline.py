"""When a video's pictures start and end, going by its packets, and when each is shown.

Headers cannot say: a duration may count from zero or from the first picture, may be that of a
longer sound track, and is missing from a browser's recording.
"""

import contextlib
import heapq
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gensocket.kit import require
from gensocket.producers._files.containers import open_container

_EXACT_FORMATS = {"matroska", "mov", "flv"}  # Others' durations may be estimates.
_SHORTFALL = 1.0  # Seconds. A last picture may be held for a while without saying so.
_JUMP = 10.0  # Seconds. In a broadcast format, a longer gap is a splice and not a pause.
_SLACK = 1e-3  # Seconds. Some containers round their times to a millisecond.
_REORDER = 17  # A picture is stored at most this many places from where it is shown.

Timed = Iterator[tuple[float, Any]]


@dataclass(slots=True)
class Timeline:
    start: float
    end: float
    interval: float
    counted: bool = False
    """The time stamps are missing or start afresh, so pictures are counted from the first."""
    shuffled: bool = False
    """The time stamps follow the order of storage, as in AVI, and not that of showing."""


def track(container: Any) -> Any:
    """The first video track that is not a cover picture, if there is one."""
    cover = require("av", "video").stream.Disposition.attached_pic
    return next((one for one in container.streams.video if not one.disposition & cover), None)


def measure(path: str) -> Timeline:
    """Raises if the file is cut short."""
    av = require("av", "video")
    with open_container(path) as container:
        if (stream := track(container)) is None:
            raise ValueError("it has no video track")
        interval = float(1 / stream.guessed_rate) if stream.guessed_rate else 0.0
        start = float((stream.start_time or 0) * stream.time_base)
        kind, flags = container.format.name.partition(",")[0], av.format.Flags
        if kind in ("avi", "asf"):  # They store when to decode, and FFmpeg shows a little later.
            start = max(start, float((next(container.demux(stream)).pts or 0) * stream.time_base))
        is_bare = bool(container.format.flags & flags.no_timestamps.value)
        may_jump = bool(container.format.flags & flags.ts_discont.value)
        reorders = bool(stream.codec_context and stream.codec_context.has_b_frames)
        own = float((stream.duration or 0) * stream.time_base)
        stated = own or (container.duration or 0) / av.time_base
        least = stated - _SHORTFALL - interval
        scan = _Scan()
        if stated and not may_jump:  # The packets after the last key frame are usually enough.
            with contextlib.suppress(av.FFmpegError):
                container.seek(int((start + stated) / stream.time_base), stream=stream)
                scan = _scan(container, stream, interval)
    if is_bare or scan.end is None or scan.reach < least:
        with open_container(path) as container:
            scan = _scan(container, track(container), interval)
    if scan.count and interval and (is_bare or (may_jump and scan.irregular)):
        return Timeline(0.0, scan.count * interval, interval, counted=True)
    if scan.end is None:
        raise ValueError("it has no frames, or they have no times")
    if kind in _EXACT_FORMATS and scan.reach < least:
        raise ValueError(f"it is cut short, at {scan.reach:.1f} of {stated:.1f} seconds")
    # A trimmed MP4 keeps packets that it does not show.
    end = min(scan.end, start + own) if kind in _EXACT_FORMATS and own else scan.end
    return Timeline(start, end, interval, shuffled=reorders and scan.ascends)


@dataclass
class _Scan:
    end: float | None = None
    reach: float = 0.0
    """Where the last of any track ends."""
    count: int = 0
    ascends: bool = True
    irregular: bool = False
    """A picture has no time, or one far from that of the picture before."""


def _scan(container: Any, video: Any, interval: float) -> _Scan:
    scan, last = _Scan(), None
    for packet in container.demux(video, *container.streams.audio, *container.streams.subtitles):
        is_video = packet.stream.index == video.index
        scan.count += is_video and packet.size > 0
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None:
            scan.irregular |= is_video and packet.size > 0
            continue
        time = float(stamp * packet.time_base)
        end = time + (float((packet.duration or 0) * packet.time_base) or interval)
        scan.reach = max(scan.reach, end)
        if is_video:
            if last is not None:
                scan.ascends &= time >= last
                scan.irregular |= not -_REORDER * interval <= time - last <= _JUMP
            scan.end, last = end if scan.end is None else max(scan.end, end), time
    return scan


def shown_at(path: str, timeline: Timeline, times: list[float]) -> Iterator[Any]:
    """The track, with the frame that a player shows, at each of `times`."""
    # The first pictures after a seek take the stamps of any that could not be decoded.
    latest = times[0] - timeline.shuffled * _REORDER * timeline.interval
    for back in itertools.chain([0], (2**power for power in itertools.count())):
        seeks = latest - back > timeline.start and not timeline.counted
        with open_container(path) as container:
            stream = track(container)
            stream.codec_context.thread_count = 1  # The pool already has a thread per core.
            decoded = _after_seek(container, stream, latest - back) if seeks else None
            frames = _timed(decoded or _decoded(container.demux(stream)), timeline)
            frames = _sorted_times(frames) if timeline.shuffled else frames
            current = next(frames, None)
            if seeks and (current is None or current[0] > latest + _SLACK):
                continue  # Without an index, a seek can land too late.
            if current is None:
                raise ValueError("it has no frames")
            coming = next(frames, None)
            for time in times:
                while coming is not None and coming[0] <= time + _SLACK:
                    current, coming = coming, next(frames, None)
                if current[1].is_corrupt:
                    raise ValueError(f"it is damaged at {time:.1f} seconds")
                yield stream, current[1]
            return


def _after_seek(container: Any, stream: Any, time: float) -> Iterator[Any]:
    """Frames from a key frame near `time`. The first has a time that can be trusted."""
    container.seek(int(time / stream.time_base), stream=stream)
    packets = container.demux(stream)
    if container.format.name == "mpeg":
        # The seek lands inside a picture, whose rest takes the next one's stamp. Times are then
        # wrong until the next block of the file.
        packets = itertools.dropwhile(lambda p: p.pos is None, itertools.islice(packets, 1, None))
    packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
    return itertools.dropwhile(lambda frame: frame.time is None, _decoded(packets))


def _decoded(packets: Iterator[Any]) -> Iterator[Any]:
    for packet in packets:
        # Theora repeats a picture with an empty packet, which a decoder refuses. The empty one
        # at the end has no time or memory, and brings out the frames that the decoder holds.
        if packet.size or (packet.pts is None and not packet.buffer_ptr):
            yield from packet.decode()


def _timed(frames: Iterator[Any], timeline: Timeline) -> Timed:
    time = timeline.start - timeline.interval
    for frame in frames:
        time = time + timeline.interval if timeline.counted or frame.time is None else frame.time
        yield time, frame


def _sorted_times(frames: Timed) -> Timed:
    """The frames in the decoder's order, which is right, with their times put in order too."""
    held: deque[Any] = deque()
    times: list[float] = []
    for time, frame in frames:
        held.append(frame)
        heapq.heappush(times, time)
        if len(held) > _REORDER:
            yield heapq.heappop(times), held.popleft()
    yield from zip(sorted(times), held, strict=True)
