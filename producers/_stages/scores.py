"""Stages that give each sample a score, for `select` to judge it by."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import Stage, UsageError, copy_batch, splitter_for
from gensocket.producers._encode.request import MAIN
from gensocket.producers._stages.common import field_of, with_field
from gensocket.producers._stages.model_labels import ModelLabels
from gensocket.producers._tensors import upload
from gensocket.producers.encode import Encode


def scored(source: Any, score: Any, model: Any, field: Any, labels: str, key: str) -> Stage:
    """`source`, with a float32 score for each sample under `key`."""
    if (score in ("confidence", "certainty", "output")) == (model is None):
        raise UsageError(
            "Set model to a classifier and score to confidence, certainty or output, or else score "
            "alone to a field or a function: {_target_: my_module.my_score, _partial_: true}."
        )
    if model is not None:
        return ModelScore(source, score, model, field, labels, key)
    function = score if callable(score) else partial(field_of, field=score, option="score")
    return Score(source, function, key)


class Score(Stage):
    """The function gets a copy of the batch, so that it cannot change what is served."""

    def __init__(self, source: Any, function: Callable[[Any], Any], key: str) -> None:
        super().__init__(source)
        self._function, self._key = function, key

    def transform(self, batch: Any) -> Any:
        count = splitter_for(self.source).count(batch)
        with torch.no_grad():
            scores = self._function(copy_batch(batch)) if count else []
        try:
            scores = torch.as_tensor(scores, dtype=torch.float32)
        except (TypeError, ValueError) as error:
            raise UsageError(f"score must return a number for each sample: {error}.") from None
        return _with_scores(batch, self._key, scores, count)


class ModelScore(Encode):
    """A score from a frozen model's logits."""

    def __init__(
        self, source: Any, score: str, model: Any, field: Any, labels: str, key: str
    ) -> None:
        super().__init__(source=source, model=model, field=field, output="logits", key=key)
        self._score, self._labels = score, ModelLabels(labels)

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        if self._score == "confidence":
            self._labels.settle(self.source.info().get("classes"), self._about.get("classes"))

    def transform(self, batch: Any) -> Any:
        with torch.no_grad():
            logits = self._encode(batch)[MAIN].float()
        if self._score == "output":
            scores = logits
        elif logits.ndim != 2 or logits.shape[1] < 2:
            raise UsageError(
                f"score={self._score} needs a logit for each class, but the model gave shape "
                f"{tuple(logits.shape)}. For a model that gives one number, set score=output."
            )
        elif self._score == "certainty":
            scores = logits.softmax(1).amax(1)
        else:
            labels = upload(self._labels.of(batch, logits.shape[1]), logits.device, torch.int64)
            scores = logits.softmax(1).gather(1, labels[:, None])
        return _with_scores(batch, self._key, scores, len(logits))

    def info(self) -> dict[str, Any]:
        return self.source.info()  # No `encoders`: a reader would take the score for logits.


def _with_scores(batch: Any, key: str, scores: Tensor, count: int) -> Any:
    if scores.shape not in ((count,), (count, 1)):
        raise UsageError(
            f"score must give one number for each of {count} samples, not shape "
            f"{tuple(scores.shape)}."
        )
    if isinstance(batch, Mapping) and key in batch:
        raise UsageError(f"The source already has {key!r}. Choose another key.")
    return with_field(batch, key, scores.detach().reshape(count))
