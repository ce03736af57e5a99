"""From a resolved config to a fitted solver's file and a report of its error."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

from gensocket._base.checks import flag, location, printable, whole
from gensocket._base.errors import UsageError
from gensocket._cli import hydra_app
from gensocket._memory import runtime
from gensocket._memory.devices import gpu_index
from gensocket.producers._diffusion.solver_file import VERSION, Fitted, write_fitted
from gensocket.producers._diffusion.table import MOST_STEPS
from gensocket.producers._diffusion.tuning import Tuned, tune

_TARGETS = (
    "gensocket.producers.diffusion.Diffusion",
    "gensocket.producers.class_diffusion.ClassDiffusion",
)


def tune_config(config: dict[str, Any]) -> None:
    node = config["producer"]
    if node.get("_target_") not in _TARGETS:
        raise UsageError("A solver can be fitted for producer=diffusion or class_diffusion only.")
    if node.get("scheduler", "auto") != "auto":
        raise UsageError("Fitting starts from the auto scheduler. Leave out producer.scheduler.")
    out = _free_path(config["out"], flag("overwrite", config["overwrite"]))
    fine = whole("fine_steps", config["fine_steps"], 2, MOST_STEPS)
    listed = config["tables"] if isinstance(config["tables"], list) else [config["tables"]]
    counts = {whole("Each of tables", count, most=fine - 1) for count in listed}
    if (chosen := node.get("steps")) is not None:
        counts.add(whole("producer.steps", chosen, most=fine - 1))
    if not counts:
        raise UsageError("tables is empty. List the numbers of steps to fit, as in tables=[6,8].")
    samples = None if config["samples"] is None else whole("samples", config["samples"])
    test_samples = whole("test_samples", config["test_samples"])
    rounds = whole("rounds", config["rounds"], least=0)
    seed, device = whole("seed", config["seed"], least=None), _device(config["device"])

    # A split of its own, so that no stream serves the noise that its solver was fitted to.
    keys = {"steps": fine, "split": "tune", "graphs": False}
    producer = hydra_app.build(node | keys, "producer")
    producer.setup(device, seed)
    samples = samples or max(32, 4 * producer.batch_size)
    tuned = tune(producer, sorted(counts), chosen, fine, rounds, samples, test_samples)
    most_exact = min(counts, key=lambda count: tuned.errors[count].overall)
    fitted = Fitted(
        version=VERSION,
        model=str(node["model"]),
        mark=tuned.mark,
        guidance=tuned.guidance,
        command=shlex.join(["python", "-m", "gensocket.tune", *sys.argv[1:]]),
        steps=chosen or min(tuned.enough, default=most_exact),
        levels=tuned.levels,
        tables=list(tuned.tables.values()),
    )
    write_fitted(out, fitted)
    print(f"RMS pixel error against {fine} steps, on {test_samples} images that were not fitted:\n")
    print(_rows(tuned, fitted.steps))
    if tuned.ddim_strays:
        print("\nDDIM ends at other images on this model, so it is no guide to how many steps do.")
    elif fitted.steps not in tuned.enough:
        print(f"\n{fitted.steps} steps are less exact than DDIM. Try more, with tables=[...].")
    print(printable(f"\nWrote {out}. Serve with: {_override(str(config['out']))}"))


def _free_path(out: Any, overwrite: bool) -> Path:
    """Checked first, because fitting takes minutes."""
    path = Path(location("out", out))
    if path.is_dir() or not path.suffix:
        raise UsageError(f"out must name a file, such as {path / 'solver.json'}.")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} exists. Set out to another name, or add overwrite=true.")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise UsageError(f"Cannot write {path}. Set out to a file in a folder that you can write.")
    return path


def _device(name: Any) -> torch.device:
    if name is None:
        name = "cuda" if runtime.any_gpu() else "cpu"
    index = gpu_index(name)
    return torch.device("cpu") if index is None else runtime.select(index)


def _rows(tuned: Tuned, default: int) -> str:
    rows = [("fitted", count, error) for count, error in tuned.errors.items()]
    lines = ["solver  steps  overall  median"]
    for name, count, error in [*rows, ("ddim", tuned.ddim_steps, tuned.ddim)]:
        mark = "  <- the default" if (name, count) == ("fitted", default) else ""
        lines.append(f"{name:<6}  {count:>5}  {error.overall:>7.4f}  {error.median:>6.4f}{mark}")
    return "\n".join(lines)


def _override(out: str) -> str:
    """Quoted for Hydra and then for a shell, if the name needs it."""
    is_plain = shlex.quote(out) == out and not set(out) & set("=,")
    return shlex.quote("producer.scheduler=" + (out if is_plain else f'"{out}"'))
