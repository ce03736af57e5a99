"""What `share` returns, what it compares, and what it tells people."""

import argparse
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from processes import eventually, parent
from shared_runs import SIZE, Noisy, digest
from torch.utils import data
from torch.utils.data import DataLoader

import gensocket
from gensocket import status
from gensocket._base.errors import UsageError
from gensocket._share.fingerprint import Fingerprint
from gensocket._wire.address import live_streams


class Draws(data.Dataset):
    def __init__(self):
        self.generator = np.random.default_rng()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), self.generator.random()])


def rows(loader):
    return torch.cat(list(loader)).tolist()


def test_it_is_a_data_loader_with_the_scripts_own_parts():
    plain = DataLoader(Draws(), 5, shuffle=True, collate_fn=torch.stack)
    shared = gensocket.share(plain)
    assert type(shared) is DataLoader and len(shared) == 5 and type(plain.timeout) is int
    assert all(
        getattr(shared, k) is getattr(plain, k) for k in ("dataset", "sampler", "collate_fn")
    )
    assert len(rows(pickle.loads(pickle.dumps(shared)))) == 24
    shared.close()


def test_a_seed_fixes_each_epoch_whatever_the_batch_size_and_workers():
    first = gensocket.share(DataLoader(Draws(), 5, shuffle=True), seed=1)
    epochs = [rows(first), rows(first)]
    epochs.append(rows(gensocket.share(DataLoader(first.dataset, 5, shuffle=True), seed=1)))
    assert len({value for epoch in epochs for row in epoch for value in row[1:]}) == 3 * 24 * 2
    resumed = gensocket.share(DataLoader(Draws(), 7, shuffle=True, num_workers=2), seed=1)
    resumed.set_epoch(1)
    assert [rows(resumed), rows(resumed)] == epochs[1:]
    assert rows(gensocket.share(DataLoader(Draws(), 5, shuffle=True), seed=2)) != epochs[0]


def test_with_a_seed_a_repeated_sample_is_augmented_afresh():
    ranks = DataLoader(dataset := Draws(), 4, sampler=data.DistributedSampler(dataset, 2, 0))
    for plain, count in ((DataLoader(Draws(), 4, sampler=[3] * 8), 8), (ranks, 12)):
        loader = gensocket.share(plain, seed=0)
        assert len({row[1] for row in rows(loader) + rows(loader)}) == 2 * count


def _through_accelerate():
    from accelerate import Accelerator, skip_first_batches

    shared = gensocket.share(DataLoader(Draws(), 4, shuffle=True), seed=1)
    loader = Accelerator(cpu=True).prepare(shared)
    whole = [rows(loader), rows(loader)]
    loader.set_epoch(1)
    return whole, rows(skip_first_batches(loader, 2))


def test_accelerates_copy_is_shared_and_resumes(processes):
    pytest.importorskip("accelerate")
    whole, rest = processes.call(_through_accelerate).receive()
    loader = gensocket.share(DataLoader(Draws(), 4, shuffle=True), seed=1)
    assert whole == [rows(loader), rows(loader)] and rest == whole[1][8:]


ARGS = argparse.Namespace(size=1, lr=0.1)


class Holds:
    def __init__(self):
        self.rows = [argparse.Namespace(label=n) for n in range(999)]
        self.files, self.table = [(str(n), n) for n in range(999)], torch.zeros(10**5)
        self.level, self.root = multiprocessing.Value("i"), "images/train"
        self.lock, self.pattern, self.names = threading.Lock(), re.compile("a"), {"b", "c"}
        self.generator, self.me = np.random.default_rng(), self

    def __getitem__(self, index):
        return ARGS.size, os.environ.get("FOLD"), np.clip(len(sys.argv), 0, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda held, patch: setattr(held.rows[777], "label", 0),
        lambda held, patch: held.files.__setitem__(777, ("777", 0)),
        lambda held, patch: held.table[777].add_(1),
        lambda held, patch: setattr(held.level, "value", 1),
        lambda held, patch: patch.setattr(ARGS, "size", 2),
        lambda held, patch: patch.setenv("FOLD", "1"),
        lambda held, patch: patch.setattr(np, "clip", lambda *_: 0),
        lambda held, patch: patch.setattr(sys, "argv", []),
        lambda held, patch: patch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True),
        lambda held, patch: patch.chdir("images"),
        lambda held, patch: patch.setattr(Holds, "__getitem__", lambda self, index: 1),
    ],
)
def test_the_fingerprint_follows_all_that_a_read_can_see(change, monkeypatch, tmp_path):
    (tmp_path / "images/images").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    before, held = Fingerprint(Holds()), Holds()
    monkeypatch.setattr(ARGS, "lr", 1)
    assert not before.unseen and Fingerprint(held).digest == before.digest
    change(held, monkeypatch)
    assert Fingerprint(held).digest != before.digest


SCRIPT = """
import os, random, sys, time
assert "torch" not in sys.modules
import torch

class Texts:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.002)
        return open(os.path.join(os.path.dirname(__file__), str(os.getpgrp()))).read()

folder, text = os.path.dirname(__file__), sys.argv[1]
with open(os.path.join(folder, str(os.getpgrp())), "w") as file:
    file.write(text)
loader = torch.utils.data.DataLoader(Texts(), 4)
print("begun", flush=True)
while not os.path.exists(os.path.join(folder, "end")):
    assert {one for batch in loader for one in batch} == {text}
sys.exit(7)
"""


def test_run_shares_a_script_and_a_difference_that_only_samples_show_is_found(processes, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    commands = [["script.py", "a"], ["-m", "script", "b"]]
    runs = [processes.command("-m", "gensocket.run", *command) for command in commands]
    reason = "the same read gave other samples"
    eventually(lambda: status._text(as_json=False).count(reason) == 2)
    assert {loader["pid"] for loader in status.shared_loaders()} == {run.pid for run in runs}
    (tmp_path / "end").touch()
    for run in runs:
        assert run.wait() == 7
        assert re.fullmatch(f"begun\ngensocket: Texts of 40 took 0% .*{reason}.*\n", run.output)


class Batches:
    size = 30

    def __iter__(self):
        for _ in range(self.size):
            time.sleep(0.005)
            yield torch.rand(2)


def _read_batches(shares):
    torch.manual_seed(0)
    loader = gensocket.share(Batches()) if shares else Batches()
    parent().send()
    parent().receive()
    seen = digest([*loader, *loader, torch.rand(loader.size)])
    return seen, sum(one["took"] + one["gave"] for one in status.shared_loaders())


def test_any_iterable_shares(processes):
    children = [processes.call(_read_batches, shares) for shares in (False, True, True)]
    for child in children:
        child.receive()
    for child in children:
        child.send()
    seen, shared = zip(*(child.receive() for child in children), strict=True)
    assert len(set(seen)) == 1 and max(shared) > 0


class Labels(data.Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.02)
        return (self.folder / str(index)).read_text()


def _read_labels(folder, stops):
    seen = []
    for step, label in enumerate(gensocket.share(DataLoader(Labels(folder), None))):
        seen.append(label)
        if step in stops:
            parent().send()
            parent().receive()
    return "".join(seen), status.shared_loaders()[-1]["took"]


def test_a_file_that_changed_since_another_run_read_it_is_read_again(processes, tmp_path):
    for index in range(12):
        (tmp_path / str(index)).write_text("a")
    leader = processes.call(_read_labels, tmp_path, (1, 11))
    leader.receive()
    follower = processes.call(_read_labels, tmp_path, (0,))
    follower.receive()
    leader.send()
    leader.receive()
    (tmp_path / "8").write_text("new")
    follower.send()
    seen, took = follower.receive()
    assert seen == "aaaaaaaanewaaa" and took > 0.5


class Numbers(gensocket.Producer):
    size, batch_size, shuffle = SIZE, 4, True

    def make(self, indices, epoch):
        return {"index": torch.tensor(indices)}


def _any_order(kind):
    source = Numbers() if kind == "producer" else DataLoader(Noisy(), 4, shuffle=True)
    return gensocket.share(source, "train", late_join=True)


def _serve(kind, most_pixels):
    Image.MAX_IMAGE_PIXELS = most_pixels  # Other tests' imports raise it, and runs must agree.
    loader = _any_order(kind)
    parent().send(next(iter(loader))["index"])
    signal.pause()


@pytest.mark.parametrize("kind", ["producer", "loader"])
def test_a_late_run_joins_and_outlives_the_one_that_serves(processes, monkeypatch, tmp_path, kind):
    monkeypatch.setenv("TALLIES", str(tmp_path))
    first = processes.call(_serve, kind, Image.MAX_IMAGE_PIXELS)
    first.receive()
    batches = iter(loader := _any_order(kind))
    seen = next(batches)["index"].tolist()
    assert len(live_streams()) == 1
    first.kill()
    seen += [index for batch in batches for index in batch["index"].tolist()]
    loader.close()
    assert sorted(seen) == list(range(SIZE)) and not live_streams()


class Endless(gensocket.Producer):
    def batches(self, epoch):
        while True:
            yield torch.rand(2)


def test_a_producer_that_cannot_seek_is_shared():
    with gensocket.share(Endless(), steps_per_epoch=3) as loader:
        assert len(list(loader)) == 3


def test_a_late_joiners_change_reaches_it_alone():
    plain = [
        DataLoader(data.TensorDataset(torch.zeros(64, 512)), 2, shuffle=True) for _ in range(2)
    ]
    first, second = (gensocket.share(loader, late_join=True) for loader in plain)
    next(iter(first))
    first.dataset.tensors[0][:, 0] = 1
    assert [sum(batch.sum() for [batch] in loader) for loader in (second, first)] == [0, 64]
    first.close(), second.close()


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (Draws(), {}, "Wrap it in a DataLoader"),
        (DataLoader([1]), {"batch_size": 2, "late_join": True}, "batch_size does not apply"),
        (DataLoader([1]), {"on_lag": "wait"}, "pass late_join=True"),
        (DataLoader([1]), {"seed": "0"}, "seed"),
    ],
)
def test_a_mistake_is_refused_at_once(source, options, words):
    with pytest.raises(UsageError, match=words):
        gensocket.share(source, **options)
