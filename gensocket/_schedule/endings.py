"""How many passes a member has left, and whether it waits for what will never come."""

import math

from gensocket._schedule.joining import flows
from gensocket._schedule.members import Member
from gensocket._schedule.window import START, Window

ONE_SHOT = (
    "Its source is a one-shot iterator, which has no whole epoch left to give this trainer. "
    "Serve something that can be iterated again, start the trainers together (min_consumers), "
    "or, if the source is endless, pass join='now'."
)


def has_pass(window: Window, member: Member, epochs: int | None) -> bool:
    if epochs is not None and member.passes >= epochs:
        return False
    if not window.exhausted:
        return True
    if member.place is not None:
        return member.place[0] < window.head
    untouched = member.passes == 0 and window.oldest == START
    return untouched or window.frontier < window.head


def passes_left(window: Window, member: Member, epochs: int | None) -> float:
    if epochs is None or flows(window, member):
        return math.inf if has_pass(window, member, epochs) else 0
    return epochs - member.passes


def is_starved(window: Window, member: Member) -> bool:
    """Whether it waits, and has had all that was made."""
    if member.queue is not None:
        waits = any(reader.waiting_since is not None for reader in member.reading)
        return not member.queue.entries and (waits or not member.reading)
    # Ranks are told together, once none of them has a batch left.
    return all(reader.cursor >= window.head for reader in member.reading) and any(
        reader.waiting_since is not None and reader.sent >= window.head for reader in member.reading
    )
