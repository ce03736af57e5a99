"""Publishing to a producer."""

import torch

from gensocket._source.learner import Weights, follow
from gensocket.kit import epoch_batches


def published(producer, weights):
    """A batch from before `weights` are published, and the first that is made with them."""
    producer.setup(torch.device("cpu"), 0)
    follow(producer, newest := {})
    before = next(epoch_batches(producer, 0, 0))
    newest[1] = Weights(1, 1, weights if isinstance(weights, dict) else weights.state_dict())
    after = next(epoch_batches(producer, 0, 1))
    assert set(before["version"].tolist()) == {0} and set(after["version"].tolist()) == {1}
    return before, after
