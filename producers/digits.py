"""Real images that need no download."""

from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import Dataset

from gensocket.kit import UsageError
from gensocket.producers._pixel_option import as_pixels, check_pixels

__all__ = ["Digits"]


class Digits(Dataset[dict[str, Any]]):
    """Scikit-learn's 8x8 handwritten digits. Every fifth image of each class is held out.

    A sample is a dict of `image` (float32, 1x8x8, in [0, 1]), `label` and `index`. With
    `pixels="uint8"` the 17 grey levels are spread over 0 to 255.
    """

    def __init__(self, split: str = "train", pixels: str = "float32") -> None:
        if split not in ("train", "test"):
            raise UsageError(f"The digits have split=train and split=test, not {split!r}.")
        digits = load_digits()
        held_out = np.zeros(len(digits.target), bool)
        for label in digits.target_names:
            held_out[np.flatnonzero(digits.target == label)[4::5]] = True
        chosen = held_out if split == "test" else ~held_out
        self.classes = [str(label) for label in digits.target_names]
        images = torch.from_numpy(digits.images[chosen, None] / 16).float()
        self._images = as_pixels(images, check_pixels(pixels))
        self._labels: list[int] = digits.target[chosen].tolist()

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        # A copy, because a transform may change the image in place.
        return {"image": self._images[index].clone(), "label": self._labels[index], "index": index}
