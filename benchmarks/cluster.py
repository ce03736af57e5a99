"""Replicas on Ray: how the rate grows with their number, and what the path from them can carry."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import gensocket
from benchmarks.harness import Row, alternate
from gensocket.status import streams

ROOT = Path(__file__).parent.parent
_DEADLINE = 300
_SECONDS = 3.0
_WAIT = 0.1
_SLOTS = 2


class Waiting(gensocket.Producer):
    """Waits for each batch, as a process does whose GPU makes it."""

    def __init__(
        self, wait: float = 0, batch_size: int = 64, side: int = 32, size: int | None = None
    ) -> None:
        self.wait, self.batch_size, self.side, self.size = wait, batch_size, side, size
        self.shuffle = size is not None

    def setup(self, device: torch.device, seed: int) -> None:
        self._images = torch.rand(self.batch_size, 3, self.side, self.side)

    def make(self, indices: list[int], epoch: int) -> dict[str, torch.Tensor]:
        time.sleep(self.wait)
        return {"image": self._images[: len(indices)], "index": torch.tensor(indices)}


def waiting(folder: Path, **arguments: float) -> list[str]:
    """The command that serves `Waiting` on Ray, when it is run in `ROOT`."""
    (folder / "producer").mkdir(exist_ok=True)
    (folder / "producer" / "waiting.yaml").write_text("_target_: benchmarks.cluster.Waiting\n")
    keys = [f"+producer.{key}={value}" for key, value in arguments.items()]
    command = [sys.executable, "-m", "gensocket", "--config-dir", str(folder), "producer=waiting"]
    return [*command, *keys, "cluster=ray", "device=cpu"]


@contextlib.contextmanager
def _serving(folder: Path, name: str, replicas: int, **arguments: float) -> Iterator[None]:
    keys = [f"name={name}", f"cluster.replicas={replicas}", f"slots={_SLOTS}"]
    command = [*waiting(folder, **arguments), *keys]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as server:
        try:
            end = time.monotonic() + _DEADLINE
            while _running(name) < replicas:
                if server.poll() is not None or time.monotonic() > end:
                    raise RuntimeError(f"The replicas of {name!r} did not start.")
                time.sleep(0.5)
            yield
        finally:
            server.send_signal(signal.SIGINT)


def _running(name: str) -> int:
    found = (s["cluster"] for s in streams() if s["name"] == name and s.get("cluster"))
    return sum(replica["state"] == "running" for c in found for replica in c["replicas"])


def _rate(name: str, replicas: int, unit: float = 1) -> float:
    """Batches a second, times `unit`, once all that was made ahead has been used up."""
    with gensocket.Consumer(name, copy=False) as loader:
        batches = iter(loader)
        for _ in itertools.islice(batches, _SLOTS + 5 * replicas):
            pass
        began = time.perf_counter()
        for count, _ in enumerate(batches, 1):
            # Replicas finish together, so only whole rounds are timed.
            if count % replicas == 0 and (took := time.perf_counter() - began) >= _SECONDS:
                return count * unit / took
    raise RuntimeError("An endless stream ended.")


def run(repeats: int) -> list[Row]:
    with (
        tempfile.TemporaryDirectory() as temporary,
        mock.patch.dict(os.environ, GENSOCKET_DIR=temporary),
    ):
        folder = Path(temporary)
        with _serving(folder, "four", 4, wait=_WAIT), _serving(folder, "one", 1, wait=_WAIT):
            contenders = {
                "4 replicas": partial(_rate, "four", 4),
                "1 replica": partial(_rate, "one", 1),
            }
            work = f"A generator that waits {_WAIT * 1000:g} ms for each batch"
            rows = [Row(work, "batches/s", alternate(contenders, repeats), "1 replica", 3.5)]
        for side, unit, scale in ((32, "batches/s", 1), (224, "MB/s", 64 * 3 * 224**2 * 4 / 1e6)):
            with _serving(folder, "free", 1, side=side):
                figures = alternate({"1 replica": partial(_rate, "free", 1, scale)}, repeats)
            rows.append(Row(f"Through Ray, 64×3×{side}×{side} at no cost to make", unit, figures))
    return rows
