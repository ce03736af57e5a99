"""What a model learns from a stream of images: their labels, or which way up they are."""

from typing import Any

import torch
from torch import nn

from gensocket._base.errors import UsageError
from gensocket._train.settings import Settings
from gensocket._train.task import Score, Sums, field_at, listed
from gensocket.producers._tensors import upload

_TURNS = 4


class ImageTask:
    def __init__(self, info: dict[str, Any], settings: Settings) -> None:
        wanted, num_classes = settings.task, settings.model.get("num_classes")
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
        self.name, self.fields = name, [image, label] if name == "classify" else [image]
        self.facts = dict.fromkeys(("in_channels", "in_chans"), shape[1])
        self.facts |= {"num_classes": count, "image_size": min(shape[2:])}
        self.facts["white"] = 255 if fields[image]["dtype"] == "uint8" else 1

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
        images = upload(field_at(batch, self.fields[0]), device)
        images = images / 255 if images.dtype == torch.uint8 else images.float()
        if self.name == "rotation":
            return _turned(images, first)
        labels = torch.as_tensor(field_at(batch, self.fields[1])).long()
        count = self.facts["num_classes"]
        # On a GPU the loss checks this, and looking would make the host wait at every step.
        if labels.is_cpu and ((labels < 0) | (labels >= count)).any():
            raise UsageError(
                f"A batch has labels from {labels.min()} to {labels.max()}, and the model has "
                f"{count} classes. Set model.num_classes to cover them."
            )
        return images, upload(labels, device)


def _turned(images: torch.Tensor, first: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each image's central square, given 0 to 3 quarter turns, and how many."""
    height, width = images.shape[2:]
    side = min(height, width)
    squares = images.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    # Drawn from the position in the stream, so that all the jobs of a sweep get the same.
    turns = torch.randint(_TURNS, (len(images),), generator=torch.Generator().manual_seed(first))
    turns, rows = upload(turns, images.device), torch.arange(len(images), device=images.device)
    return torch.stack([squares.rot90(n, (2, 3)) for n in range(_TURNS)])[turns, rows], turns
