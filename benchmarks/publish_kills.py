"""Kill trainers in the middle of `publish`, and check that no weights are torn and no one hangs."""

import argparse
import itertools
import random
import time
from collections import Counter
from typing import Any

import torch
from torch import nn

import gensocket
from benchmarks.processes import CONTEXT, DEADLINE, started
from benchmarks.publish import layers
from gensocket.kit import Learner

_NAME = "publish-kills"


@torch.no_grad()
def _fill(model: nn.Module, version: int) -> nn.Module:
    for weight in model.parameters():
        weight.fill_(version)
    return model


class Range(gensocket.Producer):
    """The least and the greatest of the learner's weights, which should all be its version."""

    def __init__(self) -> None:
        self.learner = Learner(_fill(layers(8, 512), 0), max_staleness=2)

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        weights = nn.utils.parameters_to_vector(self.learner.latest().parameters())
        return self.learner.stamp({"range": torch.stack(weights.aminmax())[None]})


def _serve() -> None:
    gensocket.serve(Range(), _NAME, device="cpu")


def _publish(is_inside: Any) -> None:
    torch.set_num_threads(1)
    model = layers(8, 512)
    with gensocket.Consumer(_NAME) as loader:
        for version in itertools.count(1):
            _fill(model, version)
            is_inside.value = True
            loader.publish(model)
            is_inside.value = False


def run(kills: int, seed: int = 0) -> Counter[str]:
    """Another trainer reads on until it has had a publisher's weights, and then until they go."""
    counts, draws = Counter(torn=0), random.Random(seed)
    with started(_serve), gensocket.Consumer(_NAME, connect_timeout=DEADLINE) as loader:
        batches = iter(loader)

        def read(until_published: bool, seconds: float = 0) -> None:
            began = time.monotonic()
            for batch in batches:
                counts["batches"] += 1
                counts["torn"] += bool((batch["range"] != batch["version"]).any())
                waited = time.monotonic() - began
                if bool(batch["version"]) == until_published and waited >= seconds:
                    return
                if waited > DEADLINE:
                    raise SystemExit("The stream does not follow its publishers.")

        while counts["kills inside publish"] < kills:
            is_inside = CONTEXT.RawValue("b")
            publisher = CONTEXT.Process(target=_publish, args=(is_inside,), daemon=True)
            publisher.start()
            read(until_published=True)
            read(until_published=True, seconds=draws.uniform(0, 0.05))
            publisher.kill()
            publisher.join(DEADLINE)
            counts["kills"] += 1
            counts["kills inside publish"] += is_inside.value
            read(until_published=False)
    return counts


def _main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish_kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="inside publish (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="for the kills' moments (default: 0)")
    options = parser.parse_args()
    counts = run(options.kills, options.seed)
    for what, count in counts.items():
        print(f"{what}: {count}")
    raise SystemExit(counts["torn"] > 0)


if __name__ == "__main__":
    _main()
