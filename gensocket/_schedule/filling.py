"""Whether the window takes another batch, and which of the stream's batches it can pass over."""

from gensocket._schedule import joining
from gensocket._schedule.members import Member
from gensocket._schedule.window import Mark, Window


class Filling:
    def __init__(self, window: Window, in_step: list[Member], epochs: int | None) -> None:
        self._window = window
        self._in_step = in_step
        self._epochs = epochs
        self._holder: Member | None = None

    def has_room(self) -> bool:
        window = self._window
        while not window.free:
            if not window.oldest_is_taken():
                return False
            # Asking the last holder first keeps the cost of a release independent of the crowd.
            if self._holder is not None and self._holder.holds(window.oldest):
                return False
            self._holder = next((m for m in self._in_step if m.holds(window.oldest)), None)
            if self._holder is not None:
                return False
            if window.entries[0].slot is not None:
                break
            window.evict()
        return True

    def is_wanted(self, mark: Mark) -> bool:
        """With `epochs` set, read-ahead stops where the last pass of any trainer will."""
        epochs = self._epochs
        if epochs is None or mark < (epochs, 0):
            return True
        for member in self._in_step:
            end, left = member.mark, epochs - member.passes
            if end is not None and joining.flows(self._window, member):
                return True
            if member.reading:
                end, left = member.until, left - 1
            if end is not None and mark < (end[0] + left, end[1]):
                return True
        return False

    def catch_up(self) -> None:
        """Pass over what no one wants, without making it if the source allows."""
        window, wanting = self._window, [m for m in self._in_step if not m.terms.skip]
        for member in wanting:
            if member.reading and member.reading[0].cursor <= min(window.frontier, window.head):
                return  # The usual case: it wants a batch that someone has come to.
        if not any(member.reading for member in wanting):
            wanting += [m for m in self._in_step if m.terms.skip and m.reading]
        if not any(member.reading for member in wanting):
            return
        first = min(mark for member in wanting if (mark := member.mark) is not None)
        window.frontier = max(window.frontier, first)
        begins_epoch = first > window.head and first[1] == 0 and not window.traits.one_shot
        if begins_epoch or (window.traits.indexed and joining.is_far(window, first)):
            window.seek(first)
