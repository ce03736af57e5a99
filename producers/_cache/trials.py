"""Making samples again, to see that they stay put and that the stored ones are still right."""

import math
import time

from gensocket.kit import Unjoinable, UsageError, distances
from gensocket.producer import Producer
from gensocket.producers._cache.draws import draws
from gensocket.producers._cache.key import FOLDERS, GENERATORS, STEADY, built_in, line_of
from gensocket.producers._cache.maker import Maker, Rows

_TRIED = 16
_DRIFT = 0.05
"""The most that another batch may change a sample by, as a share of its norm."""
_SECONDS_APART, _SHARE_OF_TIME = 10, 0.02
_FREEZE = "set freeze=true to serve each sample as it was first made in every epoch."


def refuse_augmenting(source: Producer, told_epoch: str | None) -> None:
    """Raise if the source is known to differ by epoch, without setting it up."""
    inner = line_of(source)[-1]
    if any(built_in(part) == "Cache" for part in line_of(source)) or built_in(inner) == "Mix":
        return
    if built_in(inner) in FOLDERS and vars(inner)["_augment"]:
        raise UsageError(
            f"{built_in(inner)} augments afresh in each epoch, which a cache would undo. Set its "
            f"augment=false and augment in a stage around the cache, or {_FREEZE}"
        )
    if told_epoch:
        raise _unsteady(f"may differ by epoch, since it has {told_epoch}")


def _unsteady(why: str) -> UsageError:
    return UsageError(f"The source {why}. Move that to a stage around the cache, or {_FREEZE}")


class Trials:
    """Each check raises `UsageError` if the cache would serve what the source does not make."""

    def __init__(self, maker: Maker, freeze: bool) -> None:
        self._source, self._maker, self._freeze = maker.source, maker, freeze
        self._rounding = 1e-4 if maker.device.type == "cpu" else 1e-2
        # In half precision a generator's samples drift with the batch size, and are as good.
        self._drifts = built_in(line_of(maker.source)[-1]) in GENERATORS
        self._epoch, self._compared, self._rested = 0, time.monotonic(), 0.0

    def check_steady(self, size: int) -> None:
        """The first samples must not differ in the next epoch or in other batches, nor draw."""
        if built_in(self._source) in STEADY:
            return
        indices, step = list(range(min(size, _TRIED))), self._source.batch_size
        first = self._maker.made(indices, step, 0)
        if where := self._beyond(first, self._maker.made(indices, step, 1), self._rounding):
            raise _unsteady(f"differs by epoch: {where} is not the same in epochs 0 and 1")
        if len(some := indices[:step]) >= 4 and not self._drifts:
            halves = self._maker.made(some[::2] + some[1::2], len(some[::2]), 0)
            if where := self._beyond(first, halves, _DRIFT):
                raise _unsteady(f"has samples that depend on their batch, as {where} does")
        if draws(self._source, some[:4]):
            raise _unsteady("draws random numbers, so some of its samples may differ by epoch")

    def check_if_due(self, epoch: int) -> None:
        """`check_stored` in each epoch and now and then, in a small share of the time."""
        start = time.monotonic()
        epoch = 0 if self._freeze else epoch
        is_due = epoch != self._epoch or start > self._compared + _SECONDS_APART
        if is_due and start > self._rested:
            self.check_stored(epoch)
            self._epoch, self._compared = epoch, time.monotonic()
            self._rested = start + (self._compared - start) / _SHARE_OF_TIME

    def check_stored(self, epoch: int) -> None:
        """A few stored samples, drawn at random, must be what the source makes in `epoch`."""
        if not (stored := self._maker.store.some(_TRIED, self._source.size)):
            return
        try:
            where = self._stale(stored, epoch)
        except Unjoinable as error:
            where = str(error.__cause__ or error)
        if where:
            raise UsageError(
                f"The source no longer makes what {str(self._maker.store.file)!r} holds: {where}. "
                "If its data or code has changed, set a new version= or delete that file."
                + (f" If it differs by epoch, as in epoch {epoch}, {_FREEZE}" if epoch else "")
            )

    def _stale(self, stored: Rows, epoch: int) -> str | None:
        fresh = self._maker.made(list(stored), self._source.batch_size, epoch)
        if not self._beyond(stored, fresh, self._rounding):
            return None
        # Samples made once more, alone, show how far each field moves with no change.
        noises = self._gaps(fresh, self._maker.made(list(stored), 1, epoch))
        # Such a source may be random, so a few samples may differ by chance.
        by_chance = self._freeze or self._drifts or not self._source.size
        for name, gaps in self._gaps(stored, fresh).items():
            noise = 10 * max(noises.get(name, {}).values(), default=0)
            allowed = self._rounding + (noise if by_chance else min(noise, _DRIFT))
            apart = [index for index, gap in gaps.items() if gap > allowed]
            if len(apart) > (len(stored) // 2 if by_chance else 0):
                return f"{name} of sample {apart[0]} differs"
        return None

    def _beyond(self, ours: Rows, theirs: Rows, most: float) -> str | None:
        for name, gaps in self._gaps(ours, theirs).items():
            if gaps[worst := max(gaps, key=gaps.__getitem__)] > most:
                return f"{name} of sample {worst}"
        return None

    def _gaps(self, ours: Rows, theirs: Rows) -> dict[str, dict[int, float]]:
        """By field and then by index, how far apart the samples are that differ."""
        gaps: dict[str, dict[int, float]] = {}
        for index, other in theirs.items():
            if (own := ours[index]) != other:
                found = {"the skipping": math.inf}
                if own is not None and other is not None:
                    found = distances(self._maker.batch([own]), self._maker.batch([other]))
                for name, gap in found.items():
                    gaps.setdefault(name, {})[index] = gap
        return gaps
