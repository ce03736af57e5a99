"""How many generated digits a classifier needs, with and without steering their generator.

    python -m benchmarks.steering

A small UNet learns scikit-learn's training digits, and `class_diffusion` serves it. In the closed
loop, a trainer learns from all that it has been served, and publishes after each batch. For each
budget, both loops then train a new classifier on their first so many samples, by one recipe.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor, nn

import gensocket
from benchmarks import report
from examples.digits_from_diffusion import build_classifier, load, train_generator
from gensocket.producers.class_diffusion import ClassDiffusion

OPEN, GUIDED, CLOSED = "open loop", "open loop, guidance=1.5", "closed loop, guidance=1.5"
OPTIONS: dict[str, dict[str, Any]] = {
    OPEN: {"batch_size": 100},
    GUIDED: {"batch_size": 100, "guidance": 1.5},
    CLOSED: {"batch_size": 10, "guidance": 1.5, "max_staleness": 0},
}
_DOUBLING = (100, 200, 400, 800, 1600, 3200)
BUDGETS = {OPEN: _DOUBLING, GUIDED: _DOUBLING, CLOSED: _DOUBLING[:-1]}
GENERATOR_STEPS, STEPS_A_BATCH = 1400, 20


class Counted(ClassDiffusion):
    """Counts what it makes, which would include a stale batch that is made again."""

    made = 0

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        self.made += len(indices)
        return super().make(indices, epoch)


def step(model: nn.Module, optimizer: Any, images: Tensor, labels: Tensor) -> None:
    rows = torch.randint(len(images), (64,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[rows]), labels[rows], label_smoothing=0.1).backward()
    optimizer.step()


def collect(generator: Path, loop: str, seed: int) -> tuple[Tensor, Tensor, float]:
    """The largest budget's images and labels, and the CPU-seconds that each took."""
    model, count = build_classifier("MLP"), BUDGETS[loop][-1]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    steering, size = loop == CLOSED, OPTIONS[loop]["batch_size"]
    learner = model if steering else None
    producer = Counted(model=generator, null_label=10, learner=learner, **OPTIONS[loop])
    images, labels = torch.empty(0, 1, 8, 8), torch.empty(0, dtype=torch.int64)
    with gensocket.Server(producer, seed=seed, device="cpu"), gensocket.Consumer() as loader:
        began = time.process_time()
        for batch in itertools.islice(loader, count // size):
            images, labels = (
                torch.cat([images, batch["image"]]),
                torch.cat([labels, batch["label"]]),
            )
            if steering:
                for _ in range(STEPS_A_BATCH):
                    step(model, optimizer, images, labels)
                loader.publish(model)
        seconds = time.process_time() - began
    if steering and producer.made > count + 2 * size:  # More than the end's read-ahead.
        raise RuntimeError(f"{producer.made} samples were made for a budget of {count}.")
    return images, labels, seconds / count


def accuracy(images: Tensor, labels: Tensor) -> float:
    """A new classifier's, in percent of the real held-out digits."""
    model, steps = build_classifier("MLP"), max(400, len(images) // 2)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        step(model, optimizer, images, labels)
        schedule.step()
    real, right = load("test")
    return 100 * (model(real).argmax(1) == right).float().mean().item()


def best_open(scores: dict[str, np.ndarray], budget: int) -> tuple[float, str]:
    """The accuracy of the better open loop, and its name."""
    return max((scores[loop].mean(0)[_DOUBLING.index(budget)], loop) for loop in (OPEN, GUIDED))


def needed(target: float, means: np.ndarray) -> float | None:
    """Where the closed loop's curve first reaches `target`, between its budgets on a log scale."""
    if means.max() < target:
        return None
    end = int((means >= target).argmax()) + 1
    between = slice(max(end - 2, 0), end)
    return float(2 ** np.interp(target, means[between], np.log2(BUDGETS[CLOSED][between])))


def plot(scores: dict[str, np.ndarray], costs: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.2, 3), layout="constrained")
    samples, seconds = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for loop, colour in ((CLOSED, "#2166ac"), (OPEN, "#57606a"), (GUIDED, "#b0b7c0")):
        budgets, mean = np.array(BUDGETS[loop]), scores[loop].mean(0)
        error = scores[loop].std(0, ddof=1) / len(scores[loop]) ** 0.5
        for panel, places in ((samples, budgets), (seconds, budgets * costs[loop])):
            panel.plot(places, mean, "o-", color=colour, label=loop, markersize=4)
            panel.fill_between(places, mean - error, mean + error, color=colour, alpha=0.15, lw=0)
    for budget in _DOUBLING[2:]:
        target, _ = best_open(scores, budget)
        if fewer := needed(target, scores[CLOSED].mean(0)):
            samples.annotate("", (fewer, target), (budget, target), arrowprops={"arrowstyle": "->"})
            words = f"{budget / fewer:.1f}×"
            samples.text(0.9 * fewer, target, words, ha="right", va="bottom", fontsize=9)
    for panel, label in ((samples, "Generated samples"), (seconds, "CPU-seconds to collect them")):
        panel.set(xscale="log", xlabel=label)
        panel.spines[["top", "right"]].set_visible(False)
        panel.minorticks_off()
        panel.xaxis.set_major_formatter("{x:g}")
    samples.set_title("Arrows: times fewer samples for the same accuracy", loc="left", fontsize=9)
    samples.set_xticks(BUDGETS[OPEN])
    samples.set_ylabel("Accuracy on real digits (%)")
    samples.legend(loc="lower right", frameon=False, fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def table(scores: dict[str, np.ndarray], costs: dict[str, float]) -> str:
    lines = [
        "| Open loop's samples | Accuracy | Closed loop's | Fewer by | CPU-seconds of each |",
        "|---|---|---|---|---|",
    ]
    for budget in _DOUBLING[1:]:
        target, loop = best_open(scores, budget)
        cells = [f"{budget:,}", f"{target:.1f}%", f"over {BUDGETS[CLOSED][-1]:,}", "", ""]
        if fewer := needed(target, scores[CLOSED].mean(0)):
            seconds = f"{budget * costs[loop]:.1f} and {fewer * costs[CLOSED]:.1f}"
            cells[2:] = f"{fewer:,.0f}", f"**{budget / fewer:.1f}×**", seconds
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.steering", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0, help="of five, and the generator's")
    parser.add_argument("--docs", action="store_true", help="write to docs/, not outputs/")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    diffusers.utils.logging.disable_progress_bar()
    scores, costs = {}, {}
    with tempfile.TemporaryDirectory() as os.environ["GENSOCKET_DIR"]:
        generator = Path(os.environ["GENSOCKET_DIR"], "generator")
        train_generator(generator, GENERATOR_STEPS, arguments.first_seed, unlabelled=10)
        for loop, budgets in BUDGETS.items():
            rows, seconds = [], []
            for seed in range(arguments.first_seed, arguments.first_seed + 5):
                torch.manual_seed(seed)
                images, labels, each = collect(generator, loop, seed)
                rows.append([accuracy(images[:count], labels[:count]) for count in budgets])
                seconds.append(each)
            scores[loop], costs[loop] = np.array(rows), float(np.median(seconds))
            means = zip(budgets, scores[loop].mean(0), strict=True)
            print(f"{loop}:", ", ".join(f"{one:.1f}% from {n}" for n, one in means), flush=True)
    print(text := table(scores, costs))
    print(f"\nTook {time.process_time():.0f} CPU-seconds on {report.hardware()}.")
    folder = report.PAGE.parent if arguments.docs else Path("outputs/benchmarks")
    plot(scores, costs, folder / "plots/steering.png")
    if arguments.docs:
        report.PAGE.write_text(report.replace_section(report.PAGE.read_text(), "steering", text))


if __name__ == "__main__":
    main()
