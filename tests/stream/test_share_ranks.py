"""The ranks of one job find one stream, or are told why not."""

import json
import os

import pytest
import torch.distributed as dist
from processes import ROOT, eventually, parent
from sources import Numbers, in_thread, indices, status, take, until_waiting
from sweep_producers import starts, stop_shared_streams

import gensocket
from gensocket import Consumer, Server
from gensocket._memory import runtime
from gensocket._schedule.jobs import Cohort, ReadOptions
from gensocket._schedule.position import Position, SourceSpec
from gensocket._schedule.scheduler import Rules, Scheduler
from gensocket.status import streams

TRACED = {"_target_": "sweep_producers.Traced"}


@pytest.fixture(autouse=True)
def in_own_folder(stream_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    stop_shared_streams()


JOB = """
import json, pathlib, torch.distributed as dist, gensocket

dist.init_process_group("gloo")
rank = dist.get_rank()
config = {"_target_": "sweep_producers.Traced"}
loader = gensocket.share(config, shard="auto", device=[None, "cpu:1"][rank], steps_per_epoch=3)
seen = [index for batch in loader for index in batch["index"].tolist()]
pathlib.Path(f"rank{rank}.json").write_text(json.dumps([seen, loader.info["launcher"]]))
dist.barrier()
dist.destroy_process_group()
"""


def test_a_torchrun_job_starts_its_own_producer(processes, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "job.py").write_text(JOB)
    processes.command(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "job.py"),
        env={"PYTHONPATH": str(ROOT / "tests/support")},
    ).succeeds()
    for rank in range(2):
        result = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert result == [list(range(rank, 48, 2)), []]
    assert len(starts(tmp_path)) == 1


def _join_group(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


def _on_own_device(machine, folder, rank, device, auto):
    os.chdir(folder)
    machine.enter()
    if auto:
        _join_group(folder, rank)
    shard = "auto" if auto else (rank, 2)
    with gensocket.share(TRACED, shard=shard, device=device, steps_per_epoch=1) as loader:
        (batch,) = loader
        parent().send((runtime.index_of(batch["index"]), batch["index"].tolist()))
        parent().receive()


@pytest.mark.parametrize(("first", "auto"), [("cuda:0", False), ("cpu", True)])
def test_each_rank_gets_its_samples_on_its_own_device(processes, simulated, tmp_path, first, auto):
    ranks = [
        processes.call(_on_own_device, simulated, tmp_path, rank, device, auto)
        for rank, device in enumerate([first, "cuda:1"])
    ]
    assert ranks[0].receive() == (None if first == "cpu" else 0, list(range(0, 16, 2)))
    assert ranks[1].receive() == (1, list(range(1, 16, 2)))
    assert len(streams()) == 1


def _rank(folder, rank, name="a", before=None):
    _join_group(folder, rank)
    if before == "a failed try":
        with pytest.raises(gensocket.StreamNotFound):
            Consumer(name, shard="auto", connect_timeout=0)
    elif before == "another consumer":
        Consumer(name, shard="auto").close()
    parent().send()
    parent().receive()
    parent().send(indices(Consumer(name, shard="auto")))
    parent().receive()


def test_a_rank_that_had_to_try_again_is_in_the_same_job(processes, tmp_path):
    ranks = [processes.call(_rank, tmp_path, 0, before="a failed try")]
    ranks.append(processes.call(_rank, tmp_path, 1))
    for rank in ranks:
        rank.receive()
    with Server(Numbers(32), "a"):
        for rank in ranks:
            rank.send()
        assert sorted(ranks[0].receive() + ranks[1].receive()) == list(range(32))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "b"}, "different servers.*Rank 0 reads 'a'.*Rank 1 reads 'b'"),
        ({"before": "another consumer"}, "as different jobs"),
    ],
)
def test_ranks_that_would_wait_for_ever_are_told(processes, tmp_path, options, words):
    with Server(Numbers(), "a"), Server(Numbers(), "b"):
        ranks = [processes.call(_rank, tmp_path, 0), processes.call(_rank, tmp_path, 1, **options)]
        for rank in ranks:
            rank.receive()
        eventually(lambda: not status("a")["trainers"])
        ranks[0].send()
        until_waiting(1, "a")
        ranks[1].send()
        with pytest.raises(gensocket.GensocketError, match=words):
            ranks[1].receive()


def test_a_rank_that_attaches_again_is_not_counted_as_gone():
    scheduler = Scheduler(Rules(slots=2))
    scheduler.ready(SourceSpec())
    for rank in range(2):
        cohort = Cohort("wave", 2, 60, ticket=f"rank {rank}")
        scheduler.attach(rank, "before the group", ReadOptions(cohort=cohort))
        scheduler.attach(10 + rank, "job", ReadOptions(cohort=cohort, job="j", world_size=2), rank)
        scheduler.detach(rank)
        scheduler.ask(10 + rank, 0, Position(), exact=True)
    assert scheduler.advance(0) == []
    scheduler.attach(20, "other", ReadOptions(cohort=Cohort("wave", 2, 60, ticket="other")))
    scheduler.ask(20, 0, Position(), exact=True)
    assert {start.rank for start in scheduler.advance(0)} == {10, 11, 20}


def test_overlapping_runs_each_get_what_a_lone_one_would():
    with Server(Numbers(200)), Consumer() as alone:
        expected = [indices(alone) for _ in range(2)]
    config = {"_target_": "sources.Numbers", "size": 200}
    with gensocket.share(config) as first, gensocket.share(config) as second:
        head = take(batches := iter(first), 7)
        overlapping = in_thread(lambda: [indices(second), indices(second)])
        assert [indices(head) + indices(batches), indices(first)] == expected
        first.close()
        assert overlapping() == expected
