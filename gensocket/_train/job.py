"""One training run, from attaching to the files in its folder."""

import contextlib
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import torch

from gensocket._memory import runtime
from gensocket._memory.devices import gpu_index
from gensocket._train import checkpoint, data, stopping
from gensocket._train.loop import Trainer
from gensocket._train.report import Report
from gensocket._train.settings import Config, Settings
from gensocket.status import streams


def train(
    config: Config,
    folder: Path,
    number: int | None,
    typed: Collection[str] = (),
    stop: Path | None = None,
) -> Config:
    """Run job `number` of a sweep, or a lone one. Returns what it writes to result.json.

    With `resume`, it goes on in that folder, and takes only the `typed` keys of `config`. Once the
    file `stop` exists, it saves and raises `KeyboardInterrupt`.
    """
    folder = checkpoint.find(config["resume"], folder) if config.get("resume") else folder
    with contextlib.ExitStack() as stack:
        stack.enter_context(checkpoint.lock(folder))
        config, saved = checkpoint.load(folder, config, typed)
        settings = Settings(config)
        device = choose_device(settings.device, number or 0)
        if device.type == "cuda":
            runtime.select(device.index)
        loader = stack.enter_context(data.training_stream(settings, device))
        task = data.choose_task(info := loader.info, settings)
        trainer = Trainer(settings, task, device)
        if saved:
            trainer.load_state_dict(saved)
            data.seek(loader, saved["loader"])
        del saved  # It is a second copy of the weights.
        if settings.publish_every:
            loader.publish(trainer.model)
        _write(folder / "info.json", info)
        report = Report(folder, number, trainer, data.total_steps(loader, settings))
        stack.enter_context(report.board)
        held_out = data.held_out(settings, info, task, report.say)

        def save() -> None:
            state = trainer.state_dict() | {"loader": loader.state_dict(), "config": config}
            trainer.check(weights=True)
            report.board.flush()
            checkpoint.save(folder, state)

        duties = (
            (settings.publish_every, trainer.check),  # Other jobs may read its batches.
            (settings.publish_every, lambda: loader.publish(trainer.model)),
            (1, report.step),
            (settings.eval_every, lambda: report.tested(trainer.evaluate(held_out))),
            (settings.checkpoint_every, save),
        )
        if stop:
            stack.enter_context(stopping.put_off(stop))
        first, resumed = trainer.steps, f", from step {trainer.steps}" if trainer.steps else ""
        report.say(f"Training on stream {info['name']!r}: task {task.name}, on {device}{resumed}.")
        for step in trainer.fit(data.batches(loader, settings)):
            for every, duty in duties:
                if every and step % every == 0 and step != settings.max_steps:
                    duty()
            if stop and stop.exists():
                save()
                command = shlex.join(["python", "-m", "gensocket.train", f"resume={folder}"])
                report.say(f"Saved step {step}. Go on with: {command}")
                raise KeyboardInterrupt
        if first and trainer.steps == first:
            report.say("This run had already finished. To go further, raise max_steps or epochs.")
        trained = report.trained()
        save()
        loader.close()
        made = next((s.get("samples_made") for s in streams() if s["name"] == info["name"]), None)
        tested = report.tested(trainer.evaluate(held_out)) if held_out else None
        result = {"metric": (tested or trained)[settings.metric], "task": task.name}
        result |= {"device": str(device), "train": trained, "held_out": tested}
        result |= {"stream": info["name"], "samples_made": made}
        _write(folder / "result.json", result)
        report.say(f"Saved in {folder}")
        return result


def choose_device(wanted: Any, number: int) -> torch.device:
    count = len(runtime.uuids()) if wanted == "auto" else 0
    gpu = number % count if count else gpu_index("cpu" if wanted == "auto" else wanted)
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def _write(path: Path, value: Any) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
