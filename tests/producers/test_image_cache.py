"""`image_folder` with `cache_gb`."""

import pickle
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image
from test_image_folder import encoded, running, write

from gensocket import Consumer, Server
from gensocket._base.errors import UsageError
from gensocket._batch.compare import difference
from gensocket.kit import epoch_batches
from gensocket.producers.image_folder import ImageFolder
from gensocket.testing import check_producer

PHOTO = Image.fromarray(load_sample_image("china.jpg")).resize((211, 157))


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(PHOTO, exif=exif)


FILES = {
    **{f"sampled {n}.jpg": encoded(PHOTO, subsampling=n) for n in range(3)},
    **{f"turned {n}.jpg": turned(n) for n in (3, 6)},
    "progressive.jpg": encoded(PHOTO, progressive=True),
    "trailing bytes.jpg": encoded(PHOTO) + b"\0",
    "grey.jpg": encoded(PHOTO.convert("L")),
    "cmyk.jpg": encoded(PHOTO.convert("CMYK")),
    "narrow.jpg": encoded(PHOTO.resize((7, 90))),
    "a.png": encoded(PHOTO, "PNG"),
    "a.webp": encoded(PHOTO, "WEBP"),
}


def epoch(producer, number):
    return list(epoch_batches(producer, 0, number))


def counts(producer):
    return producer.info()["cache_hits"], producer.info()["cache_misses"]


@pytest.mark.parametrize("cache_gb", [1, 0.0003])
@pytest.mark.parametrize(
    "options",
    [
        {"resolution": 12, "augment": True},  # Crops call for all of libjpeg's reduced sizes.
        {"resolution": 40, "augment": True, "pixels": "uint8"},
        {"resolution": 100, "augment": True, "min_area": 0.001},
        {"resolution": 100, "augment": False},
        {"resolution": 30, "augment": False, "pixels": "uint8"},
    ],
)
def test_the_cache_changes_no_sample(tmp_path, options, cache_gb):
    options = {"batch_size": 5, "shuffle": True, "num_workers": 2, **options}
    with (
        running(write(tmp_path, FILES), **options) as plain,
        running(tmp_path, cache_gb=cache_gb, **options) as cached,
    ):
        for number in range(8):
            assert not difference(epoch(plain, number), epoch(cached, number), 0)
        assert counts(cached)[0] > 0 and sum(counts(cached)) == 8 * len(FILES)
        assert "cache_hits" not in plain.info()


@pytest.mark.parametrize("augment", [True, False])
def test_later_epochs_read_no_file_and_are_augmented_afresh(tmp_path, augment):
    with running(write(tmp_path, FILES), resolution=80, augment=augment, cache_gb=1) as producer:
        (first,) = epoch(producer, 0)
        assert counts(producer) == (0, len(FILES))
        for name in FILES:
            (tmp_path / name).unlink()
        (second,) = epoch(producer, 1)
        assert counts(producer) == (len(FILES), len(FILES)) and "warnings" not in producer.info()
    differs = (first["image"] != second["image"]).flatten(1).any(1)
    assert differs.sum() >= len(FILES) - 1 if augment else not differs.any()


def test_a_full_cache_stays_in_its_bounds_and_says_so_once(tmp_path, caplog):
    write(tmp_path, {f"{n}.jpg": encoded(PHOTO) for n in range(60)})
    options = {"resolution": 80, "augment": True, "batch_size": 1, "num_workers": 3}
    with running(tmp_path, cache_gb=0.00105, **options) as producer:
        tracemalloc.start()
        try:
            for number in range(3):
                epoch(producer, number)
            held = tracemalloc.get_traced_memory()[0]
            producer.close()
            freed = held - tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert 10 * np.asarray(PHOTO).nbytes <= freed <= 1_050_000
        assert counts(producer) == (20, 160)
        assert producer.info()["warnings"] == caplog.messages
    (warning,) = caplog.messages
    assert "is full: cache_gb=0.00105 holds 10 of the files" in warning


def test_a_broken_file_is_not_kept(tmp_path):
    write(tmp_path, {"0.jpg": encoded(PHOTO)[:-60], "1.jpg": encoded(PHOTO)})
    with running(tmp_path, cache_gb=1, on_error="skip") as producer:
        assert [epoch(producer, n)[0]["index"].tolist() for n in (0, 1)] == [[1], [1]]
        assert counts(producer) == (1, 3)


@pytest.mark.parametrize("cache_gb", [-1, "4GB", True, float("nan")])
def test_a_bad_size_is_refused(cache_gb):
    with pytest.raises(UsageError, match="cache_gb must be a number of at least 0"):
        ImageFolder(root=".", cache_gb=cache_gb)


def test_a_size_beyond_the_machine_draws_a_warning(tmp_path):
    with running(write(tmp_path, FILES), cache_gb=10**6) as producer:
        assert "more than this machine's" in producer.info()["warnings"][0]


def test_contract(tmp_path):
    producer = ImageFolder(root=write(tmp_path, FILES), resolution=32, batch_size=5, cache_gb=1)
    check_producer(lambda: pickle.loads(pickle.dumps(producer)))


def test_a_trainer_sees_the_counts_and_the_warning(tmp_path):
    producer = ImageFolder(root=write(tmp_path, FILES), resolution=80, cache_gb=0.0003)
    with Server(producer, slots=2), Consumer() as loader:
        for _ in range(6):
            list(loader)
        assert loader.info["cache_hits"] > 0 and loader.info["cache_misses"] > len(FILES)
        assert "is full" in loader.info["warnings"][0]
