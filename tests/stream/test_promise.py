"""A seed is a promise: whatever happens around it, a trainer gets the bytes of a lone one."""

import itertools
import json
import random
import time

import numpy as np
import pytest
import torch
from processes import eventually
from sources import Numbers, in_thread, indices, read_passes, status, take
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import gensocket
from gensocket import Consumer, Server
from gensocket.kit import derive_seed
from gensocket.producers.replay import Replay

SIZE, STEPS = 45, 40


class Indexed(gensocket.Producer):
    batch_size, shuffle = 4, True

    def __init__(self, size):
        self.size = size

    def setup(self, device, seed):
        self.seed = seed

    def make(self, indices, epoch):
        return torch.tensor([derive_seed(self.seed, epoch, index) for index in indices])


class Sequential(gensocket.Producer):
    def __init__(self, endless):
        self.endless = endless

    def setup(self, device, seed):
        self.seed = seed

    def batches(self, epoch):
        self.random = random.Random(derive_seed(self.seed, epoch))
        for _ in itertools.count() if self.endless else range(11):
            yield torch.tensor([self.random.getrandbits(60) for _ in range(4)])


class Augmented:
    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index + random.random() + np.random.rand() + self.own.random() + torch.rand(())


class Streamed(IterableDataset):
    def __iter__(self):
        return map(Augmented().__getitem__, range(SIZE // 2))


def weighted():
    generator = torch.Generator().manual_seed(2)
    sampler = WeightedRandomSampler(torch.arange(1, SIZE + 1), SIZE, generator=generator)
    return DataLoader(Augmented(), 4, sampler=sampler, num_workers=1, generator=generator)


SOURCES = {
    "indexed": lambda: Indexed(SIZE),
    "endless": lambda: Indexed(None),
    "sequential": lambda: Sequential(endless=False),
    "endless sequential": lambda: Sequential(endless=True),
    "loader": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "workers": lambda: DataLoader(
        Augmented(), 4, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "own sampler": weighted,
    "iterable": lambda: DataLoader(Streamed(), 4, num_workers=2, persistent_workers=True),
}


def serve(kind):
    gensocket.serve(SOURCES[kind](), seed=5, slots=3)


def lines(path):
    *whole, _ = path.read_text().split("\n") if path.exists() else [""]
    return [json.loads(line) for line in whole]


def train(path, options, pause):
    """It notes each batch with its state, and goes on from the last that it had noted."""
    done = lines(path)
    path.write_text("".join(json.dumps(line) + "\n" for line in done))
    with Consumer(reconnect=60, grace=1, **options) as loader, path.open("a", buffering=1) as log:
        if done:
            loader.load_state_dict(done[-1][1])
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for batch in itertools.islice(batches, STEPS - len(done)):
            log.write(json.dumps([batch.numpy().tobytes().hex(), loader.state_dict()]) + "\n")
            time.sleep(pause)


@pytest.mark.parametrize("kind", SOURCES)
def test_under_joins_kills_resumes_and_restarts_each_has_a_lone_ones_bytes(
    processes, tmp_path, kind
):
    rng = random.Random(kind)
    choices = [{}, {"batch_size": 3}, {"on_lag": "own_pace", "order": "fixed"}, {}]
    paths = [tmp_path / f"trainer-{number}" for number in range(len(choices))]
    with Server(SOURCES[kind](), seed=5):
        train(tmp_path / "own size", choices[1], 0)
    with Server(SOURCES[kind](), seed=5):
        train(tmp_path / "whole", {}, 0)

    def start(number):
        trainers[number] = processes.call(train, paths[number], choices[number], rng.random() / 200)

    def progress():
        return sum(len(lines(path)) for path in paths)

    server, trainers = processes.call(serve, kind), {}
    start(0)
    for event in rng.sample(["join"] * 3 + ["kill"] * 4 + ["restart"] * 2, 9):
        goal = min(progress() + rng.randint(3, 12), STEPS * len(trainers))
        eventually(lambda: progress() >= goal)  # noqa: B023
        if event == "join":
            start(len(trainers))
        elif event == "kill":
            trainers[number := rng.randrange(len(trainers))].kill()
            start(number)
        else:
            server.kill()
            server = processes.call(serve, kind)
    for number, trainer in trainers.items():
        trainer.receive()
        alone = lines(tmp_path / ("own size" if number == 1 else "whole"))
        assert [line[0] for line in lines(paths[number])] == [line[0] for line in alone]


class Permuting:
    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(np.random.permutation(SIZE).tolist())


def serve_permuted():
    gensocket.serve(DataLoader(range(SIZE), 4, sampler=Permuting()), seed=5)


def test_a_sampler_that_draws_from_numpy_is_seeded_or_refused(processes):
    def passes():
        with Consumer() as loader:
            return [torch.cat(list(loader)).tolist() for _ in range(3)]

    server = processes.call(serve_permuted)
    first = passes()
    assert passes() == first and first[0] != first[1]
    server.kill()
    refusal = pytest.raises(gensocket.ProducerError, match="seeded generator of its own")
    with Server(DataLoader(range(SIZE), 4, sampler=Permuting()), seed=5), refusal:
        passes()


class NoLength:
    def __iter__(self):
        return (int(torch.randint(SIZE, ())) for _ in range(70))


@pytest.mark.parametrize("options", [{"sampler": NoLength()}, {"shuffle": True}])
def test_a_loader_with_no_index_lists_gives_a_second_trainer_the_same_epochs(options):
    def passes():
        with Consumer() as loader:
            return [torch.cat(list(loader)).tolist() for _ in range(2)]

    source = DataLoader(torch.arange(SIZE)[:, None], None, num_workers=1, **options)
    with Server(source, seed=5, slots=2):
        first = passes()
        assert passes() == first and first[0] != first[1]


def test_a_latecomer_starts_from_the_first_batch_and_they_share_once_it_has_caught_up(caplog):
    with Server(source := Numbers(800), seed=1, epochs=2), Consumer() as early:
        head = indices(take(batches := iter(early), 20))
        late = in_thread(read_passes, 2)
        eventually(lambda: status()["samples_made"] >= 2 * 160)
        assert [head + indices(batches), indices(early)] == late()
    assert len(source.made) <= 2 * 800 + 20 * 8 and not caplog.records


def test_one_that_is_far_behind_is_told_once_what_that_costs(caplog):
    with Server(Numbers(800), seed=1), Consumer() as early:
        first = indices(early)
        next(batches := iter(early))
        with Consumer(grace=0) as late:
            found = indices(take(again := iter(late), 50))
            eventually(lambda: "made for it alone" in caplog.text)
            assert found + indices(again) == first
        batches.close()
    assert caplog.text.count("order='any'") == 2, "once by the server, and once by the trainer"


def test_a_look_at_the_first_batches_uses_up_no_epoch_but_a_second_does():
    with Server(source := Numbers(800), seed=1):
        expected = read_passes(2)
    with Server(source := Numbers(800), seed=1, epochs=1), Consumer() as loader:
        take(loader, 3)
        assert indices(loader) == expected[0] and len(source.made) == 800
    with Server(Numbers(800), seed=1), Consumer() as loader:
        take(loader, 1), take(loader, 1)
        assert indices(loader) == expected[1]


def test_nothing_is_made_of_the_next_epoch_after_a_break_until_it_is_asked_for():
    with Server(source := Numbers(800), seed=1), Consumer() as loader:
        take(loader, 10)
        eventually(lambda: status()["state"] == "idle" == status()["trainers"][0]["state"])
        assert {epoch for epoch, _ in source.made} == {0}


def test_in_any_order_a_latecomer_shares_at_once_and_changes_nothing():
    with Server(Numbers(800), seed=1):
        expected = read_passes(2)
    with Server(source := Numbers(800), seed=1), Consumer() as fixed, Consumer(order="any") as late:
        head = take(batches := iter(fixed), 50)
        pairs = list(zip(batches, joined := iter(late), strict=False))
        assert len(source.made) <= 800 + 2 * 8 * 8
        assert sorted(indices([*(theirs for _, theirs in pairs), *joined])) == list(range(800))
        assert [indices(head + [ours for ours, _ in pairs]), indices(fixed)] == expected


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (lambda: iter([torch.ones(2)] * 9), "one-shot"),
        (lambda: Replay(source=Numbers(), reuse="auto", shift=0), "depend on timing"),
    ],
)
def test_a_source_that_cannot_repeat_is_read_in_any_order(source, why):
    with Server(source(), seed=1):
        with pytest.raises(gensocket.GensocketError, match=why):
            list(Consumer(order="fixed"))
        assert len(take(Consumer(), 5)) == 5
