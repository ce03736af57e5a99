"""What `publish` costs a trainer, and what a bound on staleness costs a stream."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import gensocket
from benchmarks.harness import Row, alternate
from benchmarks.processes import DEADLINE, started
from gensocket.kit import Learner

PEER = "one `copy_`"
_BATCH, _SECONDS = 512, 4


def layers(count: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


class Outputs(gensocket.Producer):
    """Noise, and what so many `calls` of the learner make of it."""

    batch_size = _BATCH

    def __init__(self, count: int, width: int, calls: int, max_staleness: int | None) -> None:
        self.learner = Learner(layers(count, width), max_staleness, copy=False)
        self._width, self._calls = width, calls

    def setup(self, device: torch.device, seed: int) -> None:
        self._device = device
        self.learner.setup(device)

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        model, x = self.learner.latest(), torch.randn(_BATCH, self._width, device=self._device)
        return self.learner.stamp({"x": sum((model(x) for _ in range(self._calls)), x)})


def _serve(name: str, device: str, *options: Any) -> None:
    gensocket.serve(Outputs(*options), name, device=device)


def cost(count: int, width: int, device: torch.device, repeats: int, calls: int = 20) -> Row:
    model = layers(count, width).to(device)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    target = flat.clone()
    with (
        started(_serve, "publish", str(device), count, width, 0, None),
        gensocket.Consumer("publish", connect_timeout=DEADLINE) as loader,
    ):

        def milliseconds(step: Callable[[], Any]) -> float:
            began = time.perf_counter()
            for _ in range(calls):
                step()
            return (time.perf_counter() - began) / calls * 1e3

        contenders = {
            "gensocket": partial(milliseconds, partial(loader.publish, model)),
            PEER: partial(milliseconds, lambda: target.copy_(flat)[0].item()),  # Waits for a GPU.
        }
        alternate(contenders, 1)
        figures = alternate(contenders, repeats)
    work = f"`publish` of {flat.nbytes / 1e6:.0f} MB in {2 * count} tensors"
    return Row(work, "ms", figures, PEER, at_most=2)


def _rate(name: str) -> float:
    model = layers(4, 512)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with gensocket.Consumer(name, connect_timeout=DEADLINE) as loader:
        times = []
        for batch in loader:
            model(batch["x"]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            loader.publish(model)
            times.append(time.perf_counter())
            if times[-1] - times[0] > _SECONDS:
                break
    steady = times[len(times) // 4 :]  # Past the batches that were made before it came.
    return (len(steady) - 1) * _BATCH / (steady[-1] - steady[0])


def bound(calls: int, what: str, repeats: int) -> Row:
    with (
        started(_serve, "bound", "cpu", 4, 512, calls, 2),
        started(_serve, "free", "cpu", 4, 512, calls, None),
    ):
        contenders = {
            "`max_staleness=2`": partial(_rate, "bound"),
            "no bound": partial(_rate, "free"),
        }
        figures = alternate(contenders, repeats)
    return Row(f"Publishing each step, with {what}", "samples/s", figures, "no bound", at_least=0.9)


def run(repeats: int) -> list[Row]:
    cpu, threads = torch.device("cpu"), torch.get_num_threads()
    rows = [cost(24, 1024, cpu, repeats), cost(169, 384, cpu, repeats)]
    torch.set_num_threads(1)  # The server has the other core.
    paces = {1: "a faster generator", 3: "a generator of the same pace", 9: "a slower generator"}
    rows += [bound(calls, what, repeats) for calls, what in paces.items()]
    torch.set_num_threads(threads)
    return rows
