"""Where a member's next pass starts."""

from dataclasses import dataclass

from gensocket._schedule.members import Member, Position, Resume
from gensocket._schedule.window import START, Mark, Window


@dataclass(frozen=True)
class Plan:
    position: Position
    until: Mark | None
    resumed: bool = False
    partial: bool = False


def flows(window: Window, member: Member) -> bool:
    """Whether the member's passes pay no heed to epochs."""
    return window.traits.endless or member.terms.steps is not None


def whole_from(window: Window, mark: Mark) -> Mark:
    """The first mark, from `mark` on, at which a pass over a whole epoch can start."""
    epoch, number = mark
    if number == 0:
        return mark
    fixed = window.cuts(epoch + 1)
    if fixed is None and window.traits.cuts:
        return mark
    return next(((epoch, cut) for cut in fixed or () if cut >= number), (epoch + 1, 0))


def is_far(window: Window, mark: Mark) -> bool:
    """Whether an endless stream has more than a pool of batches to go before `mark`."""
    return window.traits.endless and mark[1] > window.head[1] + window.slots


def why_far(window: Window, member: Member, members: list[Member]) -> str | None:
    """What a member waits for, if its place lies far ahead."""
    mark = None if member.terms.own_pace else member.mark
    if mark is None or not is_far(window, mark):
        return None
    place = f"the stream to go from batch {window.head[1]:,} to its place at batch {mark[1]:,}"
    if not window.traits.indexed:
        return f"{place}, since the source cannot seek"
    behind = [
        m.label for m in members if (m.reading or not m.terms.skip) and (m.mark or mark) < mark
    ]
    if not behind:
        return None
    return (
        f"{place}, since a jump would take samples from {', '.join(behind)}. "
        "To go on at once, resume on a stream of its own"
    )


def plan(window: Window, member: Member, others: list[Member]) -> Plan:
    """Choose the pass that `member` has asked for. It moves a window that no one else is on."""
    present = [other for other in others if other.reading or (other.place and not other.terms.skip)]
    if member.resume is not None:
        if _can_resume(window, member, member.resume, alone=not present):
            return _resumed(window, member, member.resume)
        if window.traits.endless or window.traits.one_shot:
            member.floor = max(member.floor, member.resume.position)
        elif not (present or window.traits.indexed):
            # It cannot seek a batch, but it can go on with that epoch's order, not the first's.
            epoch = member.resume.position[0][0]
            if window.oldest != (epoch, 0):
                window.seek((epoch, 0))
            return Plan(((epoch, 0), 0), None if flows(window, member) else (epoch + 1, 0))

    kept = member.place if member.place and member.place[0] >= window.oldest else None
    if window.traits.endless and member.resume and member.resume.position[0] >= window.oldest:
        kept = member.resume.position
    held = [other.mark for other in present if not other.terms.skip and other.mark is not None]
    position = kept or (max(min(held, default=window.frontier), window.oldest), 0)
    mark = position[0]

    if flows(window, member):
        return Plan(max(position, member.floor), None)
    if window.traits.one_shot:
        only_looked = member.started <= 1 and member.floor <= ((0, 1), 0)
        if window.oldest == START and member.passes == 0 and only_looked:
            return Plan((START, 0), (1, 0))
        position = max(position, member.floor)
        partial = position != (START, 0) and member.terms.join != "now" and not member.terms.skip
        return Plan(position, (1, 0), partial=partial)

    if mark[1] > 0:
        join = member.terms.join
        if join == "now" or (join == "auto" and member.terms.skip and present):
            return Plan((mark, 0), (mark[0] + 1, 0))
        # With no one to stay in step with, a new epoch is better shuffled than a cut one.
        alone = not present and not (kept and member.whole)
        mark = (mark[0] + 1, 0) if join == "epoch" or alone else whole_from(window, mark)
    return Plan((mark, 0), (mark[0] + 1, mark[1]))


def until_of(window: Window, member: Member, resume: Resume) -> Mark | None:
    mark = resume.position[0]
    return None if flows(window, member) else resume.until or (mark[0] + 1, mark[1])


def _in_reach(window: Window, member: Member, resume: Resume) -> bool:
    """Whether the stream as it stands goes on exactly as the saved trainer expects."""
    mark, until = resume.position[0], until_of(window, member, resume)
    if window.traits.endless:
        return mark >= window.oldest and not is_far(window, mark)
    if not window.oldest <= mark <= window.head:
        return False
    starts_epoch = resume.position == ((mark[0], 0), 0) and (not until or until[1] == 0)
    if not starts_epoch and window.lineages.get(mark[0]) != resume.lineage:
        return False
    if until is None or until[1] == 0:
        return True
    fixed = window.cuts(until[0])
    return fixed is None or until[1] in fixed


def _can_resume(window: Window, member: Member, resume: Resume, alone: bool) -> bool:
    return window.traits.indexed and (alone or _in_reach(window, member, resume))


def _resumed(window: Window, member: Member, resume: Resume) -> Plan:
    if not _in_reach(window, member, resume):
        window.seek(resume.position[0], resume.lineage)
    return Plan(resume.position, until_of(window, member, resume), resumed=True)
