"""One training run, from attaching to the files in its folder."""

import logging
from pathlib import Path
from typing import Any

import msgspec
import torch

from gensocket._base.checks import printable
from gensocket._memory import runtime
from gensocket._memory.devices import gpu_index
from gensocket._train import data
from gensocket._train.loop import Learner
from gensocket._train.objective import FIGURES
from gensocket._train.settings import Settings
from gensocket.status import streams

log = logging.getLogger(__name__)


def train(config: dict[str, Any], folder: Path, number: int | None) -> dict[str, Any]:
    """Run job `number` of a sweep, or a lone one. Returns what it writes to result.json."""
    settings = Settings.read(config)
    device = choose_device(settings.device, number or 0)
    if device.type == "cuda":
        runtime.select(device.index)

    def say(text: str) -> None:
        log.info("%s%s", "" if number is None else f"#{number} ", printable(text))

    def report(now: dict[str, Any]) -> None:
        rate = f"{now['samples_per_second']:,.1f} samples/s"
        say(f"step {now['steps']}: {_figures(now)}, {rate}")
        with (folder / "metrics.jsonl").open("ab") as file:
            file.write(msgspec.json.encode(now) + b"\n")

    with data.training_stream(settings, device) as loader:
        info = loader.info
        _write(folder / "info.json", info)
        data.check_stream(settings, info)
        task = data.choose_task(settings, info)
        learner = Learner(settings, task, device)
        try:
            held_out = data.held_out(settings, info, task, say)
        except data.NoHeldOut as reason:
            held_out = []
            say(f"No held-out data, so the results are training figures: {reason}")
        say(f"Training on stream {info['name']!r}: task {task.name}, device {device}.")
        (folder / "metrics.jsonl").write_bytes(b"")
        trained = learner.fit(loader, report)
    made = next((s.get("samples_made") for s in streams() if s["name"] == info["name"]), None)

    states = {"model": learner.model.state_dict(), "optimizer": learner.optimizer.state_dict()}
    torch.save(states | {"steps": learner.steps, "config": config}, folder / "checkpoint.pt")
    tested = learner.evaluate(held_out) if held_out else None
    if tested:
        say(f"Held out ({tested['samples']:,} samples): {_figures(tested)}")
    result = {
        "metric": (tested or trained)[settings.metric],
        "task": task.name,
        "device": str(device),
        "train": trained,
        "held_out": tested,
        "stream": info["name"],
        "samples_made": made,
    }
    _write(folder / "result.json", result)
    say(f"Saved in {folder}")
    return result


def choose_device(wanted: Any, number: int) -> torch.device:
    if wanted == "auto":
        count = len(runtime.uuids())
        gpu = number % count if count else None
    else:
        gpu = gpu_index(wanted)
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def _figures(scores: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {scores[key]:{form}}" for key, form in FIGURES.items() if key in scores
    )


def _write(path: Path, value: Any) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
