"""Kill servers that are filling a cache, and check that no sample is lost, repeated or torn."""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import sqlite3
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import gensocket
from gensocket.producers.cache import Cache

_WIDTH, _BATCH, _DEADLINE = 8192, 16, 120


def _expected(index: torch.Tensor) -> torch.Tensor:
    return index[:, None] * _WIDTH + torch.arange(_WIDTH)


class Stamped(gensocket.Producer):
    """Endless. A sample spans many pages, and says which process made it.

    That field is random too, or the next server would find the stored samples stale.
    """

    batch_size = _BATCH

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        index = torch.tensor(indices)
        names = [f"sample {one}" for one in indices]
        maker = torch.randint(2**32, index.shape) + (os.getpid() << 32)
        return {"index": index, "values": _expected(index), "name": names, "maker": maker}


def _serve(folder: str, name: str, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # A fork server keeps the one that it started with.
    gensocket.serve(Cache(source=Stamped(), path=folder, max_gb=None), name, device="cpu")


def run(kills: int, folder: Path, seed: int = 0) -> Counter[str]:
    """Each server is read from the start until it makes new samples, and killed a moment later.

    A sample is *repeated* if a trainer had it, and a later server made it again.
    """
    context, draws = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["gensocket.producers.cache", "gensocket.server"])
    counts: Counter[str] = Counter(lost=0, repeated=0, torn=0)
    makers: dict[int, int] = {}
    name = f"cache-kills-{os.getpid()}"
    for _ in range(kills + 1):  # The last reads what the last kill left.
        arguments = (str(folder), name, dict(os.environ))
        server = context.Process(target=_serve, args=arguments, daemon=True)
        server.start()
        try:
            with gensocket.Consumer(name, connect_timeout=_DEADLINE) as loader:
                for batch, start in zip(loader, itertools.count(0, _BATCH), strict=False):
                    index, made_by = batch["index"], batch["maker"].tolist()
                    counts["lost"] += len(set(range(start, start + _BATCH)) - set(index.tolist()))
                    for row, number in enumerate(index.tolist()):
                        is_whole = batch["values"][row].equal(_expected(index[row, None])[0])
                        counts["torn"] += not is_whole or batch["name"][row] != f"sample {number}"
                        counts["repeated"] += (
                            makers.setdefault(number, made_by[row]) != made_by[row]
                        )
                    counts["samples read"] += len(index)
                    if server.pid in (maker >> 32 for maker in made_by):
                        break
                else:
                    raise SystemExit("The endless stream ended.")
                if counts["kills"] < kills:
                    time.sleep(draws.uniform(0, 0.005))  # It is filling its pool meanwhile.
                    server.kill()
                    server.join(_DEADLINE)
                    counts["kills"] += 1
                    counts["kills inside a write"] += any(folder.glob("*-journal"))
        finally:
            server.kill()
            server.join(_DEADLINE)
    for file in folder.glob("*.gensocket-cache"):
        with contextlib.closing(sqlite3.connect(file)) as db:
            counts["torn"] += db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]
    counts["samples"] = len(makers)
    return counts


def _main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cache_kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="default: 50")
    parser.add_argument("--seed", type=int, default=0, help="for the kills' moments (default: 0)")
    options = parser.parse_args()
    logging.getLogger("gensocket").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        counts = run(options.kills, Path(folder), options.seed)
    for what, count in counts.items():
        print(f"{what}: {count}")
    raise SystemExit(counts["lost"] + counts["repeated"] + counts["torn"] > 0)


if __name__ == "__main__":
    _main()
