"""Which of a buffer's samples replay serves next, and which it lets go."""

import math
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gensocket.kit import Samples, UsageError
from gensocket.producers._stages.buffer import Buffer
from gensocket.producers._stages.thread import Arrivals


@dataclass
class Tally:
    uses: int = 0
    samples: int = 0
    """Those served at least once."""

    @property
    def reuse(self) -> float:
        return round(self.uses / max(self.samples, 1), 2)


class FixedReuse:
    """Serves each sample exactly `reuse` times, in an order that `random` alone decides."""

    ahead = 0

    def __init__(self, reuse: int, capacity: int, batch_size: int, fills: bool) -> None:
        self.tally = Tally()
        self._reuse, self._capacity, self._batch_size = reuse, capacity, batch_size
        self._fills = fills

    def epoch(self, arrivals: Arrivals, random: np.random.Generator) -> Iterator[Samples]:
        buffer = Buffer(self._capacity, "Replay", self._capacity if self._fills else 0)
        # The rows held, and the uses of each. A seed's samples depend on the order of these.
        held, uses = array("q"), array("q")
        # Twice the rate at which samples wear out, so that the buffer fills while it is in use.
        intake = math.ceil(2 * self._batch_size / self._reuse)
        while True:
            goal = min(max(len(held) + intake, self._batch_size), self._capacity)
            while len(held) < goal and (new := arrivals.take(goal - len(held))):
                held.extend(buffer.add(new))
                uses.extend([0] * new.count)
            if not held:
                return
            rows, spent = self._draw(held, uses, random)
            samples = buffer.take(rows)
            buffer.remove(spent)
            yield samples

    def _draw(
        self, held: "array[int]", uses: "array[int]", random: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        """A batch's rows, which differ unless too few are left, and those that it uses up."""
        rows: list[int] = []
        spent = []
        while len(rows) < self._batch_size and held:
            wanted = min(self._batch_size - len(rows), len(held))
            places = random.choice(len(held), wanted, replace=False)
            # These views are not kept, because an array that has one cannot be resized.
            rows += np.asarray(held)[places].tolist()
            np.asarray(uses)[places] = counts = np.asarray(uses)[places] + 1
            self.tally.uses += wanted
            self.tally.samples += int(np.count_nonzero(counts == 1))
            for place in sorted(places[counts == self._reuse].tolist(), reverse=True):
                spent.append(held[place])
                held[place], uses[place] = held[-1], uses[-1]
                del held[-1], uses[-1]
        return rows, spent


class AutoReuse:
    """Serves what has come, and waits only while that is less than a batch.

    Samples not yet served go first, in the order that they came. The rest of a batch is from
    shuffled rounds over the buffer, so it is those least used in this round. Going by all uses so
    far would serve the newest batch again and again, until it had caught up with the others.

    A sample leaves after `most` uses, or when it is the oldest and a new one needs its row, but
    never unserved. The buffer outlasts an epoch, so that the next one starts with no wait.
    """

    def __init__(self, most: int | None, capacity: int, batch_size: int, fills: bool) -> None:
        self.tally = Tally()
        self.ahead = min(capacity, 16 * batch_size)
        """The samples that the source may make between two batches, or while no one reads."""
        self._most, self._capacity, self._batch_size = most, capacity, batch_size
        self._buffer = Buffer(capacity, "Replay", capacity if fills and most is None else 0)
        self._uses: OrderedDict[int, int] = OrderedDict()
        """By row, the oldest sample first."""
        self._unserved: deque[int] = deque()
        self._round: list[int] = []

    def epoch(self, arrivals: Arrivals, random: np.random.Generator) -> Iterator[Samples]:
        """Batches until the source's epoch has ended, and each of its samples has been served."""
        is_empty = True
        while True:
            while (room := self._capacity - len(self._unserved)) and (
                new := arrivals.take(room, block=len(self._uses) < self._batch_size)
            ):
                self._admit(new)
                is_empty = False
            if arrivals.ended and is_empty:
                raise UsageError(
                    "Replay's source gave no samples in an epoch. Check its data, and that it "
                    "works more than once. An iterator does not."
                )
            if arrivals.ended and not self._unserved:
                return
            yield self._draw(random)

    def _admit(self, new: Samples) -> None:
        excess = len(self._uses) + new.count - self._capacity
        self._buffer.remove([self._uses.popitem(last=False)[0] for _ in range(excess)])
        rows = self._buffer.add(new)
        self._uses.update(dict.fromkeys(rows, 0))
        self._unserved += rows

    def _draw(self, random: np.random.Generator) -> Samples:
        uses, count = self._uses, min(self._batch_size, len(self._uses))
        rows = [self._unserved.popleft() for _ in range(min(count, len(self._unserved)))]
        self.tally.uses += count
        self.tally.samples += len(rows)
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
        samples = self._buffer.take(rows)
        for row in rows:
            uses[row] += 1
        if self._most is not None:
            spent = [row for row in rows if uses[row] == self._most]
            self._buffer.remove(spent)
            for row in spent:
                del uses[row]
        return samples
