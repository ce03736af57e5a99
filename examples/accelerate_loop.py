"""Accelerate. The consumer picks the device and the rank's share itself, so it is not prepared.

python -m gensocket producer=dataset
python examples/accelerate_loop.py    # or: accelerate launch examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from torch import nn

import gensocket


def main(epochs: int = 5, accumulation: int = 1) -> nn.Module:
    accelerator = Accelerator(gradient_accumulation_steps=accumulation)
    loader = gensocket.Consumer("default", device=accelerator.device, shard="auto")

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))
    for epoch in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
    return accelerator.unwrap_model(model)


if __name__ == "__main__":
    main()
