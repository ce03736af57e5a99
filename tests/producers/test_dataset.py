import itertools
import os
import pickle
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from toy_datasets import Calls, Noisy, NoisyStream, Pids, augment, draws

from gensocket import GensocketError
from gensocket._base.errors import UsageError
from gensocket._batch.compare import difference
from gensocket._cli.hydra_app import build
from gensocket._source.draws import GLOBAL, restored
from gensocket.kit import epoch_batches
from gensocket.producers._dataset import seeding
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.digits import Digits
from gensocket.testing import check_producer


@contextmanager
def running(dataset, seed=0, **options):
    with closing(DatasetProducer(dataset=dataset, **{"batch_size": 4, **options})) as producer:
        producer.setup(torch.device("cpu"), seed)
        yield producer


def two_epochs(dataset, seed=0, **options):
    with running(dataset, seed, **options) as producer:
        return [batch for epoch in (0, 1) for batch in epoch_batches(producer, seed, epoch)]


def column(batches, key):
    return torch.cat([batch[key] for batch in batches])


def in_thread(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result(60)


def configured(*overrides):
    with initialize_config_module("gensocket.conf", version_base=None):
        config = compose(overrides=["+producer=dataset", *overrides])
    return instantiate(config.producer, _convert_="all")


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("dataset", [Noisy, NoisyStream])
def test_contract(dataset, num_workers):
    options = {"batch_size": 4, "num_workers": num_workers, "transform": augment}
    check_producer(lambda: DatasetProducer(dataset=dataset, **options))


def test_the_default_config_passes_the_contract_and_pickles():
    check_producer(lambda: pickle.loads(pickle.dumps(configured())))


def test_digits_are_split_by_class_without_overlap():
    with running(Digits, split="test", batch_size=1000) as producer:
        (test,) = epoch_batches(producer, 0, 0)
        assert producer.info() == {"classes": list("0123456789")}
    train = torch.stack([sample["image"] for sample in Digits()])
    assert test["image"].shape == (355, 1, 8, 8) and len(train) == 1797 - 355
    assert test["image"].dtype == torch.float32 and (train.min(), train.max()) == (0, 1)
    assert set(test["label"].bincount().tolist()) <= {34, 35, 36}
    assert torch.cdist(test["image"].flatten(1), train.flatten(1)).min() > 0.1


@pytest.mark.parametrize("dataset", [Noisy, NoisyStream])
def test_batches_depend_on_the_seed_alone(dataset):
    run = partial(two_epochs, dataset, transform=augment)
    expected = run()
    assert sorted(column(expected, "index").tolist()) == sorted([*range(22)] * 2)
    for num_workers in (1, 3):
        assert not difference(expected, run(num_workers=num_workers), 0)
    for num_workers in (0, 2):
        assert not difference(expected, in_thread(run, num_workers=num_workers), 0)
    batches = expected + run(seed=1)
    numbers = torch.cat([column(batches, "drawn"), column(batches, "augmented")])
    assert numbers.unique().numel() == numbers.numel()


def test_seeds_that_share_32_bits_give_torch_different_streams(monkeypatch):
    monkeypatch.setattr(seeding, "derive_seed", lambda seed: seed)
    found = []
    with restored(GLOBAL):
        for seed in (5, 5 + 2**32, 5):
            seeding.seed_globals(seed)
            assert torch.initial_seed() == seed
            found.append(torch.randn(10_001))
    assert torch.equal(found[0], found[2])
    assert abs(torch.corrcoef(torch.stack(found))[0, 1]) < 0.05
    assert abs(found[0].mean()) < 0.05 and abs(found[0].std() - 1) < 0.05


def seed_all():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)


@pytest.mark.parametrize("dataset", [Noisy, NoisyStream])
def test_a_trainer_in_the_same_process_keeps_its_random_numbers(dataset):
    seed_all()
    seen = [draws()]
    two_epochs(dataset)
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(two_epochs, partial(dataset, size=200), transform=augment)
        while not served.done():
            seen.append(draws())
        served.result()
    seed_all()
    assert all(torch.equal(numbers, draws()) for numbers in seen)


def test_a_producer_that_moves_to_another_thread_moves_to_a_worker():
    with running(Pids) as producer:
        assert producer.make([0], 0).item() == os.getpid()
        assert in_thread(producer.make, [0], 0).item() != os.getpid()


@pytest.mark.parametrize("draw", [torch.randn, np.random.randn])
def test_workers_start_while_a_trainer_draws_without_a_pause(draw):
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(two_epochs, partial(Noisy, size=4))
        while not served.done():
            draw(500_000)
    assert len(served.result()) == 2


def test_a_worker_that_hangs_as_it_starts_is_replaced(monkeypatch, tmp_path):
    manual_seed, parent = torch.manual_seed, os.getpid()

    def hang_once(seed):
        if os.getpid() != parent and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            threading.Event().wait()
        return manual_seed(seed)

    monkeypatch.setattr(torch, "manual_seed", hang_once)
    assert len(two_epochs(Noisy, num_workers=1)) == 12 and (tmp_path / "hung").exists()


def test_workers_last_through_epochs_and_abandoned_requests():
    dataset = Calls(lambda index: (index, os.getpid()), size=10**9)
    pids, asked = set(), []
    with running(dataset, num_workers=2) as producer:
        for epoch in range(3):
            requests = (asked.append(n) or [n] for n in itertools.count(epoch * 100))
            batches = producer.make_many(requests, epoch)
            for n in range(epoch * 100, epoch * 100 + 5):
                index, pid = next(batches)
                assert index.item() == n
                assert producer.make([7], 0)[0].item() == 7
                pids.add(pid.item())
            batches.close()
    assert len(asked) < 30
    assert len(pids) == 2 and os.getpid() not in pids
    assert not any(map(psutil.pid_exists, pids))


def test_large_batches_bypass_dev_shm_and_never_change():
    def shared():
        return Path("/proc/self/maps").read_text().count("/dev/shm/torch")

    before = shared()  # Other tests' DataLoaders may have left some.

    def sample(index):
        assert shared() <= before
        return torch.full((100_000,), float(index))

    with running(Calls(sample, 40), num_workers=2, batch_size=2, shuffle=False) as producer:
        kept = []
        for number, batch in enumerate(epoch_batches(producer, 0, 0)):
            assert not batch.is_shared()
            if number % 3 == 0:
                kept.append((2 * number + 1, batch[1, 5:].numpy()))
    assert all((view == index).all() for index, view in kept)


def test_workers_pass_on_any_batch():
    batch = {
        "tensors": [torch.ones(2, dtype=torch.bfloat16), torch.tensor(True), torch.empty(0, 3)],
        "strided": (torch.arange(12).view(3, 4).T, torch.arange(9)[::9], torch.ones(1).expand(4)),
        "other": [torch.tensor([1j]).conj(), np.arange(6).reshape(2, 3).T, "é", b"x", None],
    }
    with running(Noisy, num_workers=1, collate_fn=lambda samples: batch) as producer:
        assert not difference(batch, producer.make([0], 0), 0)


def failing_stream():
    yield from range(8)
    raise KeyError("bad sample")


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("dataset", [Calls(lambda i: i if i < 8 else {}["bad"]), failing_stream])
def test_an_error_comes_after_the_batches_before_it(dataset, num_workers):
    with running(dataset, num_workers=num_workers, shuffle=False) as producer:
        batches = epoch_batches(producer, 0, 0)
        assert torch.cat([next(batches), next(batches)]).tolist() == list(range(8))
        with pytest.raises(KeyError, match="bad"):
            next(batches)


def test_a_worker_s_error_carries_its_traceback():
    def broken(index):
        raise ValueError(threading.Lock())

    with running(Calls(broken), num_workers=1) as producer, pytest.raises(RuntimeError) as caught:
        producer.make([0], 0)
    assert "ValueError" in str(caught.value) and "in broken" in str(caught.value.__cause__)


def test_a_killed_worker_is_reported():
    with running(Pids, num_workers=1) as producer:
        os.kill(producer.make([0], 0).item(), signal.SIGKILL)
        with pytest.raises(GensocketError, match="died: Killed"):
            producer.make([0], 0)


def test_iterable_drop_last_endless_and_generator_functions():
    assert [len(b["index"]) for b in two_epochs(NoisyStream, drop_last=True)] == [4] * 10
    assert torch.cat(two_epochs(lambda: (n for n in range(5)))).tolist() == [*range(5)] * 2
    with running(NoisyStream(None), endless=True, num_workers=2) as producer:
        assert producer.endless and producer.size is None and not producer.indexed
        for _ in range(2):
            start = itertools.islice(producer.batches(0), 3)
            assert column(start, "index").tolist() == list(range(12))


def test_replacing_the_dataset_on_the_command_line():
    producer = configured(
        "producer.dataset._target_=toy_datasets.Noisy",
        "+producer.dataset.size=5",
        "producer.transform={_target_: toy_datasets.augment, _partial_: true}",
    )
    with closing(producer):
        producer.setup(torch.device("cpu"), 0)
        assert producer.size == 5 and "augmented" in producer.make([0], 0)


@pytest.mark.parametrize(
    "factory", [lambda split: [len(split)], lambda train=True: [5 if train else 4]]
)
def test_split_reaches_the_dataset(factory):
    assert [two_epochs(factory, split=split)[0].item() for split in ("train", "test")] == [5, 4]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Noisy, {"split": "test"}, "split=test cannot be passed on"),
        ([1, 2], {"split": "test"}, "split=test cannot be passed on"),
        (partial(Digits, split="train"), {"split": "test"}, "split=test cannot be passed on"),
        (Digits, {"split": "val"}, "split=train and split=test"),
        (Calls, {}, "Calls: missing a required argument: 'function'"),
        (partial(Noisy, sise=3), {}, "unexpected keyword argument 'sise'"),
        ("mnist", {}, "is a str, not a dataset"),
        ({"train": [1]}, {}, "choose one split"),
        (None, {}, "needs __getitem__ and __len__"),
        ([], {}, "is empty"),
        (iter(range(3)), {}, "gave 0 samples in epoch 1"),
        ([torch.ones(1), torch.ones(2)], {}, "cannot be stacked"),
        (NoisyStream, {"shuffle": True}, "keeps its own order"),
        (Noisy, {"endless": True}, "is for iterable datasets"),
        (Noisy, {"batch_size": 50, "drop_last": True}, "leaves no batch"),
        (Noisy, {"batch_size": 0}, "batch_size must be"),
        (Noisy, {"num_workers": -1}, "num_workers must be"),
        (Noisy, {"transform": "flip"}, "transform must be callable"),
    ],
)
def test_mistakes_are_explained(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        two_epochs(dataset, **options)


def test_a_function_that_the_config_calls_by_mistake_gets_a_hint():
    node = {
        "_target_": "gensocket.producers.dataset.DatasetProducer",
        "dataset": [1],
        "collate_fn": {"_target_": "torch.utils.data.default_collate"},
    }
    with pytest.raises(UsageError, match=r"pass collate_fn as a function.*_partial_: true"):
        build(node, "producer")
