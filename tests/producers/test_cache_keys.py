"""What starts a new cache and what does not, with the built-in sources."""

import os
import shutil

import pytest
import tiny_pipelines
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from toy_producers import column, first, running

from gensocket.kit import UsageError
from gensocket.producers.cache import Cache
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.diffusion import Diffusion
from gensocket.producers.encode import Encode
from gensocket.producers.image_folder import ImageFolder
from gensocket.producers.language_model import LanguageModel
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.shapes import Shapes
from gensocket.producers.text import Text
from gensocket.producers.text_to_image import TextToImage


@pytest.fixture
def misses(tmp_path):
    def run(source, count=None, seed=0, **options):
        first(cache := Cache(source=source, path=tmp_path / "cache", **options), count, seed=seed)
        return cache.info()["cache_misses"]

    return run


@pytest.fixture
def photos(tmp_path):
    (root := tmp_path / "photos").mkdir()
    for number in range(4):
        Image.new("RGB", (9, 9), (60 * number, 0, 0)).save(root / f"{number}.png")
    return root


def shapes(**options):
    return Shapes(**{"size": 4, "resolution": 8, **options})


def diffusion(folder):
    tiny_pipelines.ddpm().save_pretrained(folder)
    return lambda: Diffusion(model=folder, steps=2, size=4)


def class_diffusion(folder):
    tiny_pipelines.save_dit(folder)
    return lambda: ClassDiffusion(model=folder, steps=2, batch_size=2)


def text_to_image(folder):
    pytest.importorskip("transformers")
    tiny_pipelines.save_stable_diffusion(folder)
    return lambda: TextToImage(model=folder, classes=["a", "b"], steps=2, batch_size=2)


def language_model(folder):
    tiny = pytest.importorskip("tiny_transformers")
    tiny.save_with_words(tiny.gpt2(), folder)
    return lambda: LanguageModel(model=folder, length=4, text=True, batch_size=2)


def encode(folder):
    tiny = pytest.importorskip("tiny_transformers")
    tiny.save_with_processor(tiny.vit(), folder)
    return lambda: Encode(source=shapes(), model=folder)


def text(folder):
    language_model(folder)
    (folder / "corpus.txt").write_text("a b c d e f g " * 3)
    return lambda: Text(path=folder / "corpus.txt", tokenizer=str(folder), length=4)


def playback(folder):
    first(Record(source=shapes(), path=folder))
    return lambda: Playback(path=folder)


@pytest.mark.parametrize(
    "build", [diffusion, class_diffusion, text_to_image, language_model, encode, text, playback]
)
def test_a_second_run_loads_no_model_until_its_files_change(build, tmp_path, monkeypatch, misses):
    (folder := tmp_path / "model").mkdir()
    source = build(folder)
    [made] = first(before := Cache(source=source(), path=tmp_path / "cache"), 1)
    with monkeypatch.context() as patch:
        patch.setattr(type(before.source), "setup", lambda *_: pytest.fail("It was set up."))
        [read] = first(after := Cache(source=source(), path=tmp_path / "cache"), 1)
    assert repr(read) == repr(made) == repr(first(source(), 1)[0])
    count = len(made["index"])
    assert after.info() == before.info() | {"cache_hits": count, "cache_misses": 0}
    os.utime(next(folder.rglob("*.safetensors")), (1, 1))
    assert misses(source(), 1) == count


def test_a_hub_model_counts_by_its_commit(tmp_path, monkeypatch, misses, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--me--tiny"
    tiny_pipelines.ddpm().save_pretrained(repository / "snapshots" / ("a" * 40))
    shutil.copytree(repository / "snapshots" / ("a" * 40), repository / "snapshots" / ("b" * 40))
    (repository / "refs").mkdir()
    caplog.set_level("INFO")
    found = []
    for branch, commit in [("main", "a"), ("main", "a"), ("other", "b"), ("main", "b")]:
        (repository / "refs" / branch).write_text(commit * 40)
        found.append(misses(Diffusion(model="me/tiny", steps=2, size=2)))
    assert found == [2, 0, 0, 2] and "since source.model (revision of me/tiny) is b" in caplog.text


def test_seed_version_and_arguments_count_but_order_and_a_generators_size_do_not(misses):
    assert misses(shapes()) == 4
    assert misses(shapes(batch_size=3, shuffle=False)) == 0
    assert misses(shapes(size=6)) == 2
    assert misses(shapes(), seed=1) == misses(shapes(), version=2) == 4
    assert misses(shapes(split="test")) == 4


def test_a_split_is_a_word_unless_it_names_a_file(tmp_path, monkeypatch, misses):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").mkdir()
    for split, file, expected in [("train", "train/loop.py", 0), ("train.txt", "train.txt", 4)]:
        misses(shapes(split=split))
        (tmp_path / file).write_text("new")
        assert misses(shapes(split=split)) == expected


def test_under_a_mix_the_order_counts(misses):
    def mix(shuffle, batch_size=4):
        return Mix(sources={"a": shapes(shuffle=shuffle)}, batch_size=batch_size)

    assert [misses(mix(True), 1), misses(mix(True, 2), 2), misses(mix(False), 1)] == [4, 0, 4]


def test_code_weights_and_the_files_that_code_names_count(tmp_path, misses):
    def encoded(model):
        return Encode(source=shapes(), model=model)

    model = torch.nn.Conv2d(3, 1, 8)
    assert [misses(encoded(model)), misses(encoded(model))] == [4, 0]
    model.bias.data += 1
    assert misses(encoded(model)) == 4
    assert [misses(encoded(f)) for f in (lambda x: x + 1, lambda x: x + 1, lambda x: x + 2)] == [
        *(4, 0, 4)
    ]
    gain = tmp_path / "gain.txt"
    for written, expected in [("2", 4), (None, 0), ("30", 4)]:
        if written:
            gain.write_text(written)
        assert misses(encoded(lambda x: x * int(gain.read_text()))) == expected


def test_workers_and_batch_sizes_of_datasets_do_not_count(misses):
    def data(start=0):
        return TensorDataset(torch.arange(start, start + 6))

    assert misses(DataLoader(data(), 2)) == 6
    assert misses(DataLoader(data(), 3, shuffle=True, num_workers=1, prefetch_factor=1)) == 0
    assert misses(DataLoader(data(1), 2)) == 6
    assert misses(DatasetProducer(dataset=data, batch_size=2)) == 6
    assert misses(DatasetProducer(dataset=data, shuffle=False, num_workers=2)) == 0


def test_a_folder_counts_by_its_files_and_must_not_augment(photos, misses):
    def folder(**options):
        return ImageFolder(root=photos, resolution=8, **{"augment": False, **options})

    assert [misses(folder()), misses(folder(num_workers=0, cache_gb=1))] == [4, 0]
    (photos / "0.png").rename(photos / "9.png")
    assert misses(folder()) == 4
    with pytest.raises(UsageError, match="augment=false"):
        misses(Map(source=folder(augment=True), function=dict))
    assert misses(folder(augment=True), freeze=True) == 4


def test_a_file_replaced_by_one_of_the_same_size_and_time_is_noticed(tmp_path, misses):
    def run(colour):
        Image.new("RGB", (9, 9), colour).save(tmp_path / "new.bmp")
        os.utime(tmp_path / "new.bmp", (1, 1))
        os.replace(tmp_path / "new.bmp", root / "0.bmp")
        return misses(ImageFolder(root=root, resolution=8, augment=False, num_workers=0))

    (root := tmp_path / "photos").mkdir()
    assert [run("red"), run("red")] == [1, 0]
    with pytest.raises(UsageError, match=r"no longer makes.*'image'"):
        run("blue")


def test_an_unreadable_file_is_tried_again_and_a_cache_may_lie_among_the_files(photos):
    (photos / "1.png").write_bytes(b"broken")
    for expected in (4, 1):
        source = ImageFolder(root=photos, resolution=8, augment=False, on_error="skip")
        cache = Cache(source=source, path=photos / "cache")
        assert sorted(column(first(cache), "index")) == [0, 2, 3]
        assert (cache.info()["cache_misses"], cache.info()["skipped"]) == (expected, 1)


def test_files_that_change_before_a_late_setup_are_an_error(photos, tmp_path, misses):
    def folder():
        return ImageFolder(root=photos, resolution=8, augment=False, batch_size=2, num_workers=0)

    misses(folder(), 1)
    with running(Cache(source=folder(), path=tmp_path / "cache")) as batches:
        (photos / "0.png").rename(photos / "9.png")
        with pytest.raises(UsageError, match=r"no longer the one.*source.root"):
            list(batches)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index


def test_what_it_cannot_see_needs_a_version(misses):
    rows = Rows()
    with open(__file__) as rows.file:
        with pytest.raises(UsageError, match=r"dataset.file \(TextIOWrapper\).*version=1"):
            misses(DataLoader(rows))
        assert [misses(DataLoader(rows), version=one) for one in (1, 1, 2)] == [4, 0, 4]


def test_a_dataset_that_is_told_its_epoch_needs_freeze(misses):
    class Curriculum(Rows):
        def set_epoch(self, epoch):
            self.is_late = epoch > 10

    with pytest.raises(UsageError, match=r"set_epoch.*freeze=true"):
        misses(DataLoader(Curriculum()))
