"""Weights on their way from trainers to the producer."""

import itertools
import os
import signal

import pytest
import torch
from learners import SUPPORT, Mirror, Sequential, command, fill, is_whole, model, steps
from processes import eventually, parent
from sources import Numbers, in_thread, status, take
from torch import nn
from torch.optim.swa_utils import AveragedModel

import gensocket
from gensocket import Consumer, ProducerError, Server
from gensocket.kit import Learner, UsageError
from gensocket.producers.cache import Cache
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.shuffle import Shuffle


def weights_in(batch):
    return {name: batch[name].unique().tolist() for name in ("body", "head")}


def test_samples_have_the_learners_own_weights_and_then_the_published_ones():
    trained = model(7.0)
    with Server(Mirror(max_staleness=0, learner=trained)), Consumer() as loader:
        fill(trained, 1.0)
        batch = next(batches := iter(loader))
        assert weights_in(batch) == {"body": [7], "head": [7]}
        assert batch["version"].tolist() == batch["publisher"].tolist() == [0] * 4
        assert loader.publish(trained) == 1
        fill(trained, 2.0)
        batch = next(batches)
        assert is_whole(batch) and batch["version"].tolist() == [1] * 4
        assert batch["publisher"].tolist() == [loader.publisher] * 4
    assert trained.training and all(one.requires_grad for one in trained.parameters())


def prefixed(prefix, value):
    return {prefix + name: one for name, one in model(value).state_dict().items()}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.DataParallel(model(3.0)), {"body": [3], "head": [3]}),
        (lambda: prefixed("_orig_mod.module.", 3.0), {"body": [3], "head": [3]}),
        (lambda: model(3.0).bfloat16(), {"body": [3], "head": [3]}),
        (lambda: AveragedModel(model(3.0)), {"body": [3], "head": [3]}),
        (lambda: model(3.0).named_parameters(), {"body": [3], "head": [3]}),
        (lambda: model(3.0).head, {"body": [0], "head": [3]}),
        (lambda: {"head.bias": torch.full((2,), 3.0)}, {"body": [0], "head": [0, 3]}),
    ],
)
def test_wrappers_do_not_matter_and_a_part_is_enough(make, expected):
    with Server(Mirror(max_staleness=0)), Consumer() as loader:
        loader.publish(make())
        assert weights_in(next(iter(loader))) == expected


def test_parts_add_up_for_each_publisher_alone():
    with Server(Mirror(max_staleness=0)), Consumer() as one, Consumer() as other:
        one.publish(model(1.0))
        for value in range(2, 9):
            one.publish(model(value).head)
        other.publish(model(9.0).head)
        eventually(lambda: len(status()["publishers"]) == 2)
        got = {int(b["publisher"][0]): weights_in(b) for b in take(iter(one), 3)}
        assert got == {
            one.publisher: {"body": [1], "head": [8]},
            other.publisher: {"body": [0], "head": [9]},
        }


def tied():
    made = nn.ModuleDict({"body": nn.Linear(4, 4, False), "head": nn.Linear(4, 4, False)})
    made.head.weight = made.body.weight
    return fill(made, 0.0)


@pytest.mark.parametrize(
    ("learner", "given", "message"),
    [
        (model, lambda: model(width=5), r"'body.weight' has shape \(5, 5\), and its own \(4, 4\)"),
        (model, lambda: {"tail.scale": torch.ones(1)}, "it has no 'tail.scale'"),
        (model, lambda: model().state_dict() | {"x": torch.ones(1)}, "it has no 'x'"),
        (model, lambda: {"model": model().state_dict()}, "Cannot publish 'model'"),
        (model, lambda: "model.pt", "takes a module or a state dict, not a str"),
        (model, nn.ReLU, "no weights"),
        (tied, lambda: nn.Linear(4, 4, False), "several places"),
        (tied, lambda: {"body.weight": torch.ones(4, 4), "head.weight": torch.eye(4)}, "differ"),
    ],
)
def test_weights_that_do_not_fit_are_the_trainers_error(learner, given, message):
    with Server(Mirror(max_staleness=0, learner=learner())), Consumer() as loader:
        with pytest.raises(UsageError, match=message):
            loader.publish(given())
        assert loader.publish(fill(learner(), 1.0)) == 1
        assert weights_in(next(iter(loader))) == {"body": [1], "head": [1]}


def test_a_submodule_is_not_taken_for_the_layer_that_has_its_names():
    trained = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
    learner = nn.ModuleDict({"0": trained[0], "1": trained[1]})
    with Server(Mirror(learner=learner)), Consumer() as loader:
        with pytest.raises(UsageError, match="several places"):
            loader.publish(trained[1])
        assert loader.publish(dict(trained[1].state_dict())) == 1


def test_weights_with_nans_lose_their_turn():
    with Server(Mirror(max_staleness=0)), Consumer() as loader, Consumer() as diverged:
        diverged.publish(model(torch.nan))
        eventually(lambda: status()["publishers"])
        assert all(is_whole(b) and b["version"][0] == at for b, at in take(steps(loader), 4))
        loader.close()
        with pytest.raises(UsageError, match="NaN"):
            take(diverged, 3)


def test_a_layer_may_have_a_wrappers_name():
    learner = model()
    learner.head.module = model().head
    with Server(Mirror(max_staleness=0, learner=learner)), Consumer() as loader:
        loader.publish({"head.bias": torch.ones(2)})
        loader.publish({"head.module.bias": -torch.ones(2)})
        assert weights_in(next(iter(loader)))["head"] == [-1, 1]


def test_a_producer_with_no_learner_takes_no_weights():
    with Server(Numbers()), Consumer() as loader, pytest.raises(UsageError, match="learner="):
        loader.publish(model())


def test_a_learner_may_be_a_config_or_a_function():
    config = {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 2}
    assert Learner(config).latest().weight.shape == (2, 3)
    assert not Learner(model).latest().training
    assert list(Learner(model).latest()) == ["body", "head"]
    for wrong in ("resnet18", {"in_features": 3}, nn.LazyLinear(2)):
        with pytest.raises(UsageError, match="learner"):
            Learner(wrong)


@pytest.mark.parametrize("bound", [0, 1, 3])
@pytest.mark.parametrize(
    ("publishes", "options"),
    [
        (1, {}),
        (4, {}),
        (4, {"copy": False}),
        (1, {"batch_size": 1}),
        (2, {"batch_size": 7}),
        (4, {"fields": ["index", "body", "head", "version"]}),
    ],
)
def test_no_rhythm_gets_a_stale_sample_or_loses_one(bound, publishes, options):
    with Server(source := Mirror(30, max_staleness=bound)), Consumer(**options) as loader:
        got = []
        for batch, latest in steps(TwoPasses(loader), publishes=publishes):
            assert is_whole(batch) and latest - batch["version"].min() <= bound
            got += batch["index"].tolist()
        assert sorted(got[:30]) == sorted(got[30:]) == list(range(30))
        assert publishes > 1 or options or source.made <= 2 * 8 + bound


class TwoPasses:
    def __init__(self, loader):
        self.publish, self._passes = loader.publish, itertools.chain(loader, loader)

    def __iter__(self):
        return self._passes


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}])
def test_a_sequential_sources_stale_samples_are_dropped_and_counted(options):
    with Server(Sequential(max_staleness=1)), Consumer(**options) as loader:
        got = []
        for batch, latest in take(steps(loader, publishes=3), 12):
            assert is_whole(batch) and latest - batch["version"].min() <= 1
            got += batch["index"].tolist()
        assert got == sorted(set(got)) and len(got) + loader.missed == got[-1] + 1


@pytest.mark.parametrize("bound", [None, 0, 2])
def test_publishers_take_turns_and_every_trainer_gets_every_batch(bound):
    with Server(Mirror(max_staleness=bound), min_consumers=3, slots=2):
        loaders = [Consumer() for _ in range(3)]

        def train(loader, publishes):
            with loader:
                return [batch for batch, _ in take(steps(loader, publishes=publishes), 20)]

        runs = [in_thread(train, *job) for job in zip(loaders, [1, 1, 0], strict=True)]
        one, other, watcher = (run() for run in runs)
    turns = [int(batch["publisher"][0]) for batch in watcher[8:16]]
    assert {*turns} == {loader.publisher for loader in loaders[:2]} and turns[2:] == turns[:-2]
    for got in (one, other, watcher):
        assert all(map(is_whole, got))
        assert torch.cat([batch["index"] for batch in got]).tolist() == list(range(80))


def test_one_thread_can_read_for_two_publishers_with_no_staleness():
    with Server(Mirror(max_staleness=0)), Consumer(join="now") as one, Consumer() as other:
        for pair in take(zip(steps(one), steps(other), strict=False), 12):
            for loader, (batch, latest) in zip((one, other), pair, strict=True):
                assert batch["publisher"][0] != loader.publisher or batch["version"][0] == latest


@pytest.mark.parametrize(
    ("source", "bound", "publishes"), [(Mirror, 1, 2), (Mirror, 0, 1), (Sequential, 0, 1)]
)
def test_the_ranks_of_a_job_stay_in_step_when_one_publishes(source, bound, publishes):
    def rank(number):
        with Consumer(shard=(number, 2), steps_per_epoch=6, batch_size=2) as loader:
            return [batch for batch, _ in steps(loader, publishes=publishes * (number == 0))]

    with Server(source(24, max_staleness=bound)):
        first, second = (run() for run in [in_thread(rank, number) for number in range(2)])
    for got in (first, second) if publishes == 1 else (first,):
        assert all(step * publishes - b["version"].min() <= bound for step, b in enumerate(got))
    assert sorted(torch.cat([batch["index"] for batch in first + second])) == list(range(24))


def test_real_samples_mix_with_steered_ones():
    def unstamped(batch):
        return {
            "body": -torch.ones(len(batch["index"]), 2),
            "head": -torch.ones(len(batch["index"]), 2),
        }

    real = Map(source=Numbers(), function=unstamped)
    with Server(Mix(sources={"real": real, "made": Mirror(max_staleness=0)})), Consumer() as loader:
        for batch, latest in take(steps(loader), 6):
            assert is_whole(batch) and set(batch["version"].tolist()) == {-1, latest}


def test_a_stage_that_keeps_samples_refuses_a_bound():
    with Server(Shuffle(source=Mirror(max_staleness=2))), Consumer() as loader:  # noqa: SIM117
        with pytest.raises(ProducerError, match="keeps samples for later"):
            next(iter(loader))


def test_peek_leaves_out_what_was_made_again_for_one_trainer():
    with Server(Mirror(max_staleness=0)), Consumer() as loader:
        loader.publish(model(1.0))
        batches = iter(loader)
        next(batches)
        loader.publish(model(2.0))
        next(batches)
        assert gensocket.peek()["version"].unique().tolist() == [2]


def publish_for_ever(width):
    trained = model(width=width)
    with Consumer() as loader:
        for version in itertools.count(1):
            loader.publish(fill(trained, version))
            if version == 3:
                parent().send()


def test_a_publisher_that_is_killed_tears_nothing_and_is_forgotten(processes):
    with Server(Mirror(width=512), slots=1), Consumer() as loader:
        batches = iter(loader)
        for _ in range(3):
            publisher = processes.call(publish_for_ever, 512)
            publisher.receive()
            for is_alive in (True, False):
                for batch in batches:
                    assert is_whole(batch)
                    if bool(batch["version"][0]) == is_alive:
                        break
                publisher.kill()
        assert status()["publishers"] == []


def test_large_weights_are_copied_whole_by_several_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with Server(Mirror(width=3001, max_staleness=0)), Consumer() as loader:
        assert all(is_whole(batch) for batch, _ in take(steps(loader, model(width=3001)), 6))


def test_publishing_reuses_its_memory():
    with Server(Mirror()), Consumer() as loader:
        got = steps(loader)
        take(got, 3)
        before = len(os.listdir("/proc/self/fd"))
        assert all(is_whole(batch) for batch, _ in take(got, 100))
        assert len(os.listdir("/proc/self/fd")) - before < 8 * 4


def test_the_next_server_gets_the_weights_that_the_last_one_had(processes):
    server = processes.serve(*command(max_staleness=0), cwd=SUPPORT)
    with Consumer(reconnect=60) as loader:
        next(batches := iter(loader))
        loader.publish(model(1.0))
        loader.publish(model(2.0).head)
        server.process.send_signal(signal.SIGKILL)
        server.wait()
        assert loader.publish(model(3.0).head) == 3
        processes.serve(*command(max_staleness=0), cwd=SUPPORT)
        batch = next(batches)
        assert weights_in(batch) == {"body": [1], "head": [3]} and batch["version"][0] == 3


def test_status_has_each_publishers_version_and_staleness(processes):
    with Server(Mirror(max_staleness=0)), Consumer(label="student") as loader:
        take(steps(loader), 4)
        [shown] = status()["publishers"]
        assert (shown["id"], shown["version"], shown["staleness"]) == (loader.publisher, 3, 0)
        assert shown["name"].startswith("student")


def test_a_stream_that_follows_weights_has_no_fixed_order():
    with Server(Mirror(8), seed=1):
        with Consumer(order="fixed") as loader, pytest.raises(UsageError, match="published"):
            next(iter(loader))
        with Consumer() as loader:
            assert len(list(loader)) == 2


def test_its_samples_cannot_be_cached(tmp_path):
    with pytest.raises(UsageError, match="has a learner"):
        Cache(source=Mirror(8), path=tmp_path)


def test_a_bound_that_cannot_be_kept_is_an_error():
    without = Map(source=Mirror(max_staleness=1), function=lambda batch: {"x": batch["body"]})
    with Server(without), Consumer() as loader, pytest.raises(ProducerError, match="stamp"):
        next(iter(loader))

    class Forgetful(Mirror):
        def make(self, indices, epoch):
            return self.learner.stamp({"index": torch.tensor(indices)})

    with Server(Forgetful(max_staleness=1)), Consumer() as loader:  # noqa: SIM117
        with pytest.raises(UsageError, match=r"learner.latest\(\)"):
            take(steps(loader), 5)


def test_a_shared_producer_takes_weights():
    with gensocket.share(Mirror(16, max_staleness=1), seed=0) as loader:
        assert all(is_whole(b) and at - b["version"][0] <= 1 for b, at in steps(loader))


def placed(machine, value):
    module = nn.Module()
    module.register_buffer("weight", machine.place(torch.full((1024,), float(value))))
    return module


class OnDevice(gensocket.Producer):
    def __init__(self, machine):
        self.learner = Learner(placed(machine, 0), 0, copy=False)

    def make(self, indices, epoch):
        return self.learner.stamp({"weight": self.learner.latest().weight[None]})


def serve_on_device(machine):
    machine.enter()
    with Server(OnDevice(machine)):
        parent().receive()


def publish_from_device(machine):
    machine.enter()
    with Consumer() as loader:
        batches, got = iter(loader), []
        for version in range(1, 6):
            loader.publish(placed(machine, version))
            got.append(next(batches)["weight"].cpu().unique().tolist())
    return got, machine.counts["transfers"]


def test_weights_go_from_gpu_to_gpu_without_the_host(processes, gpu_machine):
    processes.call(serve_on_device, gpu_machine)
    got = processes.call(publish_from_device, gpu_machine).receive()
    assert got == ([[1], [2], [3], [4], [5]], 0)
