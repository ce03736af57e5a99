"""A batch size per trainer."""

import numpy as np
import pytest
import torch
from processes import DEADLINE, eventually
from sources import Numbers, in_thread, indices, status, take
from torch.utils.data import DataLoader

import gensocket
from gensocket import Consumer, PerSample, Server


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [None, 1, 4, 7, 8, 20, 50, 100])
def test_sizes_and_len_match_a_dataloader(batch_size, drop_last):
    expected = [
        len(batch) for batch in DataLoader(range(100), batch_size or 8, drop_last=drop_last)
    ]
    with (
        Server(Numbers(), slots=2, epochs=2) as server,
        Consumer(batch_size=batch_size, drop_last=drop_last) as loader,
    ):
        assert len(loader) == len(expected)
        assert [len(set(indices([batch]))) for batch in loader] == expected
        # A caller that trusts len() never reaches StopIteration, and its pass still counts.
        batches = iter(loader)
        take(batches, len(loader))
        assert server.wait(DEADLINE)


def test_a_pass_with_no_full_batch_is_an_error():
    with Server(Numbers(10)), pytest.raises(gensocket.GensocketError, match="too few samples"):
        list(Consumer(batch_size=11, drop_last=True))


def test_the_producer_refills_the_pool_while_a_large_trainer_steps():
    with Server(Numbers(1000), slots=3), Consumer(batch_size=80) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: status()["samples_made"] == 80 + 3 * 8, "a full pool")


def mixed(samples):
    return {
        "image": torch.tensor(samples)
        .float()[:, None, None, None]
        .repeat(1, 3, 2, 2)
        .to(memory_format=torch.channels_last),
        "views": [torch.tensor(samples), torch.tensor(samples) + 1000],
        "caption": tuple(f"sample {n}" for n in samples),
        "name": np.array([str(n) for n in samples]),
        "targets": PerSample({"boxes": torch.full((n % 4, 4), n), "id": n} for n in samples),
        "tokens": PerSample([n] * (n % 3) for n in samples),
        "split": "train",
    }


@pytest.mark.parametrize("made", [3, 5])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 13])
def test_lists_are_cut_with_their_tensors(made, batch_size):
    with Server(DataLoader(range(27), made, collate_fn=mixed), rows_are_samples=True):
        batches = list(Consumer(batch_size=batch_size))
    direct = DataLoader(range(27), batch_size, collate_fn=mixed)
    for got, expected in zip(batches, direct, strict=True):
        assert repr(got["targets"]) == repr(expected["targets"])
        assert got["name"].tolist() == expected["name"].tolist()
        torch.testing.assert_close(
            [got["image"], got["views"]], [expected["image"], expected["views"]]
        )
        assert got["image"].is_contiguous(memory_format=torch.channels_last)
        assert all(got[key] == expected[key] for key in ("caption", "tokens", "split"))


def zipped(samples):
    return [PerSample(field) for field in zip(*samples, strict=True)]


def test_a_detection_batch_of_loose_images_is_cut():
    samples = [(torch.full((3, 4, 2 + n), n), {"id": n}) for n in range(11)]
    with Server(DataLoader(samples, 4, collate_fn=zipped), rows_are_samples=True):
        batches = list(Consumer(batch_size=5))
    assert [[image.shape[2] - 2 for image in images] for images, _ in batches] == [
        [target["id"] for target in targets] for _, targets in batches
    ]
    assert [len(images) for images, _ in batches] == [5, 5, 1]


def loose(samples):
    return [torch.full((3, 5, 5), n) for n in samples], [{"id": n} for n in samples]


@pytest.mark.parametrize(
    ("samples", "made", "collate"),
    [
        (range(9), 4, lambda b: {"x": torch.tensor(b), "box": PerSample([n, 1, 2, 3] for n in b)}),
        ([(torch.full((2,), n), n) for n in range(9)], 2, PerSample),
        ([(torch.full((2,), n), n) for n in range(9)], 2, None),
        ([{"views": [torch.full((2,), n), torch.full((2,), -n)]} for n in range(9)], 2, None),
        ([{"texts": [f"a{n}", f"b{n}"]} for n in range(9)], 2, None),
        ([(torch.full((5,), n), {"id": n}) for n in range(9)], 2, zipped),
    ],
    ids=["boxes", "uncollated", "pair", "views", "texts", "zipped"],
)
def test_a_list_as_long_as_the_batch_is_read_rightly(samples, made, collate):
    with Server(DataLoader(samples, made, collate_fn=collate), rows_are_samples=True):
        assert repr(list(Consumer(batch_size=3))) == repr(
            list(DataLoader(samples, 3, collate_fn=collate))
        )


@pytest.mark.parametrize(
    ("made", "collate", "words"),
    [
        (8, loose, r"batch\[0\] is 8 items of one kind.*PerSample"),
        (8, lambda b: torch.zeros(35, len(b)), "35 rows in a batch of 8 samples"),
        (8, lambda b: {"crops": torch.zeros(2 * len(b))}, r"\['crops'\] has 16 rows"),
    ],
)
def test_batches_whose_samples_are_in_doubt_are_not_cut(made, collate, words):
    with Server(DataLoader(range(20), made, collate_fn=collate), rows_are_samples=True):
        for _ in range(2):  # The second time, the server has certainly seen the short last batch.
            with (
                Consumer(batch_size=2) as cut,
                pytest.raises(gensocket.GensocketError, match=words),
            ):
                list(cut)
            with Consumer(drop_last=True) as whole:
                assert len(list(whole)) == len(whole) == 20 // made


@pytest.mark.parametrize("wrap", [list, iter])
def test_drop_last_drops_only_the_last_batch(wrap):
    with Server(wrap([torch.zeros(n) for n in (4, 2, 3, 4, 1)])):
        assert [len(batch) for batch in Consumer(drop_last=True)] == [4, 2, 3, 4]


def padded(samples):
    index = torch.tensor(samples)
    return {"index": index, "data": index[:, None].repeat(1, 1 + max(samples))}


def test_padded_batches_name_the_key_and_a_size_that_works():
    with Server(DataLoader(range(100), 12, collate_fn=padded), rows_are_samples=True):
        with pytest.raises(gensocket.GensocketError, match=r"batch\['data'\].*batch_size=6"):
            list(Consumer(batch_size=7))
        assert indices(Consumer(batch_size=6)) == list(range(100))


def test_that_size_also_works_for_a_late_joiner():
    source = DataLoader(range(100), 12, shuffle=True, collate_fn=padded)
    with (
        Server(source, slots=2, rows_are_samples=True),
        Consumer(grace=0) as early,
        Consumer(batch_size=6) as late,
    ):
        batches = iter(early)
        take(batches, 3)
        joined = iter(late)
        first = take(joined, 1)
        rest = in_thread(list, batches)
        got = first + list(joined)
        rest()
        assert len(got) == len(late) and sorted(indices(got)) == list(range(100))


@pytest.mark.parametrize(
    ("batches", "words"),
    [
        ([{"x": torch.zeros(4), "w": torch.zeros(9)}] * 2, r"batch\['w'\] has 9 rows"),
        ([{"x": torch.zeros(4), "step": n} for n in range(2)], r"batch\['step'\] describes a"),
    ],
)
def test_fields_without_a_row_per_sample_are_named(batches, words):
    with Server(batches), pytest.raises(gensocket.GensocketError, match=words):
        list(Consumer(batch_size=3))
