"""How a trainer's options divide a stream into steps."""

from collections.abc import Callable

from gensocket._client.shard import Seat
from gensocket._schedule.jobs import ReadOptions
from gensocket._wire.protocol import StreamInfo


def rows(options: ReadOptions, stream: StreamInfo) -> int:
    """Samples in one rank's batch."""
    return options.step_size or stream.batch_size or 1


def takes_whole(options: ReadOptions, seat: Seat, stream: StreamInfo) -> bool:
    """Whether no batch is cut or joined. Otherwise some may be, as behind a skipped sample."""
    if not _is_own_size(options, stream) or seat.world_size > 1:
        return _is_own_size(options, stream) and stream.whole
    if_even = stream.size and -(-stream.size // rows(options, stream))
    is_uneven = stream.batches not in (None, if_even)
    return options.step_size is None or stream.whole or is_uneven


def length(options: ReadOptions, seat: Seat, describe: Callable[..., StreamInfo]) -> int | None:
    """Batches in a whole pass over an epoch, if that is known."""
    stream, rank, world_size = describe(), seat.rank, seat.world_size
    if world_size == 1 and options.step_size is None and not options.drop_last:
        return stream.batches
    if stream.size is None and stream.batches is None:
        return None
    if stream.batch_size is None or (world_size > 1 and _is_own_size(options, stream)):
        stream = describe(fields=True)
    if takes_whole(options, seat, stream) and stream.batches is not None:
        if options.drop_last and stream.size is None and stream.batches % world_size == 0:
            return None  # The last step depends on whether the last batch is short.
        is_short = options.drop_last and (stream.size or 0) % rows(options, stream) > 0
        full, rest = divmod(stream.batches - is_short, world_size)
        return full + (rank < rest if options.keep_tail else rest > 0 and not options.drop_last)
    if stream.size is None:
        return None
    full, rest = divmod(stream.size, rows(options, stream) * world_size)
    return full + (rank < rest if options.keep_tail else rest > 0 and not options.drop_last)


def _is_own_size(options: ReadOptions, stream: StreamInfo) -> bool:
    return options.step_size in (None, stream.batch_size)
