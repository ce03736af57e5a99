"""Your own Hydra app. The jobs of a sweep start one producer between them.

python examples/hydra_app/app.py -m lr=0.01,0.003,0.001 hydra.launcher.n_jobs=3
"""

import hydra
import torch
from omegaconf import DictConfig
from torch import nn

import gensocket


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    loader = gensocket.share(cfg.producer, steps_per_epoch=cfg.steps, device="cpu")

    torch.manual_seed(0)
    head = nn.LazyLinear(len(loader.info["classes"]))
    model = nn.Sequential(
        nn.LazyConv2d(16, 5), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), head
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=cfg.lr)
    for batch in loader:
        loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"lr {cfg.lr}: loss {loss.item():.3f} on the batch of sample {batch['index'][0]}")
    return loss.item()


if __name__ == "__main__":
    main()
