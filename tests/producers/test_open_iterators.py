"""Several iterators of one producer, open at once and advanced in turn from one thread."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import psutil
import pytest
import soundfile
import torch
from PIL import Image
from test_audio_video_folders import chirp, write_video

from gensocket._base.errors import UsageError
from gensocket._batch.compare import difference
from gensocket.producers.audio_folder import AudioFolder
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.image_folder import ImageFolder
from gensocket.producers.video_folder import VideoFolder

SIZE = 20
EPOCHS = (0, 1, 0, 2)


class KnowsEpoch:
    def set_epoch(self, epoch):
        self.epoch = epoch


class Transform(KnowsEpoch):
    def __call__(self, sample):
        return (*sample, self.epoch, random.random())


class Indexed(KnowsEpoch):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index, self.epoch, random.random()


class Lazy(KnowsEpoch):
    def __iter__(self):
        return ((index, self.epoch, random.random()) for index in range(SIZE))


class OwnIterator:
    def __iter__(self):
        self.left = SIZE
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return (self.left,)


class OpenFile:
    def __init__(self, file):
        self.file = file
        file.readline()

    def __iter__(self):
        self.file.seek(0)
        return ((int(line),) for line in self.file)


def generator():
    yield from ((index, random.random()) for index in range(SIZE))


@contextmanager
def running(producer):
    with closing(producer):
        producer.setup(torch.device("cpu"), 0)
        yield producer


def open_pass(producer, number):
    if not producer.indexed:
        return producer.batches(EPOCHS[number])
    order = random.Random(number).sample(range(producer.size), producer.size)
    requests = (order[at : at + 2] for at in range(0, len(order), 2))
    return producer.make_many(requests, EPOCHS[number])


def check_in_turns(make):
    with running(make()) as producer:
        expected = [list(open_pass(producer, number)) for number in range(len(EPOCHS))]
    with running(make()) as producer:
        passes = [open_pass(producer, number) for number in range(len(EPOCHS))]
        got = [[] for _ in passes]
        # Pass 1 is closed with work under way, and pass 3 then begins.
        for turn, number in enumerate([0, 1, 0, 2, 1, *[3, 0, 2, 2] * SIZE]):
            got[number].extend(itertools.islice(passes[number], 1))
            if turn == 4:
                passes[1].close()
    expected[1] = expected[1][:2]
    assert len(expected[0]) > 3 and not difference(expected, got, 0)


def dataset_producer(dataset, num_workers):
    return DatasetProducer(
        dataset=dataset, batch_size=2, num_workers=num_workers, transform=Transform()
    )


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("dataset", [Indexed, Lazy, Lazy(), OwnIterator(), generator])
def test_datasets(dataset, num_workers):
    before = psutil.Process().children()
    check_in_turns(partial(dataset_producer, dataset, num_workers))
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize("off_main_thread", [False, True])
def test_a_dataset_that_holds_a_file_open(tmp_path, off_main_thread):
    (tmp_path / "lines").write_text("".join(f"{n:<3000}\n" for n in range(SIZE)))
    with open(tmp_path / "lines", "rb") as file, ThreadPoolExecutor(1) as thread:
        check = partial(check_in_turns, partial(dataset_producer, OpenFile(file), 0))
        thread.submit(check).result(60) if off_main_thread else check()


def test_a_generator_object_is_not_read_in_two_places():
    with running(dataset_producer(generator(), 0)) as producer:
        first = producer.batches(0)
        next(first)
        with pytest.raises(UsageError, match="Pass a function that makes it"):
            next(producer.batches(0))
        assert len(list(first)) == SIZE // 2 - 1


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("media"), np.random.default_rng(0)
    for n in range(10):
        Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8)).save(root / f"{n}.jpg")
        soundfile.write(root / f"{n}.wav", chirp(1 + n / 10, 8000), 8000)
        write_video(root / f"{n}.mp4", seconds=1)
    return root


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    "kind",
    [
        partial(ImageFolder, resolution=128),  # Large enough for its memory to be reused.
        partial(ImageFolder, resolution=128, cache_gb=1),
        partial(AudioFolder, sample_rate=8000, seconds=0.2),
        partial(VideoFolder, frames=2, resolution=16),
    ],
)
def test_folders(media, kind, num_workers):
    check_in_turns(partial(kind, root=media, batch_size=2, num_workers=num_workers))


@pytest.mark.parametrize(
    ("is_folder", "num_workers", "ahead"),
    [(True, 0, 0), (True, 2, 1), (False, 0, 0), (False, 2, 4)],
)
def test_requests_are_drawn_only_to_keep_workers_busy(media, is_folder, num_workers, ahead):
    folder = ImageFolder(root=media, resolution=8, batch_size=2, num_workers=num_workers)
    drawn = []
    with running(folder if is_folder else dataset_producer(Indexed, num_workers)) as producer:
        batches = producer.make_many((drawn.append(n) or [0, 1] for n in itertools.count()), 0)
        assert not drawn
        for count in range(1, 4):
            next(batches)
            assert len(drawn) == count + ahead
