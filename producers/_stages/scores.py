"""Stages that give each sample a score, for `select` to judge it by."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gensocket.kit import Stage, UsageError, copy_batch, map_leaves, splitter_for
from gensocket.producers._encode.request import MAIN
from gensocket.producers._learner import entropy, logits_of
from gensocket.producers._stages.common import field_of, with_field
from gensocket.producers._stages.model_labels import ModelLabels, labels_of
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
    def __init__(self, source: Any, function: Callable[[Any], Any], key: str) -> None:
        super().__init__(source)
        self._function, self._key = function, key

    def transform(self, batch: Any) -> Any:
        return with_scores(batch, self._function, self._key, splitter_for(self.source).count(batch))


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


def learner_score(score: Any, field: Any, learner: Any, device: torch.device, batch: Any) -> Any:
    """A function's score, or a classifier's loss or entropy, or a language model's mean of them."""
    batch = map_leaves(lambda one: upload(one, device) if torch.is_tensor(one) else one, batch)
    if callable(score):
        return score(batch, learner)
    if field == "image" and field not in batch and "input_ids" in batch:
        field = "input_ids"
    inputs = field_of(batch, field)
    masks = {key: batch[key] for key in ["attention_mask"] if key in batch and field == "input_ids"}
    logits = logits_of(learner, inputs, **masks)

    def measure(logits: Tensor, targets: Any) -> Tensor:
        if score == "entropy":
            return entropy(logits.float())
        return cross_entropy(logits.float(), upload(targets, device), reduction="none")

    if logits.ndim == 2:
        labelled = {"label": batch.get("labels"), **batch}
        return measure(logits, score == "loss" and labels_of(labelled, logits.shape[1]))
    if logits.shape[:-1] != inputs.shape or not getattr(learner, "can_generate", lambda: True)():
        raise UsageError(
            f"score={score} is for a classifier or a causal language model. For this learner, set "
            "score to a function of the batch and the learner."
        )
    real = masks.get("attention_mask", torch.ones_like(inputs)).bool()
    targets = batch.get("labels", inputs)[:, 1:].long()
    counted = real[:, :-1] & real[:, 1:] & (targets >= 0)
    # Row by row, since a batch's logits in float32 can take gigabytes.
    each = list(map(measure, logits[:, :-1], targets.clamp(min=0)))
    return torch.stack(each).where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)


def with_scores(batch: Any, function: Callable[[Any], Any], key: str, count: int) -> Any:
    """The function gets a copy of the batch, so that it cannot change what is served."""
    with torch.no_grad():
        scores = function(copy_batch(batch)) if count else []
    try:
        scores = torch.as_tensor(scores, dtype=torch.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"score must return a number for each sample: {error}.") from None
    return _with_scores(batch, key, scores, count)


def _with_scores(batch: Any, key: str, scores: Tensor, count: int) -> Any:
    if scores.shape not in ((count,), (count, 1)):
        raise UsageError(
            f"score must give one number for each of {count} samples, not shape "
            f"{tuple(scores.shape)}."
        )
    if isinstance(batch, Mapping) and key in batch:
        raise UsageError(f"The source already has {key!r}. Choose another key.")
    return with_field(batch, key, scores.detach().reshape(count))
