"""Who waits for whom."""

import signal

import pytest
from processes import eventually
from sources import (
    Numbers,
    in_thread,
    indices,
    read_passes,
    read_then_wait,
    status,
    take,
    until_waiting,
)

from gensocket import Consumer, ConsumerDropped, Producer, Server


def test_min_consumers_starts_everyone_on_the_same_sample():
    with Server(Numbers(), min_consumers=2):
        first = in_thread(read_passes)
        until_waiting()
        assert read_passes() == first()


def test_start_timeout_starts_without_the_rest_and_says_so(caplog):
    with Server(Numbers(), min_consumers=3, start_timeout=0.1):
        assert sorted(read_passes()[0]) == list(range(100))
    assert "Only 1 of 3 trainers" in caplog.text


@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_skipping_trainer_holds_no_one_up_and_counts_its_losses(batch_size):
    with Server(Numbers(400), slots=2), Consumer(on_lag="skip", batch_size=batch_size) as loader:
        batches = iter(loader)
        got = take(batches, 2)
        assert all(sorted(samples) == list(range(400)) for samples in read_passes(3))
        got = indices(got + list(batches))
        assert len(got) == len(set(got)) and len(got) + loader.missed == 400
        assert loader.missed > 300
        missed = loader.missed
        assert len(indices(loader)) == 400 and loader.missed == missed, "alone, it loses nothing"


def test_a_stopped_skipping_trainer_holds_no_one_up_and_reads_nothing_torn(processes):
    with Server(Numbers(4000, width=4096), slots=2, min_consumers=2):
        skipper = processes.call(read_passes, 2, on_lag="skip")
        with Consumer(grace=0) as loader:
            for step, _ in enumerate(loader):
                skipper.signal(signal.SIGSTOP if step % 20 < 10 else signal.SIGCONT)
        skipper.signal(signal.SIGCONT)
        assert all(0 < len(set(samples)) == len(samples) for samples in skipper.receive())


@pytest.mark.parametrize("grace", [0.2, 0])
def test_a_trainer_between_passes_loses_its_place_after_grace(caplog, grace):
    with Server(Numbers(), min_consumers=2), Consumer(grace=grace) as loader:
        other = in_thread(read_passes, 5)
        indices(loader)
        other()
        assert sorted(indices(loader)) == list(range(100))
    assert (caplog.text.count("so the stream moved on") == 2) == (grace > 0)


def test_within_grace_a_trainer_keeps_its_place():
    with Server(Numbers(), min_consumers=2), Consumer() as loader:
        other = in_thread(read_passes, 2)
        first = indices(loader)
        until_waiting()
        assert [first, indices(loader)] == other()


def test_a_dropped_trainers_borrowed_batch_stays_though_an_epochs_end_takes_its_slot():
    class Single(Producer):
        def batches(self, epoch):
            yield Numbers().make([epoch], 0)

    with Server(Single(), slots=1, max_stall=0.2), Consumer(copy=False) as stalled:
        borrowed = next(_held := iter(stalled))
        assert read_passes(4, join="epoch")[-1] > [2]
        assert indices([borrowed]) == [0]


def test_max_stall_drops_only_a_trainer_that_makes_others_wait(processes):
    with Server(Numbers(1000, shuffle=False), max_stall=0.3, slots=2):
        stalled = processes.call(read_then_wait, 3)
        stalled.receive()
        uptime = status()["uptime"]
        eventually(lambda: status()["uptime"] > uptime + 0.8)
        assert len(status()["trainers"]) == 1
        assert sorted(read_passes()[0]) == list(range(1000))
        stalled.send()
        with pytest.raises(ConsumerDropped, match="max_stall"):
            stalled.receive()


def train_and_validate(interval):
    train, validation = Consumer("train"), Consumer("validation", grace=0)
    epochs, checks, step = [], [], 0
    for _ in range(3):
        epochs.append([])
        for batch in train:
            epochs[-1] += indices([batch])
            if (step := step + 1) % interval == 0:
                checks.append(indices(validation))
    return epochs, checks


def test_two_trainers_validate_at_different_intervals(processes):
    with (
        Server(Numbers(240), "train", min_consumers=2, slots=3),
        Server(Numbers(90, shuffle=False), "validation", slots=3),
    ):
        trainers = {n: processes.call(train_and_validate, n) for n in (7, 30)}
        for interval, trainer in trainers.items():
            epochs, checks = trainer.receive()
            assert [sorted(epoch) for epoch in epochs] == [list(range(240))] * 3
            assert checks == [list(range(90))] * (90 // interval)
