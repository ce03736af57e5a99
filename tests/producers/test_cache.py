"""The cache stage: what it serves, what it refuses, and how its store fails."""

import collections
import contextlib
import itertools
import os
import pickle
import random
import resource
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from processes import ROOT
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader
from toy_producers import CPU, Numbers, column, first, running

import gensocket
from benchmarks import cache_kills
from gensocket import PerSample, Producer
from gensocket._batch.compare import difference
from gensocket._batch.tree import unmarked
from gensocket.kit import UsageError, epoch_batches, read_ahead
from gensocket.producers._cache import key, store
from gensocket.producers.cache import Cache
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.encode import Encode
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.record import Record
from gensocket.producers.replay import Replay
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer

Pair = collections.namedtuple("Pair", "x y")


def plain(indices):
    return {"value": torch.tensor(indices)[:, None].expand(-1, 256).float()}


class Source(Producer):
    """Serves `build(indices)`, reads ahead, and notes what it is asked for."""

    def __init__(self, build=plain, size=24, batch_size=4, shuffle=False):
        self.build, self.size, self.batch_size, self.shuffle = build, size, batch_size, shuffle
        self.made, self.setups = [], 0

    def setup(self, device, seed):
        self.setups += 1

    def make_many(self, requests, epoch):
        for indices in read_ahead(list, requests, 3):
            self.made += indices
            yield self.build(indices)


@pytest.fixture
def trusted(monkeypatch):
    """Sources count as built-in, so their samples are not made again to be compared."""
    monkeypatch.setattr(key, "_is_all_ours", lambda part: True)


def values(batches):
    return [row[0] for row in column(batches, "value")]


def same(ours, theirs):
    return not difference(unmarked(ours), unmarked(theirs))


SOURCES = {
    "endless": lambda: Shapes(batch_size=4, resolution=8),
    "stages": lambda: Encode(source=Shapes(size=10, batch_size=4, resolution=8), model=torch.sin),
    "loader": lambda: DataLoader([(torch.eye(9)[n], str(n)) for n in range(9)], 2, shuffle=True),
    "mix": lambda: Mix(sources={n: Shapes(size=5, resolution=8) for n in "ab"}, batch_size=4),
}


@pytest.mark.parametrize("name", SOURCES)
def test_it_keeps_the_contract_and_the_sources_batches(name, tmp_path):
    check_producer(lambda: Cache(source=SOURCES[name](), path=tmp_path))
    cached = pickle.loads(pickle.dumps(Cache(source=SOURCES[name](), path=tmp_path)))
    assert same(first(cached, 3), first(gensocket.kit.as_producer(SOURCES[name]()), 3))
    assert cached.info()["cache_hits"] > 0 == cached.info()["cache_misses"]


def test_a_sample_is_made_once_whatever_the_epoch_run_or_batch_size(tmp_path, trusted):
    one = Source(shuffle=True)
    with running(cache := Cache(source=one, path=tmp_path, freeze=True)) as batches:
        next(batches), next(batches)
        assert sorted(values(list(epoch_batches(cache, 0, 1)))) == list(range(24))
    assert sorted(one.made) == list(range(24))
    assert cache.info() == {"cache_hits": 8, "cache_misses": 24}

    two = Source(shuffle=True)
    batches = first(Cache(source=two, path=tmp_path, freeze=True, batch_size=9))
    assert [len(batch["value"]) for batch in batches] == [9, 9, 6] and not two.setups
    three = Source(batch_size=5)
    assert values(first(Cache(source=three, path=tmp_path, freeze=True))) == list(range(24))
    assert not three.made


def test_an_endless_source_is_set_up_at_its_first_missing_sample(tmp_path, trusted):
    with running(cache := Cache(source=Source(size=None, batch_size=1), path=tmp_path)):
        list(cache.make_many([list(range(2, 300))], 0))
    source = Source(size=None, batch_size=1)
    with running(cache := Cache(source=source, path=tmp_path)) as batches:
        assert values([cache.make([7], 0)]) == [7] and not source.setups
        assert values(list(itertools.islice(batches, 302))) == list(range(302))
    assert source.made == [0, 1, 300, 301] and source.setups == 1


def test_off_the_main_thread_only_a_whole_cache_spares_the_setup(tmp_path, trusted):
    def setups(count):
        source = Source()
        with ThreadPoolExecutor() as pool:
            pool.submit(first, Cache(source=source, path=tmp_path), count).result(60)
        return source.setups

    assert [setups(1), setups(1), setups(None), setups(None)] == [1, 1, 1, 0]


def everything(indices):
    from torchvision import tv_tensors

    index = torch.tensor(indices)
    return {
        "image": tv_tensors.Image(index.view(-1, 1, 1, 1).expand(-1, 3, 2, 2).to(torch.uint8)),
        "pair": Pair(index.bfloat16(), index.numpy().astype(">i2")),
        "fields": [index > 2, torch.empty(len(index), 0)],
        "text": ["é\n\ud800" * n for n in indices],
        "words": np.array(["x" * n for n in indices]),
        "boxes": PerSample({"box": torch.ones(n, 4), "id": (n, None, b"\n")} for n in indices),
        "packed": pack_sequence([torch.arange(n + 1) for n in indices], enforce_sorted=False),
        "about": {"version": "v1", "scale": 2.5},
    }


def test_types_and_ragged_samples_come_back_in_any_batch(tmp_path, trusted):
    pytest.importorskip("torchvision")
    first(Cache(source=Source(everything, 8), path=tmp_path))
    with running(cache := Cache(source=Source(everything, 8), path=tmp_path)):
        for indices in ([7, 0, 3, 3, 1], [5]):
            batch = cache.make(indices, 0)
            assert same(batch, everything(indices))
            assert [type(batch[key]).__name__ for key in ("image", "pair")] == ["Image", "Pair"]
    assert not cache.source.made


def skipping(indices):
    kept = [n for n in indices if n % 5 != 3 and not 8 <= n < 12]
    return plain(kept) | {"index": torch.tensor(kept, dtype=torch.int64) + 1}


def test_skipped_samples_stay_skipped_and_the_rest_keep_their_index(tmp_path, trusted):
    first(Cache(source=Source(skipping), path=tmp_path))
    with running(cache := Cache(source=Source(skipping), path=tmp_path)):
        for indices in [[n] for n in range(24)] + [[4, 3, 2], [8, 9]]:
            assert same(cache.make(indices, 0), skipping(indices))
    assert not cache.source.made and cache.info()["skipped"] == 8


def noisy(batch):
    return {"value": batch["value"] + 0.01 * torch.rand_like(batch["value"])}


REFUSED = {
    "differs by epoch.*freeze=true": lambda: Map(source=Source(), function=noisy),
    "depend on their batch": lambda: Source(lambda ns: torch.tensor(ns) - sum(ns) / len(ns)),
    "Pad to a fixed": lambda: Source(lambda ns: pad_sequence([torch.ones(n) for n in ns], True)),
    "cannot cut.*record": lambda: Source(lambda ns: plain(ns) | {"boxes": torch.ones(7, 4)}),
    "one row per sample: pack": lambda: Source(lambda ns: torch.tensor([[sum(ns)]])),
    "its own order.*record": lambda: Replay(source=Source()),
    "Put it around": lambda: Record(source=Source(), path="unused"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_it_would_serve_wrongly_is_refused_at_the_start(message, tmp_path):
    for _ in range(2):
        with pytest.raises(UsageError, match=message):
            first(Cache(source=REFUSED[message](), path=tmp_path), 0)


def test_freeze_keeps_epoch_0_and_does_not_excuse_a_later_run(tmp_path):
    def source():
        return Map(source=Source(), function=noisy)

    assert same(first(Cache(source=source(), path=tmp_path, freeze=True), epoch=3), first(source()))
    with pytest.raises(UsageError, match="differs by epoch"):
        first(Cache(source=source(), path=tmp_path))


def test_two_servers_on_one_folder_agree_on_a_sample_that_both_made(tmp_path):
    def source():
        return Source(lambda indices: {"value": torch.rand(len(indices), 1)})

    one, two = (Cache(source=source(), path=tmp_path, freeze=True) for _ in range(2))
    with running(one) as ours, running(two) as theirs:
        head = next(ours)  # It has already found the next two batches missing.
        assert same(list(theirs), [head, *ours])
    assert set(one.source.made) & set(two.source.made)


def test_at_max_gb_it_stops_adding_and_says_so(tmp_path, caplog):
    cache = Cache(source=Source(size=400), path=tmp_path, max_gb=2e-4)
    with running(cache) as batches:
        assert values(list(batches)) == values(list(epoch_batches(cache, 0, 1))) == list(range(400))
        info = cache.info()
    assert 0 < info["cache_hits"] < 200 and "Raise max_gb" in info["warnings"][0]
    assert caplog.text.count("is full") == 1
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2.1e5


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_disk_that_takes_no_more_tears_nothing(room, tmp_path, caplog):
    caplog.set_level("ERROR")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with running(Cache(source=Source(), path=tmp_path / "imports")):
        pass
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with running(cache := Cache(source=Source(size=400), path=tmp_path)) as batches:
            served, info = list(batches), cache.info()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "takes no more samples" in info["warnings"][0]
    again = Cache(source=Source(size=400), path=tmp_path)
    assert same(served, first(Source(size=400))) and same(first(again), served)
    assert bool(again.info()["cache_hits"]) == bool(room)


def test_a_newer_or_damaged_file_and_a_bad_path_are_named(tmp_path):
    first(Cache(source=Source(), path=tmp_path))
    [file] = tmp_path.iterdir()
    with contextlib.closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(UsageError, match=r"format 3.*Upgrade"):
        first(Cache(source=Source(), path=tmp_path))
    file.write_bytes(b"other bytes" * 999)
    with pytest.raises(UsageError, match="Delete that file"):
        first(Cache(source=Source(), path=tmp_path))
    with pytest.raises(UsageError, match="Set path to a folder"):
        first(Cache(source=Source(), path=file))


def test_the_first_releases_files_are_read_whole_and_added_to(tmp_path):
    def mix():
        sources = {name: Shapes(resolution=8, pixels="uint8") for name in "ab"}
        return Mix(sources=sources, batch_size=6)

    folder = shutil.copytree(ROOT / "tests/data/cache-v1", tmp_path / "old")
    for source, count, expected in [
        (lambda: Shapes(size=6, resolution=8), 1, (6, 0)),
        (mix, 2, (6, 6)),
        (mix, 2, (12, 0)),
    ]:
        served, made = (
            first(cache := Cache(source=source(), path=folder), count),
            first(source(), count),
        )
        assert not difference(unmarked(served), unmarked(made), 1e-5)
        assert (cache.info()["cache_hits"], cache.info()["cache_misses"]) == expected
    for file in folder.iterdir():
        os.truncate(file, file.stat().st_size - 100)
    with pytest.raises(UsageError, match="cut short"):
        first(Cache(source=mix(), path=folder), 1)


def test_a_damaged_file_is_mended_or_named_and_never_served(tmp_path):
    def source():
        return Source(lambda indices: plain([n + 1 for n in indices]), size=40, batch_size=20)

    expected = first(Cache(source=source(), path=tmp_path))
    [file] = tmp_path.iterdir()
    good, chance, mended = file.read_bytes(), random.Random(0), 0
    used = [at for at, byte in enumerate(good) if byte and at > 100]
    for at in [-1, *chance.sample(used, 20), *chance.sample(used[:2000], 10)]:
        file.write_bytes(
            good[:-100] if at < 0 else good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
        )
        cache = Cache(source=source(), path=tmp_path)
        try:
            assert same(first(cache), expected)
            mended += cache.info()["cache_misses"] > 0
        except UsageError as error:
            assert file.name in str(error)
    assert mended > 10


def test_an_old_file_serves_one_source_whose_class_has_gained_an_option(tmp_path):
    def hits(option, resolution=8):
        source = Shapes(size=6, resolution=resolution)
        source._option = option
        first(cache := Cache(source=source, path=folder))
        return cache.info()["cache_hits"]

    folder = shutil.copytree(ROOT / "tests/data/cache-v1", tmp_path / "old")
    assert [hits({"a": 1}, 9), hits({"a": 1}), hits({"a": 2}), hits({"a": 1})] == [0, 6, 0, 6]


@pytest.mark.parametrize("note", ["form", "facts"])
def test_a_damaged_note_names_its_file_and_stops_no_other(note, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/cache-v1", tmp_path / "old")
    first(Cache(source=Shapes(size=6, resolution=8), path=folder, version=2))
    for file in folder.iterdir():
        with contextlib.closing(sqlite3.connect(file)) as db, db:
            db.execute("UPDATE notes SET value = substr(value, 2) WHERE name = ?", [note])
    for version in (None, 2):
        with pytest.raises(UsageError, match=rf"gensocket-cache.*note '{note}'.*Delete"):
            first(Cache(source=Shapes(size=6, resolution=8), path=folder, version=version))
    assert first(Cache(source=Shapes(size=6, resolution=8), path=folder, version=3))


def test_a_held_lock_is_named_or_costs_only_the_writes_that_meet_it(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_SECONDS", 0.05)
    with running(cache := Cache(source=Shapes(size=8, resolution=8), path=tmp_path)):
        other = sqlite3.connect(next(tmp_path.iterdir()), isolation_level=None)
        other.execute("BEGIN IMMEDIATE")
        cache.make([0, 1], 0), cache.make([2, 3], 0)
        other.execute("ROLLBACK"), other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(UsageError, match="other server"):
            first(Cache(source=Shapes(size=8, resolution=8), path=tmp_path))
        other.close()
        cache.make([0, 1], 0), cache.make([0, 1], 0)
        assert cache.info()["cache_hits"] == 2 and "warnings" not in cache.info()


class Fetching:
    def __init__(self, fetch):
        self.fetch = fetch

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.fetch(index)


RUNNERS = {
    "producer": lambda fetch: Source(lambda ns: torch.tensor([fetch(n) for n in ns]), 12),
    "loader": lambda fetch: DataLoader(Fetching(fetch), 4),
    "dataset": lambda fetch: DatasetProducer(dataset=Fetching(fetch), batch_size=4),
    "map": lambda fetch: Map(
        source=Source(torch.tensor, 12),
        function=lambda ns: torch.tensor([*map(fetch, ns.tolist())]),
    ),
}


@pytest.mark.parametrize(
    ("runner", "freeze", "fetch"),
    [
        ("producer", False, lambda n: n + 1000.0 * (n == 7) + int(os.getenv("ADDED")) * (n == 7)),
        ("loader", False, lambda n: {os.getenv("ADDED"): n}),
        ("dataset", True, lambda n: {"n": n + int(os.getenv("ADDED")), "noise": random.random()}),
        ("map", False, lambda n: n + int(os.getenv("ADDED"))),
    ],
)
def test_a_change_that_no_key_sees_is_refused(runner, freeze, fetch, tmp_path, monkeypatch):
    def run(**options):
        cache = Cache(source=RUNNERS[runner](fetch), path=tmp_path, freeze=freeze, **options)
        return first(cache) and cache.info()["cache_misses"]

    monkeypatch.setenv("ADDED", "0")
    assert [run(), run()] == [12, 0]
    monkeypatch.setenv("ADDED", "1")
    with pytest.raises(UsageError, match=r"no longer makes.*version="):
        run()
    assert run(version=2) == 12


def test_a_change_in_a_later_epoch_is_refused(tmp_path):
    class Late(Numbers):
        def make(self, indices, epoch):
            return torch.tensor(indices) + (epoch > 1)

    with running(cache := Cache(source=Late(8), path=tmp_path)) as batches:
        list(batches)
        with pytest.raises(UsageError, match=r"as in epoch 2, set freeze=true"):
            list(epoch_batches(cache, 0, 2))


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_rare_augmentation_needs_freeze_but_a_seeded_draw_does_not(runner, tmp_path):
    def cache(draw, **options):
        source = RUNNERS[runner](lambda n: -1 if draw(n) < 1e-9 else n)
        return Cache(source=source, path=tmp_path, **options)

    own = np.random.default_rng(0)
    for draw in (lambda n: torch.rand(()), lambda n: random.random(), lambda n: own.random()):
        with pytest.raises(UsageError, match=r"draws random numbers.*freeze=true"):
            first(cache(draw))
    assert first(cache(draw, freeze=True))
    assert first(cache(lambda n: np.random.seed(n) or np.random.rand()))


@pytest.mark.parametrize("chance", [0.05, 0.5])
def test_a_frozen_random_source_is_not_taken_for_a_changed_one(chance, tmp_path):
    random.seed(0)
    for _ in range(6):
        source = RUNNERS["loader"](lambda n: -1 if random.random() < chance else n)
        first(cache := Cache(source=source, path=tmp_path, freeze=True))
    assert cache.info()["cache_hits"] == 12


def test_killed_servers_lose_repeat_and_tear_nothing(tmp_path):
    counts = cache_kills.run(3, tmp_path)
    assert counts["kills"] == 3 and counts["samples read"] > counts["samples"] > 0
    assert counts["lost"] == counts["repeated"] == counts["torn"] == 0


def test_stages_around_it_and_a_trainer_read_it(tmp_path):
    def cache():
        return Cache(source=Shapes(size=12, batch_size=4, resolution=8), path=tmp_path)

    for outer in (Replay(source=cache(), reuse=2), Mix(sources={"a": cache()}, batch_size=4)):
        assert set(column(first(outer, 6), "index")) == set(range(12))
    with (
        gensocket.Server(cache(), device=CPU),
        gensocket.Consumer(batch_size=5, connect_timeout=60) as loader,
    ):
        assert sorted(column(list(loader), "index")) == list(range(12))
        assert loader.info["cache_misses"] == 0 and loader.info["classes"][0] == "circle"


def test_fields_go_back_to_the_device_that_they_were_made_on(tmp_path):
    from gensocket.producers._cache import rows

    batch = {"x": torch.ones(1, 2), "y": torch.ones(1), "z": PerSample([torch.ones(3)])}
    form = rows.Form(rows.dumps([batch, [("x",), ("z",)]]), torch.device("meta"))
    back = form.join(form.cut(gensocket.kit.Splitter().split(batch, 1))).batch()
    assert back["x"].is_meta and back["y"].is_cpu and back["z"][0].is_meta


@pytest.mark.cuda
def test_a_gpus_samples_come_back_on_it(tmp_path):
    made = first(Shapes(size=8), device=torch.device("cuda"))
    for _ in range(2):
        read = first(Cache(source=Shapes(size=8), path=tmp_path), device=torch.device("cuda"))
        assert read[0]["image"].is_cuda and read[0]["image"].equal(made[0]["image"])
