"""How a trainer's terms divide a stream into steps."""

from collections.abc import Callable

from gensocket._client.shard import Seat
from gensocket._schedule.members import Terms
from gensocket._wire.protocol import Description


def rows(terms: Terms, stream: Description) -> int:
    """Samples in one rank's batch."""
    return terms.step_size or stream.batch_size or 1


def takes_whole(terms: Terms, seat: Seat, stream: Description) -> bool:
    """Whether no batch is cut or joined. Otherwise some may be, as behind a skipped sample."""
    if not _is_own_size(terms, stream) or seat.world_size > 1:
        return _is_own_size(terms, stream) and stream.whole
    if_even = stream.size and -(-stream.size // rows(terms, stream))
    is_uneven = stream.batches not in (None, if_even)
    return terms.step_size is None or stream.whole or is_uneven


def length(terms: Terms, seat: Seat, describe: Callable[..., Description]) -> int | None:
    """Batches in a whole pass over an epoch, if that is known."""
    stream, rank, world_size = describe(), seat.rank, seat.world_size
    if world_size == 1 and terms.step_size is None and not terms.drop_last:
        return stream.batches
    if stream.size is None and stream.batches is None:
        return None
    if stream.batch_size is None or (world_size > 1 and _is_own_size(terms, stream)):
        stream = describe(fields=True)
    if takes_whole(terms, seat, stream) and stream.batches is not None:
        if terms.drop_last and stream.size is None and stream.batches % world_size == 0:
            return None  # The last step depends on whether the last batch is short.
        is_short = terms.drop_last and (stream.size or 0) % rows(terms, stream) > 0
        full, rest = divmod(stream.batches - is_short, world_size)
        return full + (terms.keep_tail and rank < rest)
    if stream.size is None:
        return None
    full, rest = divmod(stream.size, rows(terms, stream) * world_size)
    return full + (rank < rest if terms.keep_tail else rest >= world_size and not terms.drop_last)


def _is_own_size(terms: Terms, stream: Description) -> bool:
    return terms.step_size in (None, stream.batch_size)
