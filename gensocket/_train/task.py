"""What a model learns from a stream of images: their labels, or which way up they are."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gensocket._base.errors import UsageError
from gensocket._train.objective import Score, Sums, field_at, listed
from gensocket.producers._tensors import upload

_TURNS = 4


@dataclass(frozen=True)
class Task:
    name: str
    """`classify` or `rotation`."""
    image: str
    label: str
    """With `image`: the batch's fields, as `info["fields"]` names them."""
    num_classes: int
    channels: int
    side: int

    @classmethod
    def choose(cls, wanted: str, info: dict[str, Any], num_classes: int | None) -> "Task":
        fields, stream = info["fields"], info["name"]
        image = next((key for key in ("image", "latent", "0", "") if key in fields), None)
        if image is None or len(shape := fields[image]["shape"]) != 4:
            raise UsageError(
                f"task={wanted} needs images (N x C x H x W), as `image` or first in a tuple, and "
                f"{listed(info)}. For a model's outputs, set task=distill or task=sae. For other "
                "data, use gensocket.share in a trainer of your own."
            )
        label = "1" if image == "0" else "label"
        field = fields.get(label)
        labelled = field is not None and len(field["shape"]) == 1 and "int" in field["dtype"]
        name = wanted if wanted != "auto" else "classify" if labelled else "rotation"
        if name == "classify" and not labelled:
            raise UsageError(f"Stream {stream!r} has no whole-number labels. Use task=rotation.")
        if name == "rotation" and num_classes not in (None, _TURNS):
            raise UsageError(f"task=rotation has {_TURNS} classes. Leave model.num_classes out.")
        count = num_classes or (_TURNS if name == "rotation" else len(info["classes"] or ()))
        if not count:
            raise UsageError(
                f"Stream {stream!r} has labels but does not list its classes. "
                "Say how many there are with model.num_classes=..."
            )
        if count == 1:
            raise UsageError(
                f"Stream {stream!r} has one class, so every answer is right. Use task=rotation."
            )
        return cls(name, image, label, count, shape[1], min(shape[2:]))

    @property
    def sizes(self) -> dict[str, int]:
        channels = dict.fromkeys(("in_channels", "in_chans"), self.channels)
        return {"num_classes": self.num_classes, "image_size": self.side, **channels}

    def score(self, model: nn.Module, batch: Any, device: torch.device, first: int) -> Score | None:
        inputs, answers = self.pose(batch, device, first)
        if not (count := len(answers)):
            return None
        logits = model(inputs)
        loss, right = nn.functional.cross_entropy(logits, answers), logits.argmax(1) == answers
        sums = {"loss": loss.detach() * count, "right": right.sum()}
        return Score(loss, count, sums | {"count": torch.tensor(count)})

    def figures(self, sums: Sums) -> dict[str, torch.Tensor]:
        return {"loss": sums["loss"] / sums["count"], "accuracy": sums["right"] / sums["count"]}

    def pose(self, batch: Any, device: torch.device, first: int) -> tuple[torch.Tensor, ...]:
        """The model's inputs and their right answers. `first` counts the samples before these."""
        images = upload(field_at(batch, self.image), device)
        images = images / 255 if images.dtype == torch.uint8 else images.float()
        if self.name == "rotation":
            return _turned(images, first)
        labels = torch.as_tensor(field_at(batch, self.label)).long()
        # On a GPU the loss checks this, and looking would make the host wait at every step.
        if labels.is_cpu and ((labels < 0) | (labels >= self.num_classes)).any():
            raise UsageError(
                f"A batch has labels from {labels.min()} to {labels.max()}, and the model has "
                f"{self.num_classes} classes. Set model.num_classes to cover them."
            )
        return images, upload(labels, device)


def _turned(images: torch.Tensor, first: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each image's central square, given 0 to 3 quarter turns, and how many."""
    height, width = images.shape[2:]
    side = min(height, width)
    squares = images.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    # Drawn from the position in the stream, so that all the jobs of a sweep get the same.
    turns = torch.randint(_TURNS, (len(images),), generator=torch.Generator().manual_seed(first))
    turned = torch.empty_like(squares)
    by_turns = upload(turns.argsort(), images.device)
    for count, rows in enumerate(by_turns.split(turns.bincount(minlength=_TURNS).tolist())):
        turned[rows] = squares[rows].rot90(count, (2, 3))
    return turned, upload(turns, images.device)
