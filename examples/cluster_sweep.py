"""A Ray Tune sweep whose trials run anywhere on a cluster, and all read one stream.

    python -m gensocket producer=shapes cluster=ray cluster.address=auto min_consumers=4
    python examples/cluster_sweep.py --rates 3e-4 1e-3 3e-3 1e-2

It needs `pip install "ray[tune]"`.
"""

import argparse
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune

import gensocket


def train(config: dict[str, Any]) -> None:
    """One trial. Nothing in it knows which machine it is on, or where batches come from."""
    torch.manual_seed(0)
    with gensocket.Consumer(config["stream"], steps_per_epoch=config["steps"]) as loader:
        model = torch.nn.Sequential(
            torch.nn.LazyConv2d(16, 5, stride=2),
            torch.nn.ReLU(),
            torch.nn.Conv2d(16, 32, 3, stride=2),
            torch.nn.ReLU(),
            torch.nn.AdaptiveMaxPool2d(1),
            torch.nn.Flatten(),
            torch.nn.Linear(32, len(loader.info["classes"])),
        )
        model(torch.zeros(loader.info["fields"]["image"]["shape"]))
        optimizer = torch.optim.Adam(model.parameters(), config["rate"])
        losses, indices = [], []
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(
                model(batch["image"].cpu()), batch["label"].cpu()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            indices += batch["index"].tolist()
    last = losses[-10:]
    node = ray.get_runtime_context().get_node_id()[:8]
    tune.report({"loss": sum(last) / len(last), "read": f"{indices[0]}..{indices[-1]}", "on": node})


def main() -> None:
    parser = argparse.ArgumentParser(description="Sweep the learning rate across a Ray cluster.")
    parser.add_argument("--address", default="auto", help="the Ray cluster")
    parser.add_argument("--stream", default="default", help="a stream with images and labels")
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3, 1e-2])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--cpus", type=float, default=1, help="reserved for each trial")
    parser.add_argument("--results", type=Path, default=Path("outputs"), help="Tune's folder")
    arguments = parser.parse_args()

    ray.init(arguments.address)
    space = {
        "rate": tune.grid_search(arguments.rates),
        "stream": arguments.stream,
        "steps": arguments.steps,
    }
    results = tune.Tuner(
        tune.with_resources(train, {"cpu": arguments.cpus}),
        param_space=space,
        run_config=tune.RunConfig(storage_path=str(arguments.results.absolute()), verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]
    for result in sorted(results, key=lambda result: result.metrics["loss"]):
        metrics = result.metrics
        print(
            f"rate {result.config['rate']:g}: loss {metrics['loss']:.3f}, "
            f"samples {metrics['read']}, node {metrics['on']}"
        )


if __name__ == "__main__":
    main()
