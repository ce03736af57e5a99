"""Who is worth waiting for, and for how long."""

import math
from typing import Literal

from gensocket._schedule.group import Group
from gensocket._schedule.jobs import Job, Rank

_OWN_GRACE = 0.2
_OWN_STALL = 2.0
"""Seconds that a thread waits for a trainer which it reads itself: between passes, and in one."""


def is_forgotten(job: Job, waiting: list[Rank]) -> bool:
    """Whether the thread that reads `job` is itself waiting, for another consumer."""
    threads = {rank.thread for rank in job.ranks.values()} - {0}
    return any(rank.thread in threads for rank in waiting)


def is_just_behind(
    behind: Group, group: Group, batches: int, slots: int, max_stall: float | None
) -> bool:
    """Whether `group` should wait to merge with it, having come from there in half its grace.

    `batches` is the length of an epoch, or 0 if that is unknown.
    """
    patience = min(job.options.grace for job in behind.holders)
    patience = min(patience, math.inf if max_stall is None else max_stall)
    epochs = group.oldest[0] - behind.head[0]
    if behind.held_up >= patience or behind.head >= group.oldest or (epochs and not batches):
        return False
    distance = epochs * batches + group.oldest[1] - behind.head[1]
    is_recent = distance <= group.taken and distance * group.seconds <= group.taken * patience / 2
    return is_recent or distance <= slots


def verdict(
    job: Job, waiting: list[Rank], max_stall: float | None
) -> tuple[Literal["move on", "drop job", "drop"] | None, str]:
    """What to do about `job`, for which those of its group are `waiting`, and what to tell it."""
    label, stalled, grace = job.label, job.stalled, job.options.grace
    outcome = "will cost its own making" if job.exact else "is a late join"
    if not job.reading and stalled >= grace > 0:
        return "move on", (
            f"{label} made others wait for {grace:g} s between passes (grace), "
            f"so the stream moved on. Its next pass {outcome}."
        )
    if not job.reading and grace and stalled >= _OWN_GRACE and is_forgotten(job, waiting):
        return "move on", (
            f"{label} was left open while its thread waited for another Consumer of the stream, "
            f"so the stream moved on. Its next pass {outcome}. Close it if it is done."
        )
    if not job.reading:
        return None if grace else "move on", ""
    if job.missing and stalled >= grace:
        return "drop job", ""
    if max_stall is not None and stalled >= max_stall:
        return "drop", (
            f"{label} made others wait for {max_stall:g} s inside a pass, and was dropped. A new "
            "Consumer can join again. To avoid this, raise the server's max_stall, or read with "
            "on_lag='skip'."
        )
    if stalled >= _OWN_STALL and is_forgotten(job, waiting):
        return "drop", (
            f"{label} was left inside a pass while its thread waited for another Consumer of the "
            "stream, and was dropped. Close it when it is done, or read with on_lag='own_pace'."
        )
    return None, ""
