"""Replicas on Ray: how the rate grows with their number, and what the path from them can carry."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch

import gensocket
from benchmarks.harness import Row, alternate
from gensocket.status import streams

ROOT = Path(__file__).parent.parent
_DEADLINE = 300
_SECONDS = 3.0
_WAIT = 0.1
_SLOTS = 2
_SMALL_STORE = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**30)}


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
def _serving(folder: Path, name: str, replicas: int, **arguments: float) -> Iterator[int]:
    keys = [f"name={name}", f"cluster.replicas={replicas}", f"slots={_SLOTS}"]
    command = [*waiting(folder, **arguments), *keys]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as server:
        try:
            end = time.monotonic() + _DEADLINE
            while _running(name) < replicas:
                if server.poll() is not None or time.monotonic() > end:
                    raise RuntimeError(f"The replicas of {name!r} did not start.")
                time.sleep(0.5)
            yield server.pid
        finally:
            server.terminate()


def _running(name: str) -> int:
    found = (s["cluster"] for s in streams() if s["name"] == name and s.get("cluster"))
    return sum(replica["state"] == "running" for c in found for replica in c["replicas"])


def _rate(name: str, replicas: int) -> float:
    """Batches a second, once all that was made ahead has been used up."""
    with gensocket.Consumer(name, copy=False) as loader:
        batches = iter(loader)
        for _ in itertools.islice(batches, _SLOTS + 4 * replicas):
            pass
        began = time.perf_counter()
        for count, _ in enumerate(batches, 1):
            # Replicas finish together, so only whole rounds are timed.
            if count % replicas == 0 and (took := time.perf_counter() - began) >= _SECONDS:
                return count / took
    raise RuntimeError("An endless stream ended.")


def _command_cost(name: str, pid: int) -> tuple[float, float]:
    """The rate, and the milliseconds of CPU that each batch costs the command."""

    def so_far() -> tuple[float, float]:
        made = next(status["samples_made"] for status in streams() if status["name"] == name)
        return made / 64, sum(psutil.Process(pid).cpu_times()[:2])

    before, rate, after = so_far(), _rate(name, 1), so_far()
    return rate, 1000 * (after[1] - before[1]) / (after[0] - before[0])


def _generator_and_trainer(repeats: int) -> Row:
    """Their ratio is how many generators keep one trainer busy."""
    import torchvision

    from gensocket.producers.diffusion import Diffusion

    generator = Diffusion(batch_size=4)
    generator.setup(torch.device("cpu"), 0)
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    images, labels = torch.rand(64, 3, 32, 32), torch.randint(10, (64,))

    def train() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def per_cpu_second(step: Callable[[], object], samples: int) -> float:
        began = time.process_time()
        step()
        return samples / (time.process_time() - began)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        train()
        contenders = {
            "training ResNet-18": partial(per_cpu_second, train, 64),
            "producer=diffusion": partial(
                per_cpu_second, partial(generator.make, [0, 1, 2, 3], 0), 4
            ),
        }
        figures = alternate(contenders, repeats)
    finally:
        torch.set_num_threads(threads)
    return Row("32×32 images on one core", "samples/s", figures, "producer=diffusion")


def run(repeats: int) -> list[Row]:
    with (
        tempfile.TemporaryDirectory() as temporary,
        mock.patch.dict(os.environ, _SMALL_STORE, GENSOCKET_DIR=temporary),
    ):
        folder = Path(temporary)
        with _serving(folder, "four", 4, wait=_WAIT), _serving(folder, "one", 1, wait=_WAIT):
            contenders = {
                "4 replicas": partial(_rate, "four", 4),
                "1 replica": partial(_rate, "one", 1),
            }
            work = f"A generator that waits {_WAIT * 1000:g} ms for each batch"
            rows = [Row(work, "batches/s", alternate(contenders, repeats), "1 replica", 3.5)]
        for side in (32, 224):
            with _serving(folder, "free", 1, side=side) as pid:
                costs = [_command_cost("free", pid) for _ in range(repeats)]
            work = f"Through Ray, batches of 64×3×{side}×{side} that cost nothing to make"
            rates, milliseconds = map(list, zip(*costs, strict=True))
            rows.append(Row(work, "batches/s", {"1 replica": rates}))
            rows.append(Row(work, "ms of the command's CPU per batch", {"1 replica": milliseconds}))
    return [*rows, _generator_and_trainer(repeats)]
