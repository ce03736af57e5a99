"""Where an own-pace member's passes start and end."""

from gensocket._schedule.joining import Plan, flows
from gensocket._schedule.members import Member, Resume
from gensocket._schedule.pacer import Pacer
from gensocket._schedule.window import Traits, Window

ASTRAY = (
    "It parted from another trainer in mid-pass, and the source gave other batches when it was "
    "iterated again, so the pass cannot be finished. Derive the source's randomness from the seed "
    "and the epoch, or read with on_lag='wait' or 'skip'."
)


def plan(pacer: Pacer, window: Window, member: Member, passes_left: float) -> Plan:
    """Choose the pass that `member` has asked for. It waits for no one, and moves no one."""
    queue, resume = member.queue, member.resume
    assert queue is not None
    resumed = resume is not None and _can_resume(window.traits, resume)
    if resume is not None and resumed:
        pacer.restart(queue, resume.position[0], resume)
        position = resume.position
    elif resume is not None and resume.position[0][0] > queue.front[0]:
        pacer.restart(queue, (resume.position[0][0], 0))
        position = (queue.front, 0)
    elif flows(window, member) and member.place:
        position = member.place
    else:
        pacer.join_others(queue)
        position = (queue.front, 0)
    pacer.allow(queue, passes_left)
    return Plan(position, None if flows(window, member) else (position[0][0] + 1, 0), resumed)


def end_pass(pacer: Pacer, member: Member, passes_left: float) -> None:
    """All its ranks have stopped. After a break, the rest of that pass is not made."""
    queue, until = member.queue, member.until
    assert queue is not None and member.place is not None
    pacer.release(queue, member.place[0])
    if until is not None and member.place[0] < until:
        pacer.restart(queue, until)
    pacer.allow(queue, passes_left)


def _can_resume(traits: Traits, resume: Resume) -> bool:
    (epoch, number), offset = resume.position
    samples = (sample for _, batch in resume.script or () for sample in batch)
    if not all(0 <= sample < traits.samples for sample in samples):
        return False
    if resume.rejoins and not traits.indexed:
        return traits.seeks or number == 0
    if resume.had is not None:
        return traits.cuts and resume.had.fits(traits)
    if traits.cuts:  # It was saved by a trainer that read the window.
        return number == offset == 0
    return traits.indexed and not resume.lineage and resume.until in (None, (epoch + 1, 0))
