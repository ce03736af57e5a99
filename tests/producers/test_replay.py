import collections
import itertools
import threading

import pytest
import torch
from toy_producers import Counting, Numbers, ReadsAhead, Skipping, column, first, running

from gensocket import PerSample
from gensocket._base.errors import UsageError
from gensocket.producers.replay import Replay
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer


@pytest.mark.parametrize(
    "source",
    [
        lambda: Shapes(batch_size=5),
        lambda: Numbers(size=21, shuffle=True),
        lambda: Skipping(size=21),
        lambda: Counting(size=21),
        lambda: Replay(source=Counting()),
    ],
)
def test_contract(source):
    check_producer(lambda: Replay(source=source(), capacity=16, batch_size=8))


@pytest.mark.parametrize("source", [Numbers, Counting])
@pytest.mark.parametrize(("reuse", "capacity"), [(1, 8), (3, 8), (5, 30), (4, 1000)])
def test_each_sample_is_served_exactly_reuse_times(source, reuse, capacity):
    batches = first(Replay(source=source(size=50), reuse=reuse, capacity=capacity, batch_size=8))
    assert collections.Counter(column(batches, "index")) == dict.fromkeys(range(50), reuse)
    assert {len(batch["index"]) for batch in batches[:-1]} == {8}


def test_a_seed_gives_the_samples_that_it_gave_in_the_first_release():
    replay = Replay(source=Numbers(size=10, shuffle=True), reuse=3, capacity=6)
    with running(replay, epoch=1, seed=7) as batches:
        served = column(list(batches), "index")
        assert replay.info()["reuse_reached"] == 3
    assert "".join(map(str, served)) == "752443955479307636080192168281"


def test_the_buffer_fills_while_in_use_and_stays_bounded():
    source, uses, held = Numbers(), collections.Counter(), []
    with running(Replay(source=source, reuse=8, capacity=40, batch_size=16)) as batches:
        for number, batch in enumerate(itertools.islice(batches, 200), 1):
            assert len(batch["index"].unique()) == 16
            uses.update(batch["index"].tolist())
            held.append(sum(count < 8 for count in uses.values()))
            assert source.made <= 16 + 4 * number + 2 * source.batch_size
    assert 35 <= max(held) <= 40
    assert source.made <= 200 * 16 / 8 + 40 + 2 * source.batch_size


def test_the_source_works_while_the_buffer_is_read():
    started, release = threading.Event(), threading.Event()

    class Slow(Numbers):
        def make(self, indices, epoch):
            if indices[0]:
                started.set()
                assert release.wait(30)
            return super().make(indices, epoch)

    source = Slow(batch_size=32)
    with running(Replay(source=source, batch_size=4)) as batches:
        next(batches)
        assert started.wait(30)
        assert len(list(itertools.islice(batches, 10))) == 10
        release.set()
    assert len(source.threads) == 1


def test_the_source_keeps_its_read_ahead_and_is_closed():
    source = ReadsAhead()
    first(Replay(source=source), 20)
    assert (source.calls, source.open) == (1, 0)


def test_an_error_of_the_source_is_raised():
    class Failing(Numbers):
        def make(self, indices, epoch):
            raise KeyError("no such sample")

    with pytest.raises(KeyError, match="no such sample"):
        first(Replay(source=Failing()), 1)


def test_each_use_is_a_fresh_shift_of_the_same_image():
    [original] = first(Shapes(size=1))
    padded = torch.nn.functional.pad(original["image"], [4] * 4, mode="replicate")[0]
    crops = [padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    [batch] = first(Replay(source=Shapes(size=1), reuse=20, shift=0.125, flip=True))
    plain = [any(image.equal(crop) for crop in crops) for image in batch["image"]]
    mirrored = [any(image.flip(2).equal(crop) for crop in crops) for image in batch["image"]]
    assert all(a or b for a, b in zip(plain, mirrored, strict=True))
    assert not all(plain) and not all(mirrored)
    assert len(batch["image"].unique(dim=0)) > 15
    assert batch["label"].tolist() == original["label"].tolist() * 20


def scenes(**more):
    mask = torch.arange(64).view(1, 8, 8).repeat(4, 1, 1)
    image = mask[:, None].repeat(1, 3, 1, 1).float()
    return [{"image": image, "mask": mask, "label": torch.arange(4), "name": list("abcd"), **more}]


def test_no_pixel_changes_unless_asked_and_then_masks_follow():
    [made] = scenes()
    for options in ({}, {"shift": 0.3}, {"flip": True}, {"shift": 0.3, "transform": torch.clone}):
        keep = ["mask"] * ("transform" in options)
        batches = first(Replay(source=scenes(), keep=keep, **options))
        assert all(one["image"].equal(made["image"]) for one in batches) == (not options)
        assert all(one["image"][:, 0].long().equal(one["mask"]) for one in batches)


@pytest.mark.parametrize(
    ("other", "options"),
    [
        (torch.ones(4, 1, 4), {"shift": 0.3}),
        (torch.ones(4, 4, 4), {"flip": True}),
        ({"x": torch.ones(4), "y": torch.ones(4)}, {"flip": True}),
        (PerSample({"boxes": torch.ones(n, 4)} for n in range(4)), {"flip": True}),
        (torch.ones(4, 8, 8), {"transform": torch.clone}),
    ],
)
def test_what_cannot_follow_the_image_is_refused_unless_kept(other, options):
    with pytest.raises(UsageError, match=r"keep=\[other\]"):
        first(Replay(source=scenes(other=other), keep=["mask"], **options))
    assert first(Replay(source=scenes(other=other), keep=["mask", "other"], **options))


def test_a_transform_makes_one_tensor_of_samples_that_differ_in_size():
    loose = [{"image": PerSample(torch.ones(3, n, n) for n in (4, 5)), "label": torch.arange(2)}]
    batches = first(Replay(source=loose, transform=lambda image: image[:, :2, :2]))
    assert batches[0]["image"].shape == (2, 3, 2, 2)


def test_torchvision_transforms_are_seeded_without_the_global_generator():
    from torchvision.transforms import v2

    transform = v2.Compose(
        [v2.RandomResizedCrop(16), v2.ColorJitter(0.4), v2.RandAugment(), v2.GaussianNoise()]
    )

    def replay():
        return Replay(source=Shapes(size=1), reuse=6, shift=0, transform=transform)

    state = torch.get_rng_state()
    check_producer(replay)
    assert torch.get_rng_state().equal(state)
    assert first(replay())[0]["image"].unique(dim=0).shape == (6, 3, 16, 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reuse": 0}, "reuse must be"),
        ({"reuse": "Auto"}, "or auto, not 'Auto'"),
        ({"max_reuse": 8}, "Set reuse=auto"),
        ({"reuse": "auto", "max_reuse": 0}, "max_reuse must be"),
        ({"capacity": 2}, "capacity must be at least batch_size, 4"),
        ({"capacity": 10**13}, "GB of .* free"),
        ({"capacity": 10**13, "reuse": "auto"}, "GB of .* free"),
        ({"shift": 4}, "fraction"),
        ({"flip": True}, "no 'image'"),
        ({"field": "value", "shift": 0.1}, "need an NCHW tensor"),
        ({"transform": "crop"}, "callable"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        first(Replay(source=Numbers(), **options), 1)


@pytest.mark.cuda
def test_on_a_gpu():
    check_producer(lambda: Replay(source=Shapes(), flip=True), device="cuda")
