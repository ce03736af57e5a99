"""`share` of a DataLoader, an iterable or a producer, between real processes."""

import argparse
import collections
import dataclasses
import gc
import logging.handlers
import os
import pickle
from pathlib import Path

import pytest
import torch
from processes import eventually, is_running, parent
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import gensocket
from gensocket._wire.address import live_streams

SIZE = 50


class Numbers(Dataset):
    """A sample is its index, times `scale`, and the process that loaded it."""

    def __init__(self, size=SIZE, scale=1):
        self.size, self.scale = size, scale

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index * self.scale, os.getpid()


class Shuffler(IterableDataset):
    def __iter__(self):
        return ((index, 0) for index in torch.randperm(SIZE).tolist())


class Counter(gensocket.Producer):
    size, batch_size, shuffle = SIZE, 4, True

    def make(self, indices, epoch):
        return torch.tensor(indices), torch.tensor([os.getpid()] * len(indices))


def flat(batches, field=0):
    return [value for batch in batches for value in batch[field].tolist()]


def source_of(kind):
    class Local(Numbers):  # Neither picklable nor importable.
        transform = staticmethod(lambda sample: sample)

        def __getitem__(self, index):
            return self.transform(super().__getitem__(index))

    if kind == "weighted":
        sampler = WeightedRandomSampler(torch.ones(SIZE), SIZE, replacement=False)
        return DataLoader(Local(), 4, sampler=sampler)
    if kind == "iterable dataset":
        return DataLoader(Shuffler(), 4)
    if kind == "list":
        return [(numbers, numbers * 0) for numbers in torch.arange(SIZE).split(4)]
    if kind == "producer":
        return Counter()
    return DataLoader(Local(), 4, shuffle=kind != "in order", num_workers=kind == "workers")


def _run(kind, pause_at, **options):
    loader, passes = gensocket.share(source_of(kind), name="train", **options), []
    for number in range(2):
        passes.append([])
        for step, batch in enumerate(loader):
            passes[-1].append(batch)
            if (number, step) == (0, pause_at):
                parent().send(batch[1][0].item())
                parent().receive()
    return [flat(batches) for batches in passes], [len(batch[0]) for batch in passes[0]]


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        *((kind, "killed") for kind in ("workers", "in order", "iterable dataset", "producer")),
        *((kind, "exits") for kind in ("shuffled", "weighted", "list", "producer")),
    ],
)
def test_the_others_lose_nothing_when_the_serving_run_goes(processes, stream_dir, kind, ending):
    runs, loaders = [], []
    for pause_at in (0, 2, 12):
        runs.append(processes.call(_run, kind, pause_at))
        loaders.append(runs[-1].receive())
    if kind != "workers":
        assert len(set(loaders)) == 1, "one process loads for all"
    if ending == "killed":
        runs[0].kill()
    else:
        runs[0].send()
        runs[0].wait()
    eventually(lambda: not is_running(loaders[0]) and not live_streams(), "its serving to end")
    for run in runs[1:]:
        run.send()
    for run in runs[1:]:
        passes, sizes = run.receive()
        assert [sorted(samples) for samples in passes] == [list(range(SIZE))] * 2
        assert sizes == [4] * 12 + [2]
        assert run.wait() == 0
    assert os.listdir(stream_dir) == []


@pytest.mark.parametrize("kind", ["shuffled", "weighted"])
def test_a_sweep_in_step_outlives_its_serving_run(processes, kind):
    runs = [processes.call(_run, kind, at, on_lag="wait", min_consumers=3) for at in (0, 1, 3)]
    [host] = {run.receive() for run in runs}
    stat = Path(f"/proc/{host}/stat").read_text().rpartition(") ")[2].split()
    [serving] = [run for run in runs if run.pid == int(stat[1])]
    serving.kill()
    eventually(lambda: not is_running(host))
    runs.remove(serving)
    for run in runs:
        run.send()
    (first, _), (second, _) = (run.receive() for run in runs)
    assert first == second
    assert [sorted(samples) for samples in first] == [list(range(SIZE))] * 2


class Unrepeatable:
    def __iter__(self):
        return (torch.tensor([[os.getpid()]] * 2) for _ in range(40))


def _read_unrepeatable():
    batches = iter(gensocket.share(Unrepeatable(), name="train"))
    parent().send(next(batches))
    parent().receive()
    return list(batches)


def test_a_source_that_cannot_come_back_to_its_place_is_lost(processes):
    first = processes.call(_read_unrepeatable)
    host = first.receive()[0].item()
    second = processes.call(_read_unrepeatable)
    second.receive()
    first.kill()
    eventually(lambda: not is_running(host))
    second.send()
    with pytest.raises(gensocket.ProducerLost, match="cannot be finished"):
        second.receive()


class Crashes(Numbers):
    def __getitem__(self, index):
        os._exit(3)


def test_a_dataset_that_kills_its_process_is_not_retried_for_ever():
    loader = gensocket.share(DataLoader(Crashes()), name="train")
    with loader, pytest.raises(gensocket.ProducerLost, match="died 3 times"):
        list(loader)


def test_it_stands_in_for_the_loader_and_leaves_with_it(stream_dir):
    plain = DataLoader(Numbers(), 8, shuffle=True, generator=torch.Generator().manual_seed(3))
    torch.nn.Linear(1, 1)  # A model has drawn from the global generator.
    loader, state = gensocket.share(plain, name="train"), torch.get_rng_state()
    assert isinstance(loader, DataLoader)
    assert (loader.dataset, loader.sampler) == (plain.dataset, plain.sampler)
    assert (loader.batch_size, len(loader), loader.pin_memory) == (8, 7, False)
    twin = DataLoader(Numbers(), 8, shuffle=True, generator=torch.Generator().manual_seed(3))
    assert [flat(loader), flat(loader)] == [flat(twin), flat(twin)]
    assert torch.equal(state, torch.get_rng_state())
    assert os.getpid() not in flat(loader, 1)
    assert set(flat(plain, 1)) == {os.getpid()}
    pairs = list(zip(loader, loader, strict=True))
    assert sorted(flat(a for a, _ in pairs)) == sorted(flat(b for _, b in pairs)) == [*range(SIZE)]
    del loader
    gc.collect()
    assert os.listdir(stream_dir) == []


def test_a_pickled_loader_shares_too():
    with gensocket.share(DataLoader(Numbers(), 8), name="train") as loader:
        hosts = set(flat(loader, 1))
        with pickle.loads(pickle.dumps(loader)) as twin:
            assert (flat(twin), set(flat(twin, 1))) == (list(range(SIZE)), hosts)


def test_a_change_to_the_dataset_between_passes_takes_effect():
    with gensocket.share(DataLoader(Numbers(), 8), name="train") as loader:
        assert flat(loader) == list(range(SIZE))
        loader.dataset.scale = 2
        assert flat(loader) == list(range(0, 2 * SIZE, 2))


class Buckets:
    """Its length is an estimate, and its order depends on the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 5

    def __iter__(self):
        return ([self.epoch, n] for n in range(4 + self.epoch % 3))


def test_a_pass_is_the_epoch_that_the_script_set():
    sampler = Buckets()
    plain = DataLoader(Numbers(), batch_sampler=sampler)
    with gensocket.share(plain, name="train") as loader:
        next(iter(loader))
        for epoch in (0, 7, 8, 9, 2):
            loader.batch_sampler.set_epoch(epoch)
            assert flat(loader) == flat(plain)


def test_a_batch_keeps_its_own_classes():
    Pair = collections.namedtuple("Pair", "numbers path")

    @dataclasses.dataclass
    class Batch:
        pair: Pair

    def collate(samples):
        return Batch(Pair(torch.tensor(samples)[:, 0], Path("x")))

    with gensocket.share(DataLoader(Numbers(), 8, collate_fn=collate), name="train") as loader:
        batches = list(loader)
    assert {(type(b), type(b.pair), b.pair.path) for b in batches} == {(Batch, Pair, Path("x"))}
    assert flat(batch.pair for batch in batches) == list(range(SIZE))


def pad(samples):
    rows = [torch.ones(index + 1) for index, _ in samples]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def test_runs_differ_in_batch_size(caplog):
    with (
        gensocket.share(DataLoader(Numbers(), 8, shuffle=True), name="train") as first,
        gensocket.share(DataLoader(Numbers(), 3, True, drop_last=True), name="train") as second,
    ):
        hosts, batches = set(flat(first, 1)), list(second)
        assert [len(batch[0]) for batch in batches] == [3] * len(second)
        assert len(set(flat(batches))) == 48
        assert set(flat(batches, 1)) == hosts
    assert not caplog.records

    plain = [DataLoader(Numbers(), size, collate_fn=pad) for size in (8, 4)]
    with gensocket.share(plain[0], "pad") as first, gensocket.share(plain[1], "pad") as second:
        for shared, alone in zip((first, second), plain, strict=True):
            assert [batch.shape for batch in shared] == [batch.shape for batch in alone]
    assert "in its batch size, so it has a stream of its own" in caplog.text


def _seeded(own_seed, **options):
    logging.getLogger("gensocket").addHandler(said := logging.handlers.BufferingHandler(99))
    torch.manual_seed(own_seed)
    loader = gensocket.share(DataLoader(Numbers(), 8, shuffle=True), name="train", **options)
    batches = [*loader, *loader]
    parent().send((flat(batches), flat(batches, 1)[0], [r.getMessage() for r in said.buffer]))
    parent().receive()


def test_a_run_with_another_seed_is_told_once_and_can_have_its_own_stream(processes):
    _, host, said = processes.call(_seeded, 1).receive()
    assert said == []
    _, same_host, [line] = processes.call(_seeded, 2).receive()
    assert same_host == host
    assert "Pass seed=2" in line
    own = processes.call(_seeded, 2, seed=2)
    order, own_host, _ = own.receive()
    own.send()
    own.wait()
    assert own_host != host
    with gensocket.share(DataLoader(Numbers(), 8, shuffle=True), "train", seed=2) as again:
        assert order == flat([*again, *again])


def test_runs_that_wait_for_each_other_get_identical_batches(processes):
    runs = [processes.call(_seeded, n, on_lag="wait", min_consumers=3) for n in range(3)]
    first, *others = (run.receive()[:2] for run in runs)
    assert others == [first] * 2
    assert sorted(first[0]) == sorted([*range(SIZE)] * 2)


class Endless(gensocket.Producer):
    endless = True

    def batches(self, epoch):
        while True:
            yield torch.ones(2)


def test_a_source_that_cannot_be_made_twice_is_waited_for(caplog):
    with gensocket.share(Endless(), name="train", steps_per_epoch=3) as loader:
        assert len(list(loader)) == 3
    assert caplog.text.count("wait for each other") == 1


SCRIPT = """
class Data(Dataset):
    def __init__(self, args, noise):
        self.args, self.labels, self.noise = args, torch.arange({size}), noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return transform(self.labels[index]) * self.args.gain

def transform(x):
    return x {operation} args.offset

args = argparse.Namespace(lr={lr}, gain={gain}, offset={offset})
data = Data(args, torch.Generator().manual_seed({noise}))
loader = DataLoader(data, {batch_size}, shuffle={shuffle}, num_workers={workers})
"""
USUAL = {"size": 9, "operation": "+", "lr": 0.1, "gain": 1, "offset": 1, "noise": 0}
USUAL |= {"shuffle": True, "batch_size": 2, "workers": 0}


def _script(**edits):
    scope = {"__name__": "__main__", "argparse": argparse, "torch": torch}
    scope |= {"Dataset": Dataset, "DataLoader": DataLoader}
    exec(SCRIPT.format(**USUAL | edits), scope)
    with gensocket.share(scope["loader"], name="train"):
        parent().send("admitted")
        parent().receive()


def test_other_data_under_the_name_is_refused_and_other_training_is_not(processes):
    holders = [processes.call(_script)]
    assert holders[0].receive() == "admitted"
    for edit, words in [
        ({"size": 10}, r"len\(dataset\) is 10, not 9"),
        ({"operation": "-"}, "transform differs"),
        ({"offset": 2}, "args.offset is 2, not 1"),
        ({"gain": 2}, "args.gain is 2, not 1"),
        ({"shuffle": False}, "sampler is in order, not shuffled"),
    ]:
        with pytest.raises(gensocket.GensocketError, match=words):
            processes.call(_script, **edit).receive()
    holders.append(processes.call(_script, lr=0.5, batch_size=3, workers=1, noise=1))
    assert holders[1].receive() == "admitted"
    for holder in holders:
        holder.kill()
    assert processes.call(_script, size=10).receive() == "admitted"


def _share_from(folder):
    (folder / "data").mkdir(parents=True)
    os.chdir(folder)
    dataset = Numbers()
    dataset.root = "data"
    with gensocket.share(DataLoader(dataset), name="train"):
        parent().send()
        parent().receive()


def test_a_relative_path_counts_by_where_it_leads(processes, tmp_path):
    processes.call(_share_from, tmp_path / "a").receive()
    with pytest.raises(gensocket.GensocketError, match=r"place of 'data' is .*b/data"):
        processes.call(_share_from, tmp_path / "b").receive()


def test_a_name_that_share_did_not_start_is_refused(monkeypatch):
    monkeypatch.setattr("gensocket._share.runs._ORPHAN_LIFE", 0)
    with gensocket.Server(Counter(), "train"), gensocket.share(source_of("list"), "train") as ours:
        with pytest.raises(gensocket.GensocketError, match="share did not start"):
            list(ours)
        assert live_streams() == ["train"]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (DataLoader(Numbers()), {}, "Give the DataLoader a name"),
        (DataLoader(Numbers()), {"name": "a/b"}, "cannot name a stream"),
        (DataLoader(Numbers()), {"name": "a", "batch_size": 2}, "batch_size does not apply"),
        (DataLoader(Numbers()), {"name": "a", "on_lag": "x"}, "on_lag must"),
        (Numbers(), {"name": "a"}, "Wrap it in a DataLoader"),
        (iter([torch.ones(1)]), {"name": "a"}, "only once"),
        ({"_target_": "a.B"}, {"name": "a"}, "Leave name out"),
    ],
)
def test_a_mistake_is_refused_at_once(stream_dir, source, options, words):
    with pytest.raises(gensocket.GensocketError, match=words):
        gensocket.share(source, **options)
    assert os.listdir(stream_dir) == []


def test_a_loader_that_iterates_by_itself_says_that_it_is_not_shared(caplog):
    class OwnIterator(DataLoader):
        def __iter__(self):
            return self._get_iterator()

    loader = gensocket.share(OwnIterator(Numbers(), 8), name="train")
    assert flat(loader) == list(range(SIZE))
    assert caplog.text.count("is not shared") == 1
    loader.close()


class OnGpu:
    def __init__(self):
        self.numbers = torch.arange(SIZE, device="cuda")

    def __iter__(self):
        return ((part * 2,) for part in self.numbers.split(4))


def _after_cuda():
    on_gpu = gensocket.share(OnGpu(), name="gpu")
    pinned = gensocket.share(DataLoader(Numbers(), 4, num_workers=1, pin_memory=True), name="cpu")
    return flat(on_gpu), flat(pinned), all(batch[0].is_pinned() for batch in pinned)


@pytest.mark.cuda
def test_sharing_works_once_cuda_has_started(processes):
    expected = list(range(0, 2 * SIZE, 2)), list(range(SIZE)), True
    assert processes.call(_after_cuda).receive() == expected


class NamesCuda:
    device = "cuda:0"

    def __iter__(self):
        self.passes = getattr(self, "passes", 0) + 1
        return iter([(torch.tensor([os.getpid()]),)])


def test_what_uses_cuda_is_served_from_threads(monkeypatch):
    monkeypatch.setattr("gensocket._share.plans.runtime", argparse.Namespace(any_gpu=lambda: True))
    with gensocket.share(NamesCuda(), name="train") as loader:
        assert flat(loader) + flat(loader) == [os.getpid()] * 2
