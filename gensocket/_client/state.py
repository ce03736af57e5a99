"""A consumer's saved state. Every release reads every version that was ever written."""

import zlib
from typing import Annotated, Any

import msgspec

from gensocket._base.errors import UsageError
from gensocket._client.link import Link
from gensocket._schedule.position import Had, Position
from gensocket._source.order import Cuts
from gensocket._wire import protocol

VERSION = 3
UNCHECKED = 'To go on regardless, set state["checksums"] = None before you load it.'
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Common(msgspec.Struct, kw_only=True):
    version: int = VERSION
    stream: str | None = None
    """The identity of the stream's order, or `None` before the first batch."""
    producer_batch_size: _Count = 0
    epoch: _Count = 0
    batch: _Count = 0
    offset: _Count = 0
    """With `epoch` and `batch`: the next sample."""
    steps: _Count = 0
    """Batches handed over in the pass under way."""
    passes: _Count = 0


class State(_Common, kw_only=True):
    had: Had | None = None
    checksums: tuple[int | None, int | None] | None = None
    """Of the stream's first batch, and of the epoch so far."""


class _OldHad(msgspec.Struct):
    bits: bytes
    epoch: _Count
    half_used: tuple[int, ...] = ()


class OldState(_Common, kw_only=True):
    """Versions 1 and 2. A pass that had joined late ended in the next epoch, at `until`."""

    until: tuple[_Count, _Count] | None = None
    cuts: Cuts = ()
    had: _OldHad | None = None


def dump(state: State | OldState) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(state))


def load(data: Any) -> State | OldState:
    version = data.get("version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"This state has version {version}, and this gensocket reads up to {VERSION}. "
            "Upgrade gensocket."
        )
    try:
        if version not in (1, 2, VERSION) or "stream" not in data:
            raise msgspec.ValidationError("it has no version or no stream")
        kind: Any = State if version == VERSION else OldState
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"This is not what Consumer.state_dict() returned: {error}.") from None


def position_of(state: State | OldState, link: Link, flows: bool) -> Position:
    """Where `state` lies in the link's stream. Raises unless it can go on from just there."""
    if state.stream is None:
        return Position()
    stream = link.describe(fields=True)
    spec, theirs = stream.spec, state.producer_batch_size
    is_resized = spec.indexed and theirs != spec.batch_size
    if is_resized and not spec.endless:
        raise _refusal(link, f"the producer's batch size was {theirs}, and is {spec.batch_size}")
    if state.stream != stream.identity:
        raise _refusal(link, "it was saved from another source, size, order or seed")
    batch, offset = (state.epoch, state.batch), state.offset
    if is_resized:
        number, offset = divmod(state.batch * theirs + offset, spec.batch_size)
        batch = 0, number
    if isinstance(state, OldState):
        position = _converted(state, Position(batch, offset), link, flows)
    else:
        first, checksum = state.checksums or (None, None)
        if not is_resized and link.has_other_data(first):
            raise _refusal(link, "its data has changed since", UNCHECKED)
        position = Position(batch, offset, checksum, state.had)
    if not position.fits(spec):
        raise _refusal(link, "it has no such place")
    if position.had is None or position.checksum is not None:
        return position
    return Position(position.batch, offset, zlib.crc32(position.had.bits), position.had)


def _converted(state: OldState, position: Position, link: Link, flows: bool) -> Position:
    (epoch, number), offset = position.batch, position.offset
    if state.had is not None:
        had = None if position.begins_epoch else Had(state.had.bits, state.had.half_used)
        return Position((state.had.epoch, number), offset, had=had)
    if state.until is None and not (flows or position.begins_epoch):
        return Position((epoch + 1, 0))  # Its next whole pass would have begun at its cut.
    until = state.until or (epoch + 1, 0)
    if not (until[1] or (state.cuts and not position.begins_epoch)):
        return position
    if state.cuts and state.cuts[0][0] < 0:
        raise _refusal(link, "it does not hold all the cuts behind its order")
    had = link.inbox.question(protocol.Uncut(position.batch, until, state.cuts))
    return Position((epoch, max(1, number)), offset, had=had)


def _refusal(link: Link, why: str, fix: str = "") -> UsageError:
    return UsageError(
        f"Cannot resume stream {link.name!r} from this state: {why}. Serve it as it was then, or "
        f"start afresh without load_state_dict. {fix}".strip()
    )
