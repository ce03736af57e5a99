"""Trainers that take only some of a batch."""

from collections import namedtuple

import pytest
import torch
from processes import parent
from sources import in_thread

import gensocket
from gensocket import Consumer, Server
from gensocket._memory.copy import Copier

Pair = namedtuple("Pair", "image label")


class Layers(gensocket.Producer):
    size, batch_size = 24, 8

    def make(self, indices, epoch):
        index = torch.tensor(indices)
        return {
            "index": index,
            "h.0": index[:, None].repeat(1, 5),
            "h.1": index[:, None].repeat(1, 7),
            "more": {"text": [str(i) for i in indices], "mask": index > 3},
        }


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}, {"copy": False}, {"reconnect": 1}])
def test_it_gets_only_those(options):
    with Server(Layers()), Consumer(fields=["h.1", "more.text"], **options) as loader:
        found = []
        for batch in loader:
            assert list(batch) == ["h.1", "more"] and list(batch["more"]) == ["text"]
            assert batch["more"]["text"] == [str(i) for i in batch["h.1"][:, 6].tolist()]
            found += batch["h.1"][:, 0].tolist()
    assert found == list(range(24))


def test_the_others_are_not_copied(monkeypatch):
    cloned, clone = [], Copier.clone
    monkeypatch.setattr(
        Copier, "clone", lambda s, t, gpu: cloned.append(t.shape) or clone(s, t, gpu)
    )
    with Server(Layers()), Consumer(fields=["h.0"]) as loader:
        list(loader)
    assert cloned == [(8, 5)] * 3


def test_ranks_share_out_the_rows():
    def rank(number):
        with Consumer(fields=["index"], shard=(number, 2), batch_size=3) as loader:
            return [batch for batch in loader]

    with Server(Layers()):
        other = in_thread(rank, 1)
        batches = rank(0) + other()
    assert {tuple(batch) for batch in batches} == {("index",)}
    assert sorted(torch.cat([batch["index"] for batch in batches]).tolist()) == list(range(24))


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    ("build", "fields", "kind"),
    [(lambda *parts: list(parts), [1, 0], list), (Pair, ["label", "image"], tuple)],
)
def test_a_sequence_comes_in_the_order_asked_for(build, fields, kind, batch_size):
    batches = [build(torch.zeros(2, 3), torch.tensor([4, 5]))]
    with Server(batches), Consumer(fields=fields, batch_size=batch_size) as loader:
        label, image = batch = next(iter(loader))
    assert isinstance(batch, kind) and label[0] == 4 and image.shape == (batch_size or 2, 3)


def test_a_wrong_name_lists_the_fields():
    listed = "no field 'h.2'. Its fields are 'index', 'h.0', 'h.1', 'more.text', 'more.mask'"
    with Server(Layers()), pytest.raises(ValueError, match=listed):
        list(Consumer(fields=["h.0", "h.2"]))


@pytest.mark.parametrize("fields", ["index", [], [1.5], 3])
def test_fields_must_be_a_list_of_names(fields):
    with pytest.raises(ValueError, match="fields must be a list"):
        Consumer(fields=fields)


class OnDevice(Layers):
    def __init__(self, machine):
        self.place = machine.place

    def make(self, indices, epoch):
        batch = super().make(indices, epoch)
        return batch | {name: self.place(batch[name]) for name in ("h.0", "h.1")}


def read_across_a_restart(machine):
    machine.enter()
    with Server(OnDevice(machine)) as server:
        loader = Consumer(fields=["h.1"], batch_size=5, device="cpu", reconnect=20)
        found = [next(batches := iter(loader))]
        server.close()
    with Server(OnDevice(machine)), loader:
        found += batches
    parent().send([{key: value[:, 0].tolist() for key, value in b.items()} for b in found])


def test_fields_come_from_a_gpu_across_a_restart(processes, gpu_machine):
    found = processes.call(read_across_a_restart, gpu_machine).receive()
    assert found == [{"h.1": list(range(24))[at : at + 5]} for at in range(0, 24, 5)]
