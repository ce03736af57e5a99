"""A consumer's saved state. Every release reads every version that was ever written."""

from typing import Annotated, Any

import msgspec

from gensocket._base.errors import UsageError
from gensocket._schedule.members import Had, Resume
from gensocket._schedule.window import Mark, extend
from gensocket._source.order import Lineage
from gensocket._wire.protocol import Description

VERSION = 2
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class State(msgspec.Struct, kw_only=True):
    """Version 1 lacks `had`, and is still written for a state that has none."""

    version: int = 1
    stream: str | None = None
    """The identity of the stream's order, or `None` before the first batch."""
    run: str = ""
    producer_batch_size: _Count = 0
    epoch: _Count = 0
    batch: _Count = 0
    offset: _Count = 0
    """With `epoch` and `batch`: the next sample."""
    until: tuple[_Count, _Count] | None = None
    """Where the pass under way ends."""
    cuts: Lineage = ()
    steps: _Count = 0
    """Batches handed over in the pass under way."""
    passes: _Count = 0
    keeps_epoch: bool = False
    """A source that cannot seek goes on with this epoch. Without it, with its first."""
    had: Had | None = None


def dump(state: State) -> dict[str, Any]:
    data = msgspec.json.decode(msgspec.json.encode(state))
    data["version"] = VERSION if state.had else 1
    if state.had is None:
        del data["had"]
    return data


def load(data: Any) -> State:
    version = data.get("version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"This state has version {version}, and this gensocket reads up to {VERSION}. "
            "Upgrade gensocket."
        )
    try:
        if version not in (1, VERSION) or "stream" not in data:
            raise msgspec.ValidationError("it has no version or no stream")
        return msgspec.convert(data, State)
    except msgspec.ValidationError as error:
        raise UsageError(f"This is not what Consumer.state_dict() returned: {error}.") from None


def lineage_at(mark: Mark, until: Mark | None, known: dict[int, Lineage]) -> Lineage:
    """The lineage of the epoch of `mark`, which the server may not have begun yet."""
    epoch = mark[0]
    if epoch in known or until is None or until[1] == 0:
        return known.get(epoch, ())
    return extend(known.get(epoch - 1, ()), epoch, (until[1],))


def next_pass(state: State, flows: bool, had: Had | None) -> Resume:
    """Where the last server would have begun the next pass."""
    mark, offset, cuts = (state.epoch, state.batch), state.offset, state.cuts
    if not flows and (state.until is not None or (had is not None and state.batch)):  # A break.
        mark, offset, cuts = (state.epoch + bool(state.batch or offset), 0), 0, ()
    return Resume((mark, offset), None, cuts, state.passes, had, rejoins=True)


def as_resume(state: State, stream: Description, own_pace: bool) -> Resume | str:
    """What to ask of the server, or why there is nothing to ask."""
    traits, mark, offset = stream.traits, (state.epoch, state.batch), state.offset
    if state.stream != stream.identity:
        return "it was saved from another source, size, batch size or seed"
    if traits.endless and traits.indexed and stream.batch_size:
        number, offset = divmod(state.batch * state.producer_batch_size + offset, stream.batch_size)
        mark = (0, number)
    elif traits.one_shot and state.run != stream.run:
        return "the source cannot seek"
    elif not (traits.indexed or traits.endless or traits.one_shot or state.keeps_epoch):
        mark = (0, max(1, state.batch))  # In mid-pass, so that the trainer is warned.
    had = state.had if own_pace and traits.cuts else None
    if state.had is not None and had is None and (state.batch or offset):
        return "it was saved in mid-pass with on_lag='own_pace' and late_join, and needs them"
    resume = Resume((mark, offset), state.until, state.cuts, state.passes, had)
    if traits.indexed and not resume.fits(stream.batches):
        return "the order at that point cannot be worked out"
    return resume
