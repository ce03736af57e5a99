import random

import numpy as np
import pytest
import torch
from host_syncs import DEVICE, host_syncs

from gensocket import PerSample
from gensocket._base.errors import UsageError
from gensocket._batch.compare import difference
from gensocket.kit import Splitter
from gensocket.producers._stages.buffer import Buffer

DTYPES = (torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64)


def batch_of(numbers):
    index = torch.tensor(numbers)
    return {
        "tensors": {str(dtype): (index % 7).to(dtype) for dtype in DTYPES},
        "strided": torch.stack([index, -index]).T.double(),
        "array": np.array(numbers, np.float32),
        "text": np.array([str(number) for number in numbers]),
        "names": tuple(str(number) for number in numbers),
        "ragged": PerSample(torch.arange(number % 5) for number in numbers),
        "unit": "metres",
    }


def split(batch, count):
    return Splitter().split(batch, count)


def test_rows_of_every_kind_survive_growth_and_reuse():
    chance, buffer, held = random.Random(0), Buffer(37, "Stage"), {}
    for start in range(0, 2000, 20):
        if count := min(chance.randint(1, 9), 37 - len(held)):
            numbers = list(range(start, start + count))
            held.update(zip(buffer.add(split(batch_of(numbers), count)), numbers, strict=True))
        rows = chance.choices(list(held), k=6)
        taken = buffer.take(rows).batch()
        expected = split(batch_of([held[row] for row in rows]), 6).batch()
        assert taken.pop("text").tolist() == expected.pop("text").tolist()
        assert not difference(taken, expected)
        taken["ragged"][0].fill_(-1), taken["array"].fill(-1), taken["strided"].fill_(-1)
        gone = list(set(rows[:4]))
        buffer.remove(gone)
        held = {row: number for row, number in held.items() if row not in gone}
        assert all(row < 37 + 16 for row in held)


def test_samples_of_another_shape_are_served_only_with_their_like():
    buffer = Buffer(8, "Stage")
    short, long = (buffer.add(split({"x": torch.ones(2, width)}, 2)) for width in (3, 5))
    assert buffer.take(long).batch()["x"].shape == (2, 5)
    with pytest.raises(UsageError, match=r"Stage joins samples.*'x'.*padding"):
        buffer.take(short + long)
    buffer.remove(long)
    again = buffer.add(split({"x": torch.zeros(2, 3)}, 2))
    assert buffer.take(short + again).batch()["x"].sum(1).tolist() == [3, 3, 0, 0]


def test_each_field_stays_on_its_device_and_the_host_never_waits():
    buffer = Buffer(10**12, "Stage")
    samples = split({"x": torch.empty(4, 3, device=DEVICE), "index": torch.arange(4)}, 4)
    with host_syncs() as waits:
        rows = buffer.add(samples) + buffer.add(samples)
        batch = buffer.take(rows[3:6]).batch()
    assert not waits
    assert batch["x"].device == DEVICE and batch["index"].tolist() == [3, 0, 1]


def test_a_buffer_too_large_for_memory_names_capacity():
    wide = torch.zeros(()).expand(2**20, 2**35)
    with pytest.raises(UsageError, match="Lower its capacity"):
        Buffer(2**20, "Stage").add(split({"x": wide}, 2**20))
