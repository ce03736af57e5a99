"""Passes of shared loaders are fresh, alike or changed exactly where plain ones would be."""

import random

import numpy as np
import pytest
import torch
from processes import parent
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, WeightedRandomSampler

import gensocket
from gensocket._share import facts


class Noisy(Dataset):
    """A sample is its index and a random number."""

    def __init__(self, rng=None):
        self.rng, self.stage = rng, 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index, int(self.rng.integers(2**40) if self.rng else torch.randint(2**40, ()))


class NoisyStream(IterableDataset):
    def __iter__(self):
        return ((index, random.getrandbits(40)) for index in torch.randperm(16).tolist())


def read(batches):
    order, draws = zip(*((a.tolist(), b.tolist()) for a, b in batches), strict=True)
    return str(order), str(draws)


def pattern(passes):
    """For the order and for the draws: the first pass that each one is like."""
    return [[column.index(one) for one in column] for column in zip(*passes, strict=True)]


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def weighted(generator):
    return {"sampler": WeightedRandomSampler(torch.ones(16), 16, generator=generator)}


KINDS = {
    "shuffled": lambda kept: DataLoader(Noisy(), 8, True),
    "workers": lambda kept: DataLoader(Noisy(), 8, True, num_workers=1),
    "seeded": lambda kept: DataLoader(Noisy(), 8, True, generator=seeded()),
    "seeded workers": lambda kept: DataLoader(Noisy(), 8, True, num_workers=1, generator=seeded()),
    "kept generator": lambda kept: DataLoader(Noisy(), 8, True, generator=kept),
    "weighted": lambda kept: DataLoader(Noisy(), 8, **weighted(None)),
    "weighted, seeded": lambda kept: DataLoader(Noisy(), 8, **weighted(seeded())),
    "weighted, kept": lambda kept: DataLoader(Noisy(), 8, **weighted(kept)),
    "iterable": lambda kept: DataLoader(NoisyStream(), 8),
}


def check(script, **options):
    expected = pattern(script(lambda loader, name: loader))
    assert pattern(script(lambda *given: gensocket.share(*given, **options))) == expected


@pytest.mark.parametrize(
    ("kind", "on_lag"), [*((kind, None) for kind in KINDS), ("shuffled", "wait")]
)
def test_a_loader_that_is_rebuilt_for_each_epoch(kind, on_lag, caplog):
    def script(share):
        kept, passes = seeded(), []
        for epoch in range(3):
            loader = share(KINDS[kind](kept), "train")
            passes.append(read(loader))
            if epoch:  # The first is still there when the second is made.
                del loader
        return passes

    check(script, on_lag=on_lag)
    assert kind == "seeded workers" or not caplog.records


@pytest.mark.parametrize("names", ["ab", "aa"])
@pytest.mark.parametrize("kind", ["workers", "seeded", "weighted"])
def test_two_loaders_side_by_side(kind, names):
    def script(share):
        pairs = list(zip(*(share(KINDS[kind](None), name) for name in names), strict=True))
        return [read(side) for side in zip(*pairs, strict=True)]

    check(script)


@pytest.mark.parametrize("own", [False, True])
def test_draws_go_on_when_the_dataset_changes(own):
    def script(share):
        data, passes = Noisy(np.random.default_rng(0) if own else None), []
        loader = share(DataLoader(data, 8, True), "train")
        for data.stage in range(3):
            passes.append(read(loader))
        return passes

    check(script)


@pytest.mark.parametrize("own", [False, True])
def test_reseeding_repeats_a_pass(own, caplog):
    def script(share):
        generator, passes = seeded() if own else None, []
        loader = share(DataLoader(Noisy(), 8, True, generator=generator), "train")
        for seed in (1, 2, 1, 3):
            (generator or torch).manual_seed(seed)
            passes.append(read(loader))
        return passes

    check(script)
    assert own or caplog.text.count("late_join=False") == 1


def test_a_change_in_mid_pass_is_reported_once(caplog):
    with gensocket.share(DataLoader(Noisy(), 8), "train") as loader:
        list(loader)
        assert not caplog.records
        for _ in range(2):
            for _ in loader:
                loader.dataset.stage += 1
    assert caplog.text.count("changed during a pass") == 1


@pytest.mark.parametrize(
    ("make", "label"),
    [
        (lambda: [0] * 100_000, 1),
        (lambda: [("a.jpg", np.int64(0))] * 100_000, ("a.jpg", np.int64(1))),
        (lambda: np.zeros(3_000_000), 1),
        (lambda: torch.zeros(100_000, 50), 1),
        (lambda: np.full(100_000, "cat"), "dog"),
        (lambda: np.full(100_000, "cat", object), "dog"),
    ],
)
def test_one_new_label_among_many_is_seen(make, label):
    labels = make()
    before = facts.look(labels, "labels").digest
    assert facts.look(make(), "labels").digest == before
    labels[1001] = label
    assert facts.look(labels, "labels").digest != before


def _folds(size):
    for fold in range(3):
        part = range(fold * size, (fold + 1) * size)
        loader = gensocket.share(DataLoader(Subset(range(99), part), size), "train")
        assert next(iter(loader)).tolist() == list(part)
        parent().send(fold)
        parent().receive()


def test_runs_in_different_folds_go_on_and_an_edited_script_is_refused(processes):
    first = processes.call(_folds, 4)
    assert first.receive() == 0
    first.send()
    assert first.receive() == 1
    with pytest.raises(gensocket.GensocketError, match="other data"):
        processes.call(_folds, 5).receive()
    second = processes.call(_folds, 4)
    assert second.receive() == 0
    for run, fold in ((first, 2), (second, 1), (second, 2)):
        run.send()
        assert run.receive() == fold
