"""Rows of a table, with lists and empty cells, arrive as they were."""

import datasets
import pytest
import torch

from gensocket import Consumer, Server
from gensocket.producers._dataset.collating import collate
from gensocket.producers.dataset import DatasetProducer

COLUMNS = {
    "box": [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5], [6.5, 7.5], [8.5, 9.5]],
    "ids": [[1, 2], [3, 4], [5], [6, 7, 8], [9]],
    "tags": [["a", "b"], ["c", "d"], ["e"], [], ["f"]],
    "title": [None, None, "x", None, "y"],
    "price": [None, None, 1.5, None, 2.5],
    "votes": [1, 2, None, 4, 5],
}


def plain(cell):
    cell = cell.tolist() if isinstance(cell, torch.Tensor) else cell
    return None if cell != cell or cell == "" else cell


@pytest.mark.parametrize(("streams", "batch_size"), [(False, None), (False, 3), (True, None)])
def test_each_sample_keeps_its_cells(streams, batch_size):
    table = datasets.Dataset.from_dict(COLUMNS)
    table = table.to_iterable_dataset() if streams else table
    producer = DatasetProducer(dataset=table, batch_size=2, shuffle=False)
    with Server(producer), Consumer(batch_size=batch_size) as loader:
        batches = list(loader)
    assert {name: [plain(x) for b in batches for x in b[name]] for name in COLUMNS} == COLUMNS
    assert batches[0]["title"][:2] == ["", ""] and batches[0]["price"][:2].isnan().all()
    assert batches[0]["box"].shape == (batch_size or 2, 2)


def test_a_sample_s_views_are_each_stacked():
    batch = collate([{"views": [torch.full((4,), n), torch.full((1,), -n)]} for n in range(3)])
    assert [view[:, 0].tolist() for view in batch["views"]] == [[0, 1, 2], [0, -1, -2]]
