from contextlib import closing

import numpy as np
import pytest
import torch
from host_syncs import DEVICE, host_syncs
from toy_producers import Numbers, first

import gensocket
from gensocket.kit import Splitter, UsageError
from gensocket.producers._stages.buffer import Buffer
from gensocket.producers._stages.flatten import Flatten
from gensocket.producers.shapes import Shapes
from gensocket.producers.shuffle import Shuffle
from gensocket.testing import check_producer

IDS = torch.arange(12).view(2, 6)
HIDDEN = torch.rand(2, 6, 4)
MASK = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1]])


class Sequences(gensocket.Producer):
    """Sequence n has the n % 7 tokens from 100 n on. Odd ones are padded on the left."""

    size, batch_size = 30, 4

    def __init__(self):
        self.memory = torch.zeros(4, 6, 3, dtype=torch.bfloat16)

    def make(self, indices, epoch):
        ids = torch.full((len(indices), max(n % 7 for n in indices)), -1)
        for row, n in zip(ids, indices, strict=True):
            start = n % 2 * (len(row) - n % 7)
            row[start : start + n % 7] = 100 * n + torch.arange(n % 7)
        return {
            "input_ids": ids,
            "attention_mask": (ids >= 0).long(),
            "layer.0": self.memory[: len(ids), : ids.shape[1]].copy_(ids[..., None] % 97),
            "pooled": torch.tensor(indices).float()[:, None].expand(-1, 6),
            "array": ids.numpy(),
            "name": [str(n) for n in indices],
            "index": torch.tensor(indices),
        }


def epochs(source, count=1, seed=0, **options):
    with closing(Shuffle(source=source, **options)) as stage:
        stage.setup(torch.device("cpu"), seed)
        return [list(stage.batches(epoch)) for epoch in range(count)]


def column(batches, key):
    return [item for batch in batches for item in batch[key].tolist()]


@pytest.mark.parametrize("capacity", [5, 16, 84, 85, 1000])
def test_each_real_token_comes_once_with_its_sequences_fields(capacity):
    tokens = [100 * n + place for n in range(30) for place in range(n % 7)]
    passes = epochs(Sequences(), 2, capacity=capacity, batch_size=5, flatten=True)
    for batches in passes:
        assert sorted(column(batches, "input_ids")) == tokens
        assert all(len(batch["index"]) == 5 for batch in batches[:-1])
        for batch in batches:
            ids = batch["input_ids"]
            assert batch["layer.0"].equal((ids % 97).bfloat16()[:, None].expand(-1, 3))
            assert batch["pooled"].equal((ids // 100).float()[:, None].expand(-1, 6))
            assert batch["index"].equal(ids // 100) and np.array_equal(batch["array"], ids)
            assert list(batch["name"]) == [str(n) for n in (ids // 100).tolist()]
    assert column(passes[0], "input_ids") != column(passes[1], "input_ids")


def test_wide_rows_with_holes_in_their_mask_are_copied_whole():
    hidden, mask = torch.rand(2, 6, 8192), torch.tensor([[1, 0, 1, 1, 0, 1], [1, 1, 0, 0, 1, 0]])
    source = [{"input_ids": IDS, "attention_mask": mask, "x": hidden}] * 3
    (batches,) = epochs(source, capacity=4, batch_size=3, flatten=True)
    assert sorted(column(batches, "input_ids")) == sorted(IDS[mask.bool()].tolist() * 3)
    assert all(batch["x"].equal(hidden.flatten(0, 1)[batch["input_ids"]]) for batch in batches)


def test_rows_are_mixed_as_far_as_the_buffer_reaches():
    source = [{"n": torch.arange(start, start + 10)} for start in range(0, 1000, 10)]
    (order,), (other,) = (epochs(source, seed=seed, capacity=200) for seed in (0, 1))
    served = np.array(column(order, "n"))
    assert 100 < served[:10].max() < 200 and (served - np.arange(1000)).max() < 210
    assert sorted(served) == list(range(1000)) and column(other, "n") != served.tolist()


@pytest.mark.parametrize(
    "factory",
    [
        lambda: Shuffle(source=Shapes(size=50, batch_size=8), capacity=20),
        lambda: Shuffle(source=Shapes(batch_size=4), capacity=9, batch_size=3),
        lambda: Shuffle(source=Sequences(), capacity=20, flatten=True),
    ],
)
def test_the_contract(factory):
    check_producer(factory)


def test_a_trainer_gets_whole_epochs_of_tokens(stream_dir):
    stage = Shuffle(source=Sequences(), capacity=32, batch_size=8, flatten=True)
    with gensocket.Server(stage), gensocket.Consumer(batch_size=5) as loader:
        first, second = (column(list(loader), "input_ids") for _ in range(2))
    assert sorted(first) == sorted(second) and len(set(first)) == len(first) == 85


@pytest.mark.parametrize(
    ("batch", "options", "words"),
    [
        ({"x": HIDDEN, "pad_mask": MASK}, {}, "whether 'pad_mask' marks padding"),
        ({"x": HIDDEN, "length": torch.tensor([4, 5])}, {}, "whether 'length' marks"),
        ((HIDDEN, MASK.bool()), {}, "whether '1' marks"),
        ((HIDDEN, MASK.long()), {}, "whether '1' marks"),
        ({"x": HIDDEN, "attention_mask": MASK, "b_attention_mask": MASK}, {}, "which of"),
        ({"x": HIDDEN, "y": torch.rand(2, 5, 4)}, {}, r"flatten=\[a,b\].*'y' \[2, 5, 4\]"),
        ({"image": torch.rand(2, 3, 8, 8)}, {}, "cannot tell which fields"),
        ({"label": torch.arange(2)}, {}, "cannot tell which fields"),
        ({"input_ids": IDS, "x": HIDDEN.mT}, {}, "second axis of 'x'"),
        ({"input_ids": IDS, "x": torch.rand(2, 6)}, {}, "'x' may be a number"),
        ({"input_ids": IDS, "x": gensocket.PerSample([IDS[0], IDS[1, :3]])}, {}, "padded"),
        ({"x": HIDDEN, "attention_mask": MASK - 1.0}, {}, "1 at real tokens"),
        ({"x": HIDDEN, "attention_mask": MASK[:, :5]}, {"flatten": ["x"]}, "axes differ"),
        ({"x": HIDDEN}, {"flatten": ["y"]}, "no field 'y'.*'x'"),
        ({"x": HIDDEN}, {"mask": "m"}, "no field 'm'"),
        ({"x": HIDDEN}, {"flatten": "x"}, "flatten must"),
        ({"x": HIDDEN}, {"mask": True}, "mask must"),
        ({"x": HIDDEN}, {"flatten": False, "mask": "m"}, "needs flatten"),
        ({"x": HIDDEN}, {"capacity": 1}, "at least batch_size, 2"),
    ],
)
def test_what_is_in_doubt_is_refused(batch, options, words):
    with pytest.raises(UsageError, match=words):
        epochs([batch], **{"flatten": True, **options})


def test_naming_the_fields_and_the_mask_settles_it():
    batch = {"ids": IDS, "vector": IDS.float(), "keep_mask": MASK}
    (kept,) = epochs([batch], flatten=["ids"], mask="keep_mask")
    assert sorted(column(kept, "ids")) == IDS[MASK.bool()].tolist()
    assert column(kept, "vector") == [IDS[n // 6].tolist() for n in column(kept, "ids")]
    (every,) = epochs([(IDS, MASK.bool())], flatten=True, mask=False)
    assert sorted(column(every, 0)) == list(range(12))


def test_a_column_of_binary_labels_is_not_taken_for_a_mask():
    (kept,) = epochs([{"ids": IDS, "label": torch.tensor([[0], [1]])}], flatten=["ids"])
    assert column(kept, "label") == [[n // 6] for n in column(kept, "ids")]
    assert sorted(column(kept, "ids")) == list(range(12))


def test_a_mask_under_an_encoders_key_is_found():
    (kept,) = epochs([{"ids": IDS, "big_attention_mask": MASK}], flatten=True)
    assert sorted(column(kept, "ids")) == IDS[MASK.bool()].tolist()


def test_time_first_batches_are_refused():
    loader = torch.utils.data.DataLoader(HIDDEN, 2, collate_fn=lambda rows: torch.stack(rows, 1))
    with pytest.raises(UsageError, match="rows_are_samples"):
        epochs(loader, flatten=True)


@pytest.mark.parametrize(("mask", "count"), [(MASK, 0), (MASK.to(DEVICE), 1)])
def test_tokens_stay_on_their_device_and_only_a_mask_there_is_waited_for(mask, count):
    samples = Splitter().split({"x": HIDDEN.to(DEVICE), "attention_mask": mask}, 2)
    with host_syncs() as waits:
        buffer = Buffer(12, "Shuffle")
        flat = buffer.take(buffer.add(*Flatten(None, None)(samples))).batch()
    assert flat["x"].device == DEVICE and waits.total() == count


def test_a_capacity_that_cannot_fit_is_refused_at_the_first_batch_unless_it_never_fills():
    for size in (None, 10**13):
        with pytest.raises(UsageError, match=r"GB of .* free. Lower its capacity"):
            first(Shuffle(source=Numbers(size=size), capacity=10**13), 1)
    assert len(column(first(Shuffle(source=Numbers(size=9), capacity=10**13)), "index")) == 9
