"""The Hugging Face `Trainer`, which would batch a `train_dataset` again, so it is given a loader.

python -m gensocket producer=dataset
python examples/huggingface_trainer.py
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

import gensocket


class StreamTrainer(transformers.Trainer):
    def get_train_dataloader(self) -> gensocket.Consumer:
        return gensocket.Consumer("default", batch_size=self.args.per_device_train_batch_size)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Iterator[Any]:
        return itertools.islice(dataloader, num_batches, None)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    # The Trainer passes each of the batch's fields by name.
    def forward(self, image: torch.Tensor, label: torch.Tensor, index: torch.Tensor) -> Any:
        return {"loss": nn.functional.cross_entropy(self.net(image), label)}


def main(checkpoint: str | None = None, **options: Any) -> transformers.Trainer:
    arguments = transformers.TrainingArguments(
        **{"output_dir": "outputs/huggingface", "num_train_epochs": 5, **options},
        per_device_train_batch_size=32,
        gradient_accumulation_steps=2,
        learning_rate=0.02,
        report_to="none",
    )
    trainer = StreamTrainer(Classifier(), arguments)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


if __name__ == "__main__":
    main()
