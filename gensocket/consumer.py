"""A trainer's end of a stream."""

from __future__ import annotations

import copy as copying
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn

import torch

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._client import state as saved
from gensocket._client.accelerate import announced
from gensocket._client.link import Link
from gensocket._client.selection import check_fields
from gensocket._client.session import Session
from gensocket._client.shard import Shard
from gensocket._client.slots import Slots
from gensocket._memory.devices import gpu_index
from gensocket._schedule.jobs import Cohort, ReadOptions

__all__ = ["Consumer"]


class Consumer:
    """Stands where the DataLoader stood: each `for` loop is one pass over the stream.

    Args:
        name: The stream's name.
        batch_size: Samples per batch, and per rank. `None` takes the producer's batches.
        drop_last: Leave out the pass's remainder, if it is short of a batch.
        steps_per_epoch: End each pass after this many batches; the next goes on from there.
        device: Where batches arrive. `None` is where they were made, or the CPU if this
            process cannot see that GPU.
        copy: If `False`, a batch is the shared slot itself. Do not change it, or use it after
            asking for the next.
        connect_timeout: Seconds to wait for the stream to appear.
        order: `"fixed"` gives the batches of a lone trainer, whoever else comes. `"any"` gives
            each sample once a pass, and shares with whoever is there. `None` is fixed on a stream
            that was given a seed, unless `join` or `on_lag` is set.
        join: In any order and mid-epoch, `"epoch"` waits for the next one, `"now"` takes a short
            first pass, and `"auto"` starts at once if it can still have a whole epoch.
        on_lag: `"wait"` keeps it in step with those at its position. `"skip"` loses batches.
            `"own_pace"` waits for no other trainer, holds none up, and loses nothing.
        grace: Seconds that others wait while this trainer is between passes.
        shard: `(rank, world_size)`, `"auto"` to ask `torch.distributed`, or `False` for a
            distributed process that wants every sample.
        job: The name that the ranks of one job share.
        keep_tail: With `shard`, for validation: repeat no sample to even the ranks out, though
            some may then have one step fewer than others.
        label: This trainer's name in `status` and the logs. By default, its script's.
        fields: Take, and copy, only these parts of each batch: keys, positions or dotted paths.
        reconnect: If the server dies or is stopped, wait this many seconds for another of that
            name, and go on with the pass. `None` raises at once.
    """

    # A subclass in `share` sets this, for jobs that start together.
    _cohort: Cohort | None = None
    # And this, which with `reconnect` is called before each attempt to find the next server.
    _revive: Callable[[], object] | None = None

    def __init__(
        self,
        name: str = "default",
        *,
        batch_size: int | None = None,
        drop_last: bool = False,
        steps_per_epoch: int | None = None,
        device: str | torch.device | None = None,
        copy: bool = True,
        connect_timeout: float = 60,
        order: Literal["fixed", "any"] | None = None,
        join: Literal["auto", "epoch", "now"] = "auto",
        on_lag: Literal["wait", "skip", "own_pace"] = "wait",
        grace: float = 60,
        shard: tuple[int, int] | Literal["auto", False] | None = None,
        job: str | None = None,
        keep_tail: bool = False,
        label: str | None = None,
        fields: Sequence[str | int] | None = None,
        reconnect: float | None = None,
    ) -> None:
        steps = steps_per_epoch
        options = ReadOptions(
            join=checks.one_of("join", join, "auto", "epoch", "now"),
            on_lag=checks.one_of("on_lag", on_lag, "wait", "skip", "own_pace"),
            order=None if order is None else checks.one_of("order", order, "fixed", "any"),
            grace=checks.seconds("grace", grace),
            step_size=None if batch_size is None else checks.whole("batch_size", batch_size),
            steps=None if steps is None else checks.whole("steps_per_epoch", steps),
            drop_last=checks.flag("drop_last", drop_last),
            cohort=self._cohort,
            keep_tail=checks.flag("keep_tail", keep_tail),
        )
        if keep_tail and drop_last:
            raise UsageError("keep_tail keeps the samples that drop_last drops. Pass only one.")
        if order == "fixed" and (on_lag == "skip" or join != "auto"):
            raise UsageError(
                "With order='fixed' a trainer starts at its own position and misses nothing, so it "
                "does not combine with join or on_lag='skip'. Leave one out."
            )
        if not checks.flag("copy", copy) and (batch_size or shard or on_lag == "skip"):
            raise UsageError(
                "copy=False lends the producer's own batch, so it does not combine with "
                "batch_size, shard or on_lag='skip'. Leave those out, or use copy=True."
            )
        if not isinstance(label, str | None):
            raise UsageError(f"label must be a string, not {label!r}.")
        link = Link(
            name,
            (label or _script()).encode(errors="backslashreplace").decode()[:120],
            options,
            Slots("as made" if device is None else gpu_index(device), check_fields(fields)),
            checks.seconds("connect_timeout", connect_timeout),
            None if reconnect is None else checks.seconds("reconnect", reconnect),
            self._revive,
        )
        self._session = Session(link, Shard(shard, job, name), copy=copy)
        self._close = weakref.finalize(self, self._session.close)

    @property
    def info(self) -> dict[str, Any]:
        """Plain data about the stream. Waits for its first batch to be made, but takes none.

        Keys: `name`, `size`, `batch_size`, `endless`, `fields`, `classes`, `seed`, `config`,
        `device`, `transport`, and whatever the producer's `info` adds.
        """
        return copying.deepcopy(self._session.describe(fields=True).info)

    @property
    def missed(self) -> int:
        """Samples lost so far through `on_lag="skip"`, or because they were too stale."""
        return self._session.losses.missed + self._session.publisher.dropped

    @property
    def publisher(self) -> int:
        """The field `publisher` of the samples that are made with this trainer's weights."""
        return self._session.publisher.id

    def publish(self, model: torch.nn.Module | Mapping[str, torch.Tensor]) -> int:
        """Send weights to the producer's `learner`, and return their version, counting from 1.

        `model` is a module or a state dict, or a part of one, and may change once this returns.
        What it lacks stays as this trainer last published it, or else as the learner had it.
        """
        return self._session.publish(model)

    def __iter__(self) -> Iterator[Any]:
        """A new pass, which begins with its first `next` and ends any pass before it."""
        session = self._session
        yield from announced(session.one_pass(), lambda: session.passes)

    def __len__(self) -> int:
        """Batches in a whole pass. Raises `TypeError` if the stream does not know."""
        length = self._session.length()
        if length is None:
            raise TypeError(
                f"Stream {self._session.name!r} is endless or of unknown size, so it has no "
                "len(). Pass steps_per_epoch."
            )
        return length

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """Where this trainer is, after the last batch that it was handed, as plain data."""
        return self._session.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`. If it cannot do so exactly, that pass raises."""
        self._session.load(saved.load(state))

    def close(self) -> None:
        """Leave the stream. Batches that were handed over stay valid."""
        self._close()

    def __enter__(self) -> Consumer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Consumer is a live connection and cannot be pickled. Make it in the process that "
            "reads it, and save its state_dict() in checkpoints."
        )


def _script() -> str:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    script = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] not in ("", "-c") else ""
    return spec.name.removesuffix(".__main__") if spec else script or "python"
