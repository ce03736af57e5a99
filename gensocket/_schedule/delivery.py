"""Which batches a member's readers are told of."""

from gensocket._schedule.members import Deliver, Member, Reader
from gensocket._schedule.window import Entry, Window, between


def deliver(window: Window, member: Member) -> list[Deliver]:
    if member.terms.skip:
        return _lend(window, member)
    made, actions = (member.queue or window).entries, []
    for reader in member.reading if made else ():
        if reader.sent <= made[-1].mark and (entries := between(made, reader.sent, member.until)):
            actions.append(_send(reader, entries))
    return actions


def _lend(window: Window, member: Member) -> list[Deliver]:
    """A skipping member gets one batch when it asks: the newest, if it has fallen behind."""
    if not member.reading or any(reader.waiting_since is None for reader in member.reading):
        return []
    cursor, until = member.reading[0].sent, member.until
    entries = between(window.entries, cursor, until)
    if cursor < window.oldest and entries:
        entries = [next((e for e in reversed(entries) if e.slot is not None), entries[-1])]
    elif until is not None and cursor < until <= window.oldest:
        entries = [Entry(cursor, last=True)]
    if not entries:
        return []
    if (slot := entries[0].slot) is not None:
        window.lent.update((reader.id, slot) for reader in member.reading)
    return [_send(reader, entries[:1]) for reader in member.reading]


def _send(reader: Reader, entries: list[Entry]) -> Deliver:
    reader.sent, reader.waiting_since = entries[-1].after, None
    return Deliver(reader.id, entries)
