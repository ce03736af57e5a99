"""A plain PyTorch loop. Only the line that made the DataLoader has changed.

python -m gensocket producer=dataset
python examples/plain_pytorch.py
"""

import torch
from torch import nn

import gensocket


def main(epochs: int = 5) -> nn.Module:
    loader = gensocket.Consumer("default")  # Was: DataLoader(digits, batch_size=64, shuffle=True)

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        right = seen = 0
        for batch in loader:
            logits = model(batch["image"])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, batch["label"]).backward()
            optimizer.step()
            right += (logits.argmax(1) == batch["label"]).sum().item()
            seen += len(logits)
        print(f"epoch {epoch}: {seen} samples, training accuracy {right / seen:.1%}")
    return model


if __name__ == "__main__":
    main()
