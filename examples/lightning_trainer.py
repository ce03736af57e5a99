"""Lightning's `Trainer.fit`, with a stream for training and one for validation.

python -m gensocket producer=dataset
python -m gensocket producer=dataset producer.split=test name=val
python examples/lightning_trainer.py
"""

from typing import Any

import lightning
import torch
from torch import nn

import gensocket


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        right = self.net(batch["image"]).argmax(1) == batch["label"]
        self.log("accuracy", right.float().mean(), prog_bar=True, batch_size=len(right))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(checkpoint: str | None = None, max_epochs: int = 5, **options: Any) -> lightning.Trainer:
    trainer = lightning.Trainer(max_epochs=max_epochs, devices=1, **options)
    # At its own pace, a trainer that is not validating holds up no one who is.
    with (
        gensocket.Consumer("default") as train,
        gensocket.Consumer("val", on_lag="own_pace") as val,
    ):
        if checkpoint:  # Lightning restores a loader by itself only in the middle of an epoch.
            saved = torch.load(checkpoint, "cpu")["loops"]["fit_loop"]["state_dict"]
            train.load_state_dict(saved["combined_loader"][0])
        trainer.fit(Classifier(), train, val, ckpt_path=checkpoint)
    return trainer


if __name__ == "__main__":
    print(f"held-out accuracy {main().callback_metrics['accuracy']:.1%}")
