"""Eight trainers under random joins, `kill -9` and SIGSTOP: `python -m benchmarks.soak`.

Every trainer checks each batch and each pass. The run fails if a sample is lost, repeated or
torn, if the stream stands still, or if the server's memory or open files grow.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

import gensocket
from benchmarks.processes import DEADLINE, running

SIZE, WIDTH, TRAINERS = 1009, 512, 8
MEMORY_SLACK = 1.05


class Stamped(gensocket.Producer):
    """Each row is filled with a stamp of its sample and epoch."""

    size, batch_size, shuffle = SIZE, 16, True

    def make(self, indices: list[int], epoch: int) -> dict[str, torch.Tensor]:
        index = torch.tensor(indices)
        return {"index": index, "stamp": (index + epoch * SIZE)[:, None].repeat(1, WIDTH)}


def _serve(name: str) -> None:
    gensocket.serve(Stamped(), name)


def _train(name: str, seed: int, folder: Path) -> None:
    rng = random.Random(seed)
    batch_size = rng.choice([None, None, 5, 16, 50, 300])
    copy = batch_size is not None or rng.random() < 0.5
    try:
        loader = gensocket.Consumer(
            name, batch_size=batch_size, copy=copy, grace=rng.choice([0, 60])
        )
        while True:
            _one_pass(loader, rng, folder)
    except Exception:
        (folder / f"fault-{seed}").write_text(f"trainer {seed}: {traceback.format_exc()}")


def _one_pass(loader: gensocket.Consumer, rng: random.Random, folder: Path) -> None:
    seen: list[int] = []
    stop_at = rng.randrange(SIZE) if rng.random() < 0.1 else SIZE
    for batch in loader:
        time.sleep(rng.random() * 0.002)
        stamp = batch["stamp"]
        if (stamp != stamp[:, :1]).any() or (stamp[:, 0] % SIZE != batch["index"]).any():
            raise AssertionError("a batch is torn")
        seen += batch["index"].tolist()
        if len(seen) > stop_at:
            break
    if len(set(seen)) != len(seen) or (stop_at == SIZE and len(seen) != SIZE):
        raise AssertionError(f"a pass gave {len(seen)} samples, {len(set(seen))} distinct")
    if stop_at == SIZE:
        with open(folder / "passes", "ab") as tally:
            tally.write(b".")


def soak(seconds: float, seed: int) -> tuple[dict[str, float], list[str]]:
    """The run's figures, and its faults."""
    rng, name = random.Random(seed), f"soak-{os.getpid()}"
    counts = dict.fromkeys(["joins", "kills", "stops"], 0)
    usage = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (tally := folder / "passes").touch()
        server = stack.enter_context(running(_serve, name))
        seats = [stack.enter_context(contextlib.ExitStack()) for _ in range(TRAINERS)]

        def join(seat: int) -> psutil.Process:
            seats[seat].close()
            counts["joins"] += 1
            return seats[seat].enter_context(running(_train, name, rng.getrandbits(32), folder))

        def passes_follow(count: int) -> bool:
            goal, end = tally.stat().st_size + count, time.monotonic() + DEADLINE
            while tally.stat().st_size < goal and time.monotonic() < end:
                time.sleep(0.05)
            return tally.stat().st_size >= goal

        trainers = [join(seat) for seat in range(TRAINERS)]
        moving, end = passes_follow(TRAINERS), time.monotonic() + seconds
        while moving and time.monotonic() < end:
            seat, stop = rng.randrange(TRAINERS), rng.random() < 0.5
            if stop:
                counts["stops"] += 1
                trainers[seat].suspend()
                time.sleep(rng.random() * 0.5)
            if stop and rng.random() < 0.7:
                trainers[seat].resume()
            else:
                counts["kills"] += 1
                trainers[seat].kill()
                trainers[seat] = join(seat)
            moving = passes_follow(1)
            usage.append((server.memory_info().rss / 2**20, server.num_fds()))
        moving = moving and passes_follow(TRAINERS)
        faults = [path.read_text() for path in folder.glob("fault-*")]
        figures: dict[str, float] = {"whole passes": tally.stat().st_size, **counts}
    if not moving:
        return figures, [*faults, "the stream stood still"]
    fifth = max(1, len(usage) // 5)
    for when, part in (("first", usage[:fifth]), ("last", usage[-fifth:])):
        figures[f"server MiB, {when} fifth"] = statistics.median(memory for memory, _ in part)
        figures[f"open files, {when} fifth"] = max(files for _, files in part)
    if figures["server MiB, last fifth"] > MEMORY_SLACK * figures["server MiB, first fifth"]:
        faults.append("the server's memory grew")
    # A trainer has three descriptors, and a new one may come before the old one is noticed gone.
    if figures["open files, last fifth"] > figures["open files, first fifth"] + 3 * 2:
        faults.append("the server's open files grew")
    return figures, faults


def _main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    figures, faults = soak(arguments.seconds, arguments.seed)
    for name, value in figures.items():
        print(f"{name}: {value:,.5g}")
    print(*faults, f"{len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(_main())
