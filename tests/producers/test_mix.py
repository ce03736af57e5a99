import collections
import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler
from toy_producers import Counting, Numbers, ReadsAhead, Skipping, column, first, running

from gensocket._base.errors import UsageError
from gensocket.producers._stages import mix_reader
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.replay import Replay
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer


def of_source(batches, number):
    pairs = zip(column(batches, "index"), column(batches, "source"), strict=True)
    return [index for index, source in pairs if source == number]


@pytest.mark.parametrize(
    "sources",
    [
        lambda: {"a": Shapes(size=20, batch_size=3), "b": Shapes()},
        lambda: {"a": Numbers(size=7), "b": Counting(size=9)},
        lambda: {"a": Skipping(size=11), "b": Numbers()},
        lambda: {"a": Mix(sources={"x": Numbers(), "y": Numbers(size=5)}), "b": Numbers()},
        lambda: {"a": Replay(source=Numbers()), "b": Numbers(size=5)},
    ],
)
def test_contract(sources):
    check_producer(lambda: Mix(sources=sources(), weights={"a": 2}, batch_size=16))


@pytest.mark.parametrize("weights", [(1, 3), (0.3, 0.7), (1 / 3, 2 / 3), (1, 99), (0.1234, 1)])
def test_every_batch_holds_the_ratio_and_no_sample_is_lost(weights):
    sources = {"a": Numbers(), "b": Numbers()}
    batches = first(Mix(sources=sources, weights=dict(zip("ab", weights, strict=True))), 30)
    for batch in batches:
        assert abs((batch["source"] == 0).sum() - 64 * weights[0] / sum(weights)) < 2
        assert batch["value"].flatten().tolist() == batch["index"].tolist()
    for number in (0, 1):
        served = of_source(batches, number)
        assert served == list(range(len(served)))


def test_every_other_sample_is_still_a_mix():
    batches = first(Mix(sources={"a": Numbers(), "b": Numbers()}), 10)
    assert 0.4 < torch.cat([batch["source"][::2] for batch in batches]).float().mean() < 0.6


def test_a_finite_source_runs_through_its_own_shuffled_epochs():
    batches = first(Mix(sources={"a": Numbers(size=25, shuffle=True), "b": Numbers()}), 3)
    served = of_source(batches, 0)
    epochs = [served[at : at + 25] for at in (0, 25, 50)]
    assert all(sorted(epoch) == list(range(25)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert set(column(batches, "epoch")) == {0, 1, 2, 3}


def test_a_sequential_source_that_reuses_its_memory():
    mix = Mix(sources={"a": Counting(size=9), "b": Numbers()}, batch_size=14)
    assert not mix.indexed
    assert of_source(first(mix, 3), 0) == [*range(9), *range(9), 0, 1, 2]


def test_sources_keep_their_read_ahead():
    source = ReadsAhead()
    with running(Mix(sources={"a": source, "b": Numbers()}, batch_size=8)) as batches:
        calls = source.calls
        list(itertools.islice(batches, 5))
        assert source.calls == calls + 1
        assert source.requested[-1][-1] >= 5 * 4 + 4
    assert source.open == 0


def test_two_copies_of_a_generator_differ():
    [batch] = first(Mix(sources={"a": Shapes(), "b": Shapes()}), 1)
    assert len(batch["image"].unique(dim=0)) == 64


def test_a_source_of_weight_zero_is_never_started():
    off = Numbers()
    mix = Mix(sources={"off": off, "on": Numbers()}, weights={"off": 0})
    assert set(column(first(mix, 1), "source")) == {1}
    assert not off.threads


def test_a_field_is_left_out_only_if_told():
    def mix(field, **options):
        other = Map(source=Numbers(), function=lambda batch: batch | {field: batch["value"]})
        rows = [{"value": torch.ones(1), "epoch": 0}] * 4
        return Mix(sources={"a": other, "b": DataLoader(rows, 2)}, **options)

    for field in ("mask", "source"):
        with pytest.raises(UsageError, match=rf"\['a'\].*drop=\[{field}\]"):
            first(mix(field), 1)
        [batch] = first(mix(field, drop=[field]), 1)
        assert list(batch) == ["value", "index", "epoch", "source"]
    assert of_source([batch], 0) == list(range(32)) and of_source([batch], 1) == [-1] * 32


@pytest.mark.parametrize("key", ["vocabulary", "sample_rate"])
def test_sources_must_mean_the_same_by_their_numbers(key):
    def mix(*values):
        sources = {name: Numbers() for name in "ab"}
        for source, value in zip(sources.values(), values, strict=True):
            source.info = {key: value}.copy
        return Mix(sources=sources)

    first(same := mix(1, 1), 1)
    assert same.info()[key] == 1
    with pytest.raises(UsageError, match=f"differ in {key}"):
        first(mix(1, 2), 1)


def test_tuples_gain_a_last_item():
    class Pairs(Numbers):
        def make(self, indices, epoch):
            return torch.tensor(indices), [str(index) for index in indices]

    [(numbers, names, source)] = first(Mix(sources={"a": Pairs(), "b": Pairs()}), 1)
    assert names == [str(number) for number in numbers.tolist()]
    assert collections.Counter(source.tolist()) == {0: 32, 1: 32}


def test_an_array_of_text_is_as_wide_whatever_was_read_before():
    names = Map(source=Numbers(), function=lambda b: np.array([*map(str, b["index"].tolist())]))
    with running(mix := Mix(sources={"a": names})):
        widths = [text.dtype for text, _ in mix.make_many([[1], [1000], [1]], 0)]
    assert widths == ["U1", "U4", "U1"]


def test_info_names_sources_and_classes_and_counts_skips():
    mix = Mix(sources={"a": Skipping(classes=["x", "y"]), "b": Numbers()})
    batches = first(mix, 2)
    assert (mix.info()["sources"], mix.info()["classes"]) == (["a", "b"], ["x", "y"])
    assert len(column(batches, "index")) + mix.info()["skipped"] == 128


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": {}}, "sources must map"),
        ({"sources": {"a": "shapes"}}, "producer@producer.sources.a=shapes"),
        ({"sources": {"a": Numbers()}, "weights": {"b": 1}}, r"weights names \['b'\]"),
        ({"sources": {"a": Numbers()}, "weights": {"a": -1}}, "weights.a must be"),
        ({"sources": {"a": Numbers()}, "weights": {"a": 0}}, "above 0"),
        ({"sources": {"a": Shapes(), "b": Shapes(resolution=8)}}, "'a' with 'b'.*'image'"),
        ({"sources": {"a": Shapes(), "b": Numbers()}}, r"drop=\[image,label,value,epoch\]"),
        ({"sources": {"a": Shapes()}, "drop": ["image", "label"]}, "no data field in common"),
        ({"sources": {"a": Shapes()}, "drop": "label"}, "must be a list"),
        ({"sources": {"a": Numbers()}, "labels": "by_name"}, "needs 'a' to have"),
        ({"sources": {"a": Numbers(classes=["x"]), "b": Numbers(classes=["y"])}}, "by_name"),
        ({"sources": {"a": Counting(size=0)}}, "no samples"),
        (
            {"sources": {"a": Numbers(classes=["x", "y"]), "b": Numbers(classes=["y", "x"])}},
            "Label 0 is 'x'",
        ),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        first(Mix(**options), 1)


@pytest.mark.parametrize("form", [dict, lambda fields: tuple(fields.values())])
@pytest.mark.parametrize(
    ("theirs", "labels", "classes", "numbers"),
    [
        ("xyz", None, "xyz", [-1, 0, 1]),
        ("", "as_is", "", [-1, 0, 1]),
        ("pq", "as_is", "", [-1, 0, 1]),
        ("px", "by_name", "xyp", [-1, 2, 0]),
    ],
)
def test_each_class_has_a_label_of_its_own(theirs, labels, classes, numbers, form):
    class Labelled(Numbers):
        def make(self, indices, epoch):
            return form({"index": torch.tensor(indices), "label": torch.tensor(indices) - 1})

    sources = {"a": Labelled(classes=["x", "y"]), "b": Labelled(classes=list(theirs))}
    [batch] = first(mix := Mix(sources=sources, labels=labels, batch_size=6), 1)
    _, label, source = batch.values() if form is dict else batch
    assert [label[source == n].tolist() for n in (0, 1)] == [[-1, 0, 1], numbers]
    assert mix.info().get("classes", []) == list(classes)
    assert mix.info()["source_info"]["a"]["classes"] == ["x", "y"]
    with pytest.raises(UsageError, match="labels=as_is") if labels else contextlib.nullcontext():
        first(Mix(sources=sources), 1)


class Jittered:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"value": index + torch.rand(())}


def test_a_loader_smaller_than_its_share_draws_each_epoch_once(monkeypatch):
    def loader():
        generator = torch.Generator().manual_seed(1)
        return DataLoader(Jittered(), 3, shuffle=True, generator=generator, num_workers=1)

    alone = loader()
    expected = [value for _ in range(6) for value in column(alone, "value")]
    draws, shuffle = [], RandomSampler.__iter__
    monkeypatch.setattr(RandomSampler, "__iter__", lambda self: draws.append(1) or shuffle(self))
    served = first(Mix(sources={"a": loader()}, batch_size=6), 3)
    assert column(served, "value") == expected
    assert len(draws) <= 8  # The mix plans one batch, or two epochs, ahead.


class Recycling(Numbers):
    """Makes every batch in the same memory."""

    memory = torch.empty(64, 1)

    def make(self, indices, epoch):
        batch = super().make(indices, epoch)
        return {**batch, "value": self.memory[: len(indices)].copy_(batch["value"])}


def shuffled_loader(**options):
    rows = [{"value": torch.tensor([float(n)]), "index": n, "epoch": 0} for n in range(11)]
    return DataLoader(rows, 3, shuffle=True, **options)


def noisy(batch):
    return {**batch, "value": torch.rand_like(batch["value"])}


@pytest.mark.parametrize(
    "source",
    [
        lambda: ReadsAhead(size=11, shuffle=True),
        lambda: Recycling(size=7, shuffle=True),
        lambda: Skipping(size=11, shuffle=True),
        lambda: Map(source=Numbers(size=9, shuffle=True), function=noisy),
        lambda: Mix(sources={"x": Numbers(size=5, shuffle=True), "y": ReadsAhead()}, batch_size=3),
        shuffled_loader,
    ],
)
def test_several_iterators_at_once_in_any_order_and_epoch_give_the_same_batches(source):
    def mix():
        return Mix(sources={"a": source(), "b": Numbers(size=13, shuffle=True)}, batch_size=8)

    def plain(batch):
        return {key: value.tolist() for key, value in batch.items()}

    expected, chance, shared = list(map(plain, first(mix(), 20))), random.Random(0), mix()

    def reader(epoch):
        numbers = [chance.randrange(20) for _ in range(4)] * 2 + list(range(chance.randrange(20)))
        requests = (list(range(8 * number, 8 * number + 8)) for number in numbers)
        with contextlib.closing(shared.make_many(requests, epoch)) as batches:
            for number, batch in zip(numbers, batches, strict=True):
                assert plain(batch) == expected[number]
                yield True

    with running(shared):
        readers = [reader(epoch) for epoch in (0, 0, 3)]
        for _ in range(100):
            at = chance.randrange(3)
            if not next(readers[at], False) or chance.random() < 0.1:
                readers[at].close()
                readers[at] = reader(chance.randrange(3))
        for one in readers:
            one.close()


def test_readers_far_apart_shuffle_a_source_once_each(monkeypatch):
    mix, drawn, draw = (
        Mix(sources={"a": Numbers(size=100, shuffle=True)}),
        [],
        mix_reader.epoch_requests,
    )
    monkeypatch.setattr(mix_reader, "epoch_requests", lambda *a: drawn.append(a[2]) or draw(*a))
    with running(mix):
        readers = [mix.make_many([[n] for n in range(at, at + 20)], 0) for at in (0, 300, 700)]
        assert len(list(zip(*readers, strict=True))) == 20
    assert drawn == [0, 3, 7]
