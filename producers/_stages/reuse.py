"""Which of a buffer's samples replay serves next, and which it lets go."""

import math
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator

import numpy as np

from gensocket.kit import UsageError
from gensocket.producers._stages.buffer import Buffer
from gensocket.producers._stages.thread import Arrivals

Draws = Iterator[tuple[list[int], int]]
"""Each batch's rows, and how many of them are served for the first time."""


def fixed_reuse(
    arrivals: Arrivals, buffer: Buffer, random: np.random.Generator, size: int, reuse: int
) -> Draws:
    """Serves each sample exactly `reuse` times, in an order that `random` alone decides."""
    # The rows held, and the uses of each. A seed's samples depend on the order of these.
    held, uses = array("q"), array("q")
    # Twice the rate at which samples wear out, so that the buffer fills while it is in use.
    intake = math.ceil(2 * size / reuse)
    while True:
        goal = min(max(len(held) + intake, size), buffer.capacity)
        while len(held) < goal and (new := arrivals.take(goal - len(held))):
            held += new
            uses.extend([0] * len(new))
        if not held:
            return
        rows, fresh = list[int](), 0
        while len(rows) < size and held:  # A batch's rows differ, unless too few are left.
            places = random.choice(len(held), min(size - len(rows), len(held)), replace=False)
            # These views are not kept, because an array that has one cannot be resized.
            rows += np.asarray(held)[places].tolist()
            np.asarray(uses)[places] = counts = np.asarray(uses)[places] + 1
            fresh += int(np.count_nonzero(counts == 1))
            spent = sorted(places[counts == reuse].tolist(), reverse=True)
            buffer.remove([held[place] for place in spent])
            for place in spent:
                held[place], uses[place] = held[-1], uses[-1]
                del held[-1], uses[-1]
        yield rows, fresh


class AutoReuse:
    """Serves what has come, and waits only while that is less than a batch.

    Samples not yet served go first, in the order that they came. The rest of a batch is from
    shuffled rounds over the buffer, so it is those least used in this round. Going by all uses so
    far would serve the newest batch again and again, until it had caught up with the others.

    A sample leaves after `most` uses, or when it is the oldest and a new one needs its row, but
    never unserved. The buffer outlasts an epoch, so that the next one starts with no wait.
    """

    def __init__(self, buffer: Buffer, size: int, most: int | None) -> None:
        self.buffer, self._size, self._most = buffer, size, most
        self._uses: OrderedDict[int, int] = OrderedDict()
        """By row, the oldest sample first."""
        self._unserved: deque[int] = deque()
        self._round: list[int] = []

    def epoch(self, arrivals: Arrivals, random: np.random.Generator) -> Draws:
        """Batches until the source's epoch has ended, and each of its samples has been served."""
        uses, capacity, is_empty = self._uses, self.buffer.capacity, True
        while True:
            while (room := capacity - len(self._unserved)) and (
                new := arrivals.take(room, block=len(uses) < self._size)
            ):
                excess, is_empty = len(uses) + len(new) - capacity, False
                self.buffer.remove([uses.popitem(last=False)[0] for _ in range(excess)])
                uses.update(dict.fromkeys(new, 0))
                self._unserved += new
            if arrivals.ended and is_empty:
                raise UsageError(
                    "Replay's source gave no samples in an epoch. Check its data, and that it "
                    "works more than once. An iterator does not."
                )
            if arrivals.ended and not self._unserved:
                return
            yield self._draw(random)

    def _draw(self, random: np.random.Generator) -> tuple[list[int], int]:
        uses, count = self._uses, min(self._size, len(self._uses))
        fresh = min(count, len(self._unserved))
        rows = [self._unserved.popleft() for _ in range(fresh)]
        put_off: list[int] = []
        while (lacking := count - len(rows)) > 0:
            if not self._round:
                self._round = random.permutation(list(uses)).tolist()
            due, self._round[-lacking:] = self._round[-lacking:], []
            taken = set(rows)
            # A row that is in this batch already keeps its turn for the next.
            put_off += [row for row in due if row in taken and uses[row]]
            rows += [row for row in due if row not in taken and row in uses]
        self._round += put_off
        for row in rows:
            uses[row] += 1
            if uses[row] == self._most:
                self.buffer.remove([row])
                del uses[row]
        return rows, fresh
