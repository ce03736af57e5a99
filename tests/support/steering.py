"""Publishing to a served producer."""

import itertools

import gensocket


def published(producer, weights):
    """A batch from before `weights` are published, and the first that is made with them."""
    with gensocket.Server(producer, device="cpu"), gensocket.Consumer() as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        before = next(batches)
        assert loader.publish(weights) == 1
        after = next(batch for batch in itertools.islice(batches, 50) if batch["version"].any())
    assert set(before["version"].tolist()) == {0} and set(after["version"].tolist()) == {1}
    return before, after
