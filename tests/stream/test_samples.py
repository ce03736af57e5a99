"""What a sample is: a batch is cut rightly or refused."""

import random

import pytest
import torch
from sources import declared, in_thread, take
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, default_collate

import gensocket
from gensocket import Consumer, PerSample, Server, kit
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.replay import Replay


def random_sample(rng, depth=0):
    """A function from a sample's number to its value. Small sizes make many batches square."""
    form = rng.choice(["tensor", "tensor", "number", "text", "list", "dict"][: 6 - 2 * (depth > 1)])
    salt, shape = rng.randrange(1000), [rng.randint(1, 3) for _ in range(rng.randint(0, 2))]
    if form == "tensor":
        return lambda n: torch.arange(torch.Size(shape).numel()).view(shape) + 1000 * n + salt
    if form in ("number", "text"):
        return lambda n: 1000 * n + salt if form == "number" else f"{n}/{salt}"
    parts = [random_sample(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    if form == "dict":
        return lambda n: {f"key{at}": part(n) for at, part in enumerate(parts)}
    return lambda n: [part(n) for part in parts]


def random_collate(rng, depth=0):
    form = rng.choice(["stacked", "loose", "tuple", "dict"][: 4 - 2 * (depth > 1)])
    if form in ("stacked", "loose"):
        sample = random_sample(rng, 2 if form == "stacked" else 0)
        gather = default_collate if form == "stacked" else PerSample
        return lambda numbers: gather([sample(n) for n in numbers])
    parts = [random_collate(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    if form == "dict":
        return lambda numbers: {f"key{at}": part(numbers) for at, part in enumerate(parts)}
    return lambda numbers: tuple(part(numbers) for part in parts)


def recut(collate, size, hint, collate_fn=None):
    """Two batches joined, then cut."""
    splitter = kit.Splitter(collate_fn=collate_fn)
    parts = [splitter.split(collate(range(start, start + size)), hint) for start in (0, size)]
    return repr(kit.Samples.join(parts).take(slice(1, None)).batch())


@pytest.mark.parametrize("counted", [True, False])
def test_random_declared_structures_are_cut(counted):
    for seed in range(300):
        rng = random.Random(seed)
        collate, size = random_collate(rng), rng.randint(1, 4)
        got = recut(collate, size, size if counted else None)
        assert got == repr(collate(range(1, 2 * size))), seed


@pytest.mark.parametrize("hint", [None, 8])
@pytest.mark.parametrize("item", [torch.zeros(3, 2, 2), [1, 2, 3], {"boxes": torch.zeros(3, 4)}])
def test_loose_samples_are_not_taken_for_fields(item, hint):
    with pytest.raises(kit.UsageError, match="PerSample"):
        kit.Splitter().split({"loose": [item] * 8}, hint)


def test_lists_of_plain_values_are_cut_with_the_rest():
    batch = {"x": torch.arange(2), "meta": [{"id": 0}, {"id": 1}], "name": (None, "b"), "none": []}
    got = kit.Splitter().split(batch).take([1]).batch()
    assert repr(got) == repr(
        {"x": torch.tensor([1]), "meta": [{"id": 1}], "name": ("b",), "none": []}
    )


def test_whatever_the_default_collate_makes_is_cut():
    for seed in range(300):
        rng = random.Random(seed)
        sample, size = random_sample(rng), rng.randint(1, 4)

        def collate(numbers, sample=sample):
            return default_collate([sample(n) for n in numbers])

        for hint in (size, None):
            got = recut(collate, size, hint, default_collate)
            assert got == repr(collate(range(1, 2 * size))), seed


def rgb(numbers):
    return PerSample(torch.full((3, 1, 1), n) for n in numbers)


VIEWS = [[torch.tensor([n, n]), torch.tensor([-n, -n])] for n in range(12)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            lambda: declared(DataLoader(range(12), 3, collate_fn=rgb)),
            DataLoader(range(12), 4, collate_fn=rgb),
        ),
        (
            lambda: DataLoader(VIEWS, 2, collate_fn=PerSample),
            DataLoader(VIEWS, 4, collate_fn=PerSample),
        ),
        (lambda: DatasetProducer(dataset=VIEWS, batch_size=2, shuffle=False), DataLoader(VIEWS, 4)),
    ],
    ids=["said", "uncollated", "dataset"],
)
def test_square_batches_keep_their_samples_everywhere(source, expected, tmp_path):
    def same(batch):
        return batch

    for make in (
        lambda: Record(source=Map(source=source(), function=same), path=tmp_path / "kept"),
        lambda: Playback(path=tmp_path / "kept"),
    ):
        with Server(make()), Consumer(batch_size=4) as loader:
            got = list(loader)
            assert repr(got) == repr(list(expected)) and type(got[0]) is list
            assert type(gensocket.peek(n=2)).__bases__[-1] is list

    kind = type(next(iter(expected)))

    def samples(batches, hint):
        found = [kit.Splitter().split(kind(kit.copy_batch(one)), hint) for one in batches]
        return sorted(repr(one.take([n]).batch()) for one in found for n in range(one.count))

    with Server(Replay(source=source(), reuse=1, shift=0)), Consumer(batch_size=4) as loader:
        assert samples(loader, 4) == samples(expected, 4)


def test_a_mix_adds_its_field_beside_a_list_of_samples():
    mix = Mix(sources={"a": DataLoader(range(12), 3, collate_fn=rgb)}, batch_size=3)
    with Server(mix, rows_are_samples=True), Consumer(batch_size=2) as loader:
        [(images, source)] = take(loader, 1)
    assert repr(images) == repr(rgb([0, 1])) and source.tolist() == [0, 0]


def test_a_mix_names_a_tuple_beside_a_dict():
    sources = {"a": DataLoader([(0.5, 1)] * 4), "b": DataLoader([{"x": 0.5, "y": 1}] * 4)}
    with pytest.raises(gensocket.GensocketError, match=r"tuples of 2 fields.*dicts.*names="):
        Mix(sources=sources).setup(torch.device("cpu"), 0)


def boxed(numbers):
    return torch.tensor(numbers), torch.zeros(1 + 2 * len(numbers), 6)


def packed(numbers):
    return torch.tensor([[n for n in numbers for _ in range(2)]]), torch.zeros(1, 2)


def padded(numbers):
    return torch.tensor(numbers), torch.zeros(len(numbers), 1 + numbers[0] // 8)


def stacked(numbers):
    return torch.tensor(numbers), torch.zeros(len(numbers), 2)


def read(state=None, stop=None, **options):
    with Consumer(**options) as loader:
        if state:
            loader.load_state_dict(state)
        batches = take(loader, stop) if stop else list(loader)
        return len(loader), [b[0].unique().tolist() for b in batches], loader.state_dict()


def job(states=(None,) * 3, **options):
    ranks = [in_thread(read, states[rank], shard=(rank, 3), **options) for rank in range(3)]
    return [rank() for rank in ranks]


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(
    ("collate", "options", "steps", "served"),
    [
        (boxed, {}, [4, 4, 4], 43),
        (padded, {}, [4, 4, 4], 43),
        (stacked, {}, [4, 4, 4], 43),
        (padded, {"drop_last": True}, [3, 3, 3], 36),
        (boxed, {"keep_tail": True}, [4, 4, 3], 43),
        (padded, {"keep_tail": True}, [4, 4, 4], 43),
        (stacked, {"keep_tail": True}, [4, 4, 4], 43),
    ],
)
def test_ranks_share_any_batches(collate, options, steps, served, batch_size):
    with Server(DataLoader(range(43), 4, collate_fn=collate), slots=2, rows_are_samples=True):
        results = job(batch_size=batch_size, **options)
    assert [length for length, _, _ in results] == [len(got) for _, got, _ in results] == steps
    found = [n for _, got, _ in results for step in got for n in step]
    assert sorted(set(found)) == list(range(served))
    assert len(found) - served <= (0 if options else 4), "only a last step is padded"


@pytest.mark.parametrize(("size", "steps"), [(1, [1, 0, 0]), (7, [2, 1, 1]), (8, [2, 2, 1])])
def test_keep_tail_gives_every_sample_once(size, steps):
    with Server(DataLoader(range(size), 4, collate_fn=stacked), rows_are_samples=True):
        results = job(batch_size=2, keep_tail=True)
    assert [length for length, _, _ in results] == [len(got) for _, got, _ in results] == steps
    assert sorted(n for _, got, _ in results for step in got for n in step) == list(range(size))


@pytest.mark.parametrize("collate", [boxed, padded])
def test_ranks_that_take_turns_resume(collate):
    def server():
        return Server(DataLoader(range(43), 4, shuffle=True, collate_fn=collate))

    with server():
        whole = job()
    with server():
        first = job(stop=1)
    with server():
        rest = job([state for _, _, state in first])
    assert [a[1] + b[1] for a, b in zip(first, rest, strict=True)] == [got for _, got, _ in whole]


@pytest.mark.parametrize("collate", [boxed, packed, padded])
@pytest.mark.parametrize("wrap", [lambda loader: loader, list])
def test_the_producers_own_size_cuts_nothing(collate, wrap):
    source = DataLoader(range(18), 4, collate_fn=collate)
    with Server(wrap(source)):
        with Consumer() as loader:
            size = loader.info["batch_size"]
        with Consumer(batch_size=size) as loader:
            assert len(loader) == 5 and repr(list(loader)) == repr(list(source))


def test_fields_are_never_taken_for_samples():
    source = DataLoader(range(8), 2, collate_fn=boxed)
    with Server(source, rows_are_samples=True), Consumer(batch_size=1) as loader:
        with pytest.raises(gensocket.GensocketError, match=r"batch\[1\] has 5 rows"):
            list(loader)
        assert [part.shape for part in gensocket.peek(n=1)] == [(2,), (5, 6)]


def test_a_tuple_of_arrays_from_a_plain_iterable_is_fields():
    pairs = ((torch.arange(4.0) + n, -torch.arange(4.0) - n) for n in (0, 4))
    with Server(pairs), Consumer(batch_size=8) as loader:
        [(x, y)] = loader
    assert x.tolist() == list(range(8)) and torch.equal(x, -y)


def yolo(boxes):
    def collate(numbers):
        rows = [[at, n, n] for at, n in enumerate(numbers) for _ in range(boxes[n % 4])]
        return torch.tensor(numbers), torch.tensor(rows)

    return collate


def time_first(steps):
    return lambda numbers: pad_sequence([torch.full((steps - n % 2,), 100 + n) for n in numbers])


def ranks_read(world_size=2, **options):
    def one(rank):
        with Consumer(shard=(rank, world_size), **options) as loader:
            try:
                return list(loader)
            except gensocket.GensocketError as error:
                return str(error)

    return [rank() for rank in [in_thread(one, rank) for rank in range(world_size)]]


@pytest.mark.parametrize(
    "make",
    [
        lambda collate: DataLoader(range(16), 4, collate_fn=collate),
        lambda collate: Map(
            source=DataLoader(range(16), 4, collate_fn=collate), function=lambda b: b
        ),
        lambda collate: DatasetProducer(
            dataset=range(16), batch_size=4, shuffle=False, collate_fn=collate
        ),
    ],
    ids=["loader", "stage", "dataset"],
)
@pytest.mark.parametrize("collate", [yolo([2, 0, 1, 1]), time_first(4), packed])
def test_rows_that_add_up_by_chance_are_not_cut(make, collate):
    expected = list(DataLoader(range(16), 4, collate_fn=collate))
    with Server(make(collate)):
        assert repr(ranks_read()) == repr([expected[0::2], expected[1::2]])
        with (
            Consumer(batch_size=2) as loader,
            pytest.raises(gensocket.GensocketError, match=r"cannot be cut.*rows_are_samples=True"),
        ):
            next(iter(loader))


def test_any_source_can_be_declared_whole_and_a_recording_keeps_that(tmp_path):
    for make, options in (
        (
            lambda: Record(source=DataLoader(range(16), 4), path=tmp_path),
            {"rows_are_samples": False},
        ),
        (lambda: Playback(path=tmp_path), {}),
    ):
        with Server(make(), **options):
            assert [got[0].tolist() for got in ranks_read()] == [[0, 1, 2, 3], [4, 5, 6, 7]]
            assert "rows_are_samples" in ranks_read(1, batch_size=2)[0]


def test_a_stage_that_cuts_needs_the_declaration():
    mix = Mix(sources={"a": DataLoader(range(8), 4, collate_fn=stacked)})
    with pytest.raises(kit.UsageError, match="rows_are_samples=True"):
        mix.setup(torch.device("cpu"), 0)


def test_the_size_that_ranks_are_advised_works():
    def server():
        return Server(DataLoader(range(48), 12, collate_fn=padded), rows_are_samples=True)

    with server():
        for got in ranks_read(batch_size=4):
            assert "batch_size=4 x 2 ranks" in got and "use batch_size=3, since 3 x 2 ranks" in got
    with server():
        steps = [ids.tolist() for got in ranks_read(batch_size=3) for ids, _ in got]
    assert sorted(n for step in steps for n in step) == list(range(48))


class Buckets(BatchSampler):
    pass


@pytest.mark.parametrize("collate", [None, stacked])
def test_drop_last_keeps_the_len_of_a_sampler_of_full_batches(collate):
    def server(drop_last):
        sampler = Buckets(range(23), 4, drop_last)
        return Server(DataLoader(range(23), batch_sampler=sampler, collate_fn=collate))

    with server(True), Consumer(drop_last=True) as loader:
        assert len(loader) == len(list(loader)) == 5
    with server(False), Consumer(drop_last=True) as loader:
        with pytest.raises(TypeError):
            len(loader)
        assert len(list(loader)) == 5


def test_ranks_take_a_users_own_batches_whole():
    def collate(numbers):
        boxes = [n for n in numbers for _ in range([2, 0, 1, 1][n % 4])]
        return torch.tensor(numbers), torch.tensor(boxes)

    source = DataLoader(range(16), 4, collate_fn=collate)
    with Server(source):
        assert repr(ranks_read()) == repr([list(source)[0::2], list(source)[1::2]])
