"""A served source is told each epoch, as a training loop would tell it."""

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    default_collate,
)

from gensocket import Consumer, ProducerError, Server
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.map import Map


class Told:
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch


class Stamps(Told):
    """Sample i is 100 * epoch + i."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 100 * self.epoch + index


class StampStream(Told, IterableDataset):
    def __iter__(self):
        return (100 * self.epoch + index for index in range(4))


class StampBatches(Told):
    def __iter__(self):
        return iter(torch.arange(4).view(2, 2) + 100 * self.epoch)


class AddStamp(Told):
    def __call__(self, sample):
        return 100 * self.epoch + sample


class StampCollate(Told):
    def __call__(self, samples):
        return 100 * self.epoch + default_collate(samples)


class OwnLoader(DataLoader):
    def set_epoch(self, epoch):
        self.collate_fn = lambda samples: 100 * epoch + default_collate(samples)


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def nested():
    return ConcatDataset([Subset(Stamps(), [0, 1]), Subset(Stamps(), [2, 3])])


def passes(source, count=3):
    with Server(source), Consumer() as loader:
        return [torch.cat(list(loader)).tolist() for _ in range(count)]


KEPT = {"num_workers": 1, "persistent_workers": True}
SOURCES = {
    "dataset": lambda: DataLoader(Stamps(), 2, shuffle=True),
    "wrapped datasets": lambda: DataLoader(nested(), 2),
    "iterable dataset": lambda: DataLoader(StampStream(), 2),
    "iterable": StampBatches,
    "loader": lambda: OwnLoader(range(4), 2),
    "workers": lambda: DataLoader(Stamps(), 2, num_workers=1),
    "persistent workers": lambda: DataLoader(nested(), 2, shuffle=True, **KEPT),
    "persistent, iterable": lambda: DataLoader(StampStream(), 2, **KEPT),
    "persistent collate": lambda: DataLoader(range(4), 2, collate_fn=StampCollate(), **KEPT),
    "wrapped loader": lambda: Prefetcher(DataLoader(Stamps(), 2, **KEPT)),
    "under a stage": lambda: Map(source=DataLoader(Stamps(), 2), function=torch.clone),
    "iterable under a stage": lambda: Map(source=StampBatches(), function=torch.clone),
    "producer": lambda: DatasetProducer(dataset=nested(), batch_size=2, num_workers=2),
    "producer's transform": lambda: DatasetProducer(
        dataset={0, 1, 2, 3}, batch_size=2, num_workers=2, transform=AddStamp()
    ),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_each_epoch_reaches_whatever_has_set_epoch(source):
    expected = [[100 * epoch + index for index in range(4)] for epoch in range(3)]
    assert [sorted(samples) for samples in passes(source())] == expected


@pytest.mark.parametrize("batched", [False, True])
def test_a_sampler_gives_the_orders_of_a_training_loop(batched):
    sampler = DistributedSampler(range(12), num_replicas=1, rank=0)
    expected = [sampler.set_epoch(epoch) or list(sampler) for epoch in range(3)]
    assert expected[0] != expected[1]
    options = {"sampler": sampler, "batch_size": 4}
    if batched:
        options = {"batch_sampler": BatchSampler(sampler, 4, False)}
    assert passes(DataLoader(range(12), **options)) == expected


class Draws(Told):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + torch.rand(())


def test_persistent_workers_keep_their_random_numbers():
    def loader():
        generator = torch.Generator().manual_seed(1)
        return DataLoader(Draws(), 2, True, generator=generator, **KEPT)

    alone = loader()
    expected = [torch.cat(list(alone)).tolist() for _ in range(3)]
    del alone
    assert passes(loader()) == expected


class Growing(Stamps):
    def __len__(self):
        return 4 + max(self.epoch, 0)


@pytest.mark.parametrize("serve", [DataLoader, lambda dataset: DatasetProducer(dataset=dataset)])
def test_a_length_that_follows_the_epoch_is_an_error(serve):
    with pytest.raises(ProducerError, match="Keep its length"):
        passes(serve(Growing()))


@pytest.mark.parametrize("on_lag", ["wait", "own_pace"])
def test_a_resume_goes_on_with_the_saved_epochs_order(on_lag, caplog):
    def loader():
        data = range(20)
        return DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data, 1, 0))

    with Server(loader()), Consumer(on_lag=on_lag) as first:
        list(first), list(first)
        state, expected = first.state_dict(), torch.cat(list(first))
    with Server(loader()), Consumer(on_lag=on_lag) as second:
        second.load_state_dict(state)
        assert torch.equal(torch.cat(list(second)), expected) and "resume" not in caplog.text
