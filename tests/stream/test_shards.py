"""Data-parallel trainers."""

import json

import pytest
import torch
from sources import Numbers, in_thread, indices, read_passes, read_then_wait, take
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

import gensocket
from gensocket import Consumer, ConsumerDropped, Server
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.shuffle import Shuffle


def read_steps(passes=1, **options):
    with Consumer(**options) as loader:
        return len(loader), [[indices([batch]) for batch in loader] for _ in range(passes)]


@pytest.mark.parametrize(
    ("size", "batch_size", "drop_last", "served"),
    [(101, 5, False, 101), (101, None, False, 101), (91, 5, False, 91), (101, 5, True, 90)],
)
def test_ranks_get_every_sample_and_equal_steps(size, batch_size, drop_last, served):
    options = {"batch_size": batch_size, "drop_last": drop_last, "job": "a"}
    with Server(Numbers(size), slots=2):
        ranks = [in_thread(read_steps, 2, shard=(rank, 3), **options) for rank in range(3)]
        results = [rank() for rank in ranks]
    for number in range(2):
        shapes = [[len(step) for step in passes[number]] for _, passes in results]
        assert shapes[0] == shapes[1] == shapes[2] and len(shapes[0]) == results[0][0]
        samples = [index for _, passes in results for step in passes[number] for index in step]
        assert (len(set(samples)), len(samples)) == (served, served + -served % 3)


def test_a_job_joins_late_as_one_and_gets_a_whole_epoch():
    with Server(Numbers(200), slots=2), Consumer(grace=0) as early:
        batches = iter(early)
        take(batches, 7)
        ranks = [in_thread(read_passes, shard=(rank, 2), job="a") for rank in range(2)]
        assert sorted(ranks[0]()[0] + ranks[1]()[0]) == list(range(200))


def test_a_dead_rank_takes_its_job_off_the_stream(processes):
    with Server(Numbers(1000), min_consumers=2):
        ranks = [processes.call(read_then_wait, 2, shard=(n, 2), job="a") for n in range(2)]
        other = in_thread(read_passes)
        for rank in ranks:
            rank.receive()
        ranks[1].kill()
        assert sorted(other()[0]) == list(range(1000))
        ranks[0].send()
        with pytest.raises(ConsumerDropped, match="lost rank 1"):
            ranks[0].receive()


def test_a_rank_may_finish_its_pass_after_another_has_closed():
    with Server(Numbers(48)), Consumer(shard=(1, 2), job="a") as slow:
        quick = in_thread(read_passes, shard=(0, 2), job="a")
        batches = iter(slow)
        first = take(batches, 1)
        theirs = quick()[0]
        assert sorted(theirs + indices(first) + indices(batches)) == list(range(48))


def test_ranks_must_differ_and_agree():
    with Server(Numbers()), Consumer(shard=(0, 2), batch_size=4):
        with pytest.raises(gensocket.GensocketError, match="already attached"):
            Consumer(shard=(0, 2), batch_size=4)
        with pytest.raises(gensocket.GensocketError, match="other options"):
            Consumer(shard=(1, 2), batch_size=5)


JOB = """
import json, pathlib, torch, torch.distributed as dist, gensocket

loader = gensocket.Consumer(shard="auto", batch_size=6)  # Before the group, as under Lightning.
dist.init_process_group("gloo")
try:
    gensocket.Consumer()
except gensocket.GensocketError as error:
    refusal = str(error)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
passes = []
for _ in range(2):
    passes.append([])
    for batch in loader:
        model(batch["data"]).sum().backward()
        passes[-1] += batch["index"].tolist()
pathlib.Path(f"rank{dist.get_rank()}.json").write_text(json.dumps([refusal, passes]))
dist.destroy_process_group()
"""


def test_a_torchrun_job_and_a_single_trainer_share_a_stream(processes, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with Server(Numbers(203), min_consumers=2, start_timeout=120, epochs=2, slots=2):
        job = processes.command(
            *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "job.py"),
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        single = read_passes(2, batch_size=5)
        job.succeeds()
    (refusal, first), (_, second) = (
        json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)
    )
    assert "shard='auto'" in refusal and "shard=False" in refusal
    for number in range(2):
        assert sorted(single[number]) == list(range(203))
        padded = single[number][1::2] + single[number][193:194]
        assert (first[number], second[number]) == (single[number][::2], padded)


class Strided(IterableDataset):
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(self.rank, 8, self.world_size))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def split_by_node(ranks):
    datasets = pytest.importorskip("datasets")
    split = pytest.importorskip("datasets.distributed").split_dataset_by_node
    whole = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset()
    return DataLoader(split(whole, 0, ranks), None, collate_fn=lambda row: torch.tensor([row["x"]]))


def sampled(ranks):
    return DataLoader(range(8), 2, sampler=DistributedSampler(range(8), ranks, 0))


@pytest.mark.parametrize(
    "source",
    [
        sampled,
        split_by_node,
        lambda ranks: DataLoader(
            range(8), batch_sampler=BatchSampler(sampled(ranks).sampler, 2, False)
        ),
        lambda ranks: DataLoader(Strided(0, ranks), 2),
        lambda ranks: DatasetProducer(dataset=Strided(0, ranks), num_workers=0),
        lambda ranks: Wrapper(sampled(ranks)),
        lambda ranks: Shuffle(source=sampled(ranks)),
    ],
)
def test_one_ranks_share_is_not_served_as_an_epoch(source):
    refused = pytest.raises(gensocket.GensocketError, match=r"one rank's share of 2.*shard='auto'")
    with refused, Server(source(2)), Consumer() as loader:
        list(loader)
    with Server(source(1)), Consumer() as loader:
        assert sorted(index for batch in loader for index in batch.tolist()) == list(range(8))


@pytest.mark.parametrize("name", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_auto_without_a_process_group_is_refused_under_a_launcher(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with Server(Numbers(16)), Consumer(shard="auto") as loader:
        assert len(indices(loader)) == 16
        monkeypatch.setenv(name, "2")
        for use in (len, lambda loader: next(iter(loader))):
            with pytest.raises(gensocket.GensocketError, match=f"{name}=2.*init_process_group"):
                use(loader)
