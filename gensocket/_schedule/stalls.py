"""What becomes of a member that makes others wait."""

from typing import Literal

from gensocket._schedule.members import Member

_OWN_GRACE = 0.2
_OWN_STALL = 2.0
"""Seconds that a thread waits for a trainer which it reads itself: between passes, and in one."""


def verdict(
    member: Member, waiting: set[Member], max_stall: float | None
) -> tuple[Literal["move on", "drop job", "drop"] | None, str]:
    """What to do about `member`, for whom those are `waiting`, and what to tell it."""
    label, stalled, grace = member.label, member.stalled, member.terms.grace
    threads = {reader.thread for reader in member.readers.values()} - {0}
    is_forgotten = any(
        reader.thread in threads and reader.waiting_since is not None
        for other in waiting
        for reader in other.reading
    )
    if not member.reading and stalled >= grace > 0:
        return "move on", (
            f"{label} made others wait for {grace:g} s between passes (grace), "
            "so the stream moved on. Its next pass is a late join."
        )
    if not member.reading and is_forgotten and grace and stalled >= _OWN_GRACE:
        return "move on", (
            f"{label} was left open while its thread waited for another Consumer of the stream, "
            "so the stream moved on. Its next pass is a late join. Close it if it is done."
        )
    if not member.reading:
        return None if grace else "move on", ""
    if member.missing and stalled >= grace:
        return "drop job", ""
    if max_stall is not None and stalled >= max_stall:
        return "drop", (
            f"{label} made others wait for {max_stall:g} s inside a pass, and was dropped. A new "
            "Consumer can join again. To avoid this, raise the server's max_stall, or read with "
            "on_lag='skip'."
        )
    if is_forgotten and stalled >= _OWN_STALL:
        return "drop", (
            f"{label} was left inside a pass while its thread waited for another Consumer of the "
            "stream, and was dropped. Close it when it is done, or read with on_lag='own_pace'."
        )
    return None, ""
