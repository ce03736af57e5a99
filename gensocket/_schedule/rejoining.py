"""Where a trainer goes on that was reading an earlier server.

Such trainers come one by one, from places that may be behind the window by then. The window goes
back for them, and those ahead wait. If their orders cannot be served together, they take turns.
"""

from typing import Literal

from gensocket._schedule.joining import Plan, flows, until_of
from gensocket._schedule.members import Member, Resume
from gensocket._schedule.window import Mark, Window, between, extend
from gensocket._source.order import Lineage

OUT_OF_REACH = "its source cannot go back to where this trainer was"
MOVED = (
    "The stream has to move to where a trainer was before a restart, so this trainer has lost its "
    "place. Its next pass is a late join."
)


def plan(window: Window, member: Member, others: list[Member]) -> Plan | Literal["wait", "never"]:
    """Its own pass, exactly. With "wait", ask again when others have finished theirs."""
    resume, traits = member.resume, window.traits
    assert resume is not None
    mark, until = resume.position[0], until_of(window, member, resume)
    present = [other for other in others if other.reading or (other.place and not other.terms.skip)]
    own, is_behind = _lineages(resume, until), mark < window.oldest
    if (is_behind and traits.one_shot) or (mark[1] and not (traits.indexed or traits.seeks)):
        return "never"
    ends = [until, *(_end(window, other) for other in present)]
    is_near = mark[0] <= window.head[0] + 1 if present else mark <= window.head
    is_same = all(window.lineages.get(epoch, lineage) == lineage for epoch, lineage in own.items())
    if is_near and is_same and _agree(window.lineages | own, min(mark, window.oldest)[0], ends):
        if is_behind and present and not traits.repeats:
            return "never"  # Iterated again, it might give the others other batches.
        if is_behind and not (present and member.terms.skip):
            _move(window, mark, window.lineages | own, others)
        window.lineages |= own
    elif any(other.reading for other in present):
        return "wait" if traits.repeats else "never"
    else:
        _move(window, mark, own, others)
        for other in present:
            if other.place is not None and (other.place[0] < mark or other.place[0][1]):
                other.place = None
    return Plan(resume.position, until, resumed=True)


def _lineages(resume: Resume, until: Mark | None) -> dict[int, Lineage]:
    """The orders that its pass relies on. One that begins with an epoch can take any."""
    (epoch, number), offset = resume.position
    is_free = not (number or offset or resume.lineage or (until and until[1]))
    own = {} if is_free else {epoch: resume.lineage}
    return own if resume.later is None else own | {epoch + 1: resume.later}


def _end(window: Window, member: Member) -> Mark | None:
    if member.reading or member.place is None or flows(window, member):
        return member.until
    return member.place[0][0] + 1, member.place[0][1]


def _agree(lineages: dict[int, Lineage], first: int, ends: list[Mark | None]) -> bool:
    """Whether one stream can have these orders from epoch `first` on, and passes that end so."""
    cuts = {epoch: lineage[-1][1] if lineage else () for epoch, lineage in lineages.items()}
    return all(
        epoch - 1 in lineages and lineage == extend(lineages[epoch - 1], epoch, cuts[epoch])
        for epoch, lineage in lineages.items()
        if lineage and epoch > first
    ) and all(cut in cuts.get(epoch, (cut,)) for epoch, cut in filter(None, ends) if cut)


def _move(window: Window, mark: Mark, lineages: dict[int, Lineage], others: list[Member]) -> None:
    """Start the window again at `mark`. Readers keep the batches that they have been told of."""
    for reader in (reader for other in others for reader in other.reading):
        for entry in between(window.entries, reader.cursor, reader.sent):
            if not reader.kept or entry.mark > reader.kept[-1].mark:
                window.spares.hold(entry.slot)
                reader.kept.append(entry)
    window.seek(mark)
    window.lineages |= lineages
