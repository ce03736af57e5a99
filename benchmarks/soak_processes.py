"""The soak's servers and trainers. Every trainer checks each batch and each pass."""

import contextlib
import itertools
import json
import logging
import os
import random
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import gensocket

SIZE, WIDTH = 1009, 512
OWN_PACE_TALLIES = OWN_PASSES, RESUMES, HANDOVERS = (
    "own-pace passes",
    "resumes in mid-pass",
    "resumes by a new process",
)


class Stamped(gensocket.Producer):
    """Each row is filled with a stamp of its sample and epoch."""

    size, batch_size, shuffle = SIZE, 16, True

    def make(self, indices: list[int], epoch: int) -> dict[str, torch.Tensor]:
        index = torch.tensor(indices)
        return {"index": index, "stamp": (index + epoch * SIZE)[:, None].repeat(1, WIDTH)}

    def info(self) -> dict[str, Any]:
        return {"pid": os.getpid()}


def serve(name: str) -> None:
    gensocket.serve(Stamped(), name)


def serve_and_fork(name: str) -> None:
    """A server whose epochs are so short that it is nearly always forking or ending workers."""
    gensocket.serve(DataLoader(range(4), batch_size=2, num_workers=2), name)


def share(run: int, **options: Any) -> gensocket.Consumer:
    return gensocket.share({"_target_": f"{__name__}.Stamped"}, seed=run, **options)


@dataclass(frozen=True)
class Job:
    """One trainer, or the ranks of one. They and the soak speak through files in `folder`."""

    stream: str | int
    """A served stream's name, or the seed of a shared one."""
    ranks: int
    on_lag: str
    seed: int
    folder: Path
    checkpoint: Path
    """Where a single own-pace trainer saves, for the next in its seat."""
    reconnect: float | None = None

    @property
    def passes(self) -> int:
        """Whole passes that have been checked."""
        return self.count("passes")

    def count(self, what: str) -> int:
        tally = self.folder / what
        return tally.stat().st_size if tally.exists() else 0

    def note(self, what: str) -> None:
        with open(self.folder / what, "ab") as tally:
            tally.write(b".")

    def expect(self, error: type[Exception]) -> None:
        """From now on, this error is the right way for a rank to end."""
        (self.folder / error.__name__).touch()

    def faults(self) -> list[str]:
        return [path.read_text() for path in self.folder.glob("fault-*")]

    @contextlib.contextmanager
    def reporting(self, rank: int) -> Iterator[None]:
        """An error ends the block, and is a fault unless it was expected."""
        try:
            yield
        except Exception as error:
            if not (self.folder / type(error).__name__).exists():
                (self.folder / f"fault-{rank}").write_text(f"{self}: {traceback.format_exc()}")


def hush(*phrases: str) -> None:
    """Leave out the warnings that the soak brings about on purpose."""
    log = logging.getLogger("gensocket")
    log.addFilter(lambda record: not any(phrase in record.getMessage() for phrase in phrases))


def exit_on_sigterm() -> None:
    """Python drops a SystemExit that lands in a finalizer, so that one is raised again.

    No other is, or a consumer that swallowed it, or hung as it closed, would go unnoticed.
    """

    def dropped(unraisable: Any) -> None:
        if unraisable.exc_type is SystemExit:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = dropped
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(1))


def train(job: Job, rank: int) -> None:
    hush("made for it alone", "lost its server")
    rng = random.Random(job.seed)  # The same in every rank.
    if rng.random() < 0.5:  # As a script that saves a checkpoint when it is preempted.
        exit_on_sigterm()
    with job.reporting(rank), _attach(job, rank, rng) as loader:
        for number in itertools.count():
            _one_pass(loader, job, rank, number, rng)


def _attach(job: Job, rank: int, rng: random.Random) -> gensocket.Consumer:
    batch_size = rng.choice([None, None, 5, 16, 50, 300])
    copy = batch_size is not None or job.ranks > 1 or rng.random() < 0.5
    options: dict[str, Any] = {"batch_size": batch_size, "copy": copy, "grace": rng.choice([0, 60])}
    options |= {"on_lag": job.on_lag, "reconnect": job.reconnect}
    if isinstance(job.stream, str):
        if job.ranks > 1:
            options |= {"shard": (rank, job.ranks), "job": job.folder.name}
        return gensocket.Consumer(job.stream, **options)
    if job.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = f"file://{job.folder}/store"
        dist.init_process_group("gloo", store, rank=rank, world_size=job.ranks)
        options |= {"shard": "auto", "device": [None, "cpu"][rank % 2]}
    return share(job.stream, **options)


def _one_pass(
    loader: gensocket.Consumer, job: Job, rank: int, number: int, rng: random.Random
) -> None:
    steps: list[list[int]] = []
    stop_at = rng.randint(1, len(loader)) if rng.random() < 0.1 else None
    # Ranks and successive jobs differ in speed, so that own-pace trainers part and meet.
    pause = 0.002 * (1 + (job.seed + rank) % 4 * (job.on_lag == "own_pace"))
    if number == 0 and job.checkpoint.exists():
        steps, state = json.loads(job.checkpoint.read_text())
        loader.load_state_dict(state)
        stop_at = None
        job.note(HANDOVERS)
    elif job.on_lag == "own_pace" and stop_at is None and rng.random() < 0.5:
        steps = _read(batches := iter(loader), rng.randint(1, len(loader) - 1), pause, rng)
        state = json.loads(json.dumps(loader.state_dict()))
        if job.ranks == 1:
            (job.folder / "saving").write_text(json.dumps([steps, state]))
            (job.folder / "saving").rename(job.checkpoint)
        _read(batches, rng.randrange(3), pause, rng)  # Work that the resume throws away.
        del batches
        loader.load_state_dict(state)
        job.note(RESUMES)
    steps += _read(loader, stop_at, pause, rng)
    (job.folder / f"draft-{rank}").write_text(json.dumps(steps))
    parts = [job.folder / f"pass-{number}-{mate}" for mate in range(job.ranks)]
    (job.folder / f"draft-{rank}").rename(parts[rank])
    # The last rank to finish checks the pass. If two find it complete, the first rename wins.
    with contextlib.suppress(FileNotFoundError):
        by_rank = [json.loads(part.read_text()) for part in parts]
        parts[0].rename(job.folder / "checked")
        for part in parts[1:]:
            part.unlink()
        check_pass(by_rank, whole=stop_at is None)
        if stop_at is None:
            job.note("passes")
            if job.on_lag == "own_pace":
                job.note(OWN_PASSES)


def _read(
    batches: Iterable[Any], most: int | None, pause: float, rng: random.Random
) -> list[list[int]]:
    steps = []
    for batch in itertools.islice(batches, most):
        time.sleep(rng.random() * pause)
        steps.append(checked_indices(batch))
    return steps


def checked_indices(batch: Any) -> list[int]:
    stamp = batch["stamp"]
    if (stamp != stamp[:, :1]).any() or (stamp[:, 0] % SIZE != batch["index"]).any():
        raise AssertionError("a batch is torn")
    return batch["index"].tolist()


def check_pass(by_rank: list[list[list[int]]], whole: bool) -> None:
    """Ranks take equal steps and every sample, with repeats only to fill their last step."""
    if len({tuple(map(len, steps)) for steps in by_rank}) != 1:
        raise AssertionError("the ranks took different steps")
    seen = [index for steps in by_rank for step in steps for index in step]
    padding = -SIZE % len(by_rank) if len(set(seen)) == SIZE else 0
    if len(seen) != len(set(seen)) + padding or (whole and len(set(seen)) != SIZE):
        raise AssertionError(f"a pass gave {len(seen)} samples, {len(set(seen))} distinct")


def read_until_stopped(name: str, folder: Path) -> None:
    """Read `serve_and_fork`'s stream, which must end with the error of a plain stop."""
    try:
        with contextlib.suppress(gensocket.StreamEnded), gensocket.Consumer(name) as loader:
            while True:
                if (seen := torch.cat(list(loader)).tolist()) != [0, 1, 2, 3]:
                    raise AssertionError(f"a pass gave {seen}")
                (folder / name).touch()
    except Exception:
        (folder / f"fault-{name}").write_text(f"{name}: {traceback.format_exc()}")
