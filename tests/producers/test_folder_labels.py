"""Layouts whose labels would mislead, and `classes`."""

import unicodedata
from contextlib import closing

import pytest
import torch
from PIL import Image

from gensocket import Consumer, Server
from gensocket._base.errors import UsageError
from gensocket.producers.audio_folder import AudioFolder
from gensocket.producers.image_folder import ImageFolder
from gensocket.producers.mix import Mix
from gensocket.producers.video_folder import VideoFolder


def lay_out(root, folders, suffix="png"):
    """A file in each folder, unless its name ends in a slash."""
    for name in folders:
        (root / name).mkdir(parents=True)
        if not name.endswith("/"):
            Image.new("RGB", (4, 4)).save(root / name / f"a.{suffix}", "PNG")
    return root


def described(root, kind=ImageFolder, **options):
    with closing(kind(root=root, **options)) as producer:
        producer.setup(torch.device("cpu"), 0)
        return producer.info()


def served(root, **options):
    with Server(ImageFolder(root=root, shuffle=False, **options)), Consumer() as loader:
        (batch,) = loader
        return batch["label"].tolist(), loader.info


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["data/cat", "data/dog"], ["only class", "/data'", "labels=false"]),
        (["Images"], ["names no class", "labels=false"]),
        (["val2017"], ["names no class"]),
        (["Test/cat", "Train/cat"], ["splits", "/Train'"]),
        (["train2017", "val2017", "extra"], ["splits", "/train2017'"]),
        (["seg_pred", "seg_test", "seg_train"], ["splits", "/seg_train'"]),
        (["testing set", "TrainingSet"], ["splits", "/TrainingSet'"]),
        (["dev-clean", "test-clean"], ["splits"]),
        (["images", "masks"], ["'images', 'masks'", "Set root"]),
        (["JPEGImages", "SegmentationClass", "SegmentationObject"], ["parts of a dataset"]),
        (["gtFine", "leftImg8bit"], ["parts of a dataset"]),
        (["testA", "testB", "trainA", "trainB"], ["splits", "/trainA'"]),
        (["fold1", "fold2", "fold10"], ["folds", "labels=false"]),
        (["Cat", "cat ", "dog"], ["'Cat', 'cat '", "Merge"]),
        (["1", "2", "10"], ["Set classes=['1','2','10']"]),
        (["masks", "scans"], ["parts of a dataset", "/scans'"]),
        (["train_images", "train_masks"], ["parts of a dataset", "/train_images'"]),
    ],
)
def test_a_misleading_layout_is_refused_until_classes_settles_it(tmp_path, folders, words):
    with pytest.raises(UsageError) as error:
        described(lay_out(tmp_path, folders))
    assert all(word in str(error.value) for word in words)
    classes = list(dict.fromkeys(name.partition("/")[0] for name in folders))
    assert described(tmp_path, classes=classes) == {"classes": classes, "skipped": 0}


@pytest.mark.parametrize("options", [{}, {"labels": False}, {"classes": ["nut", "bolt"]}])
@pytest.mark.parametrize("parts", [("train", "test"), ("images", "masks")])
def test_splits_and_masks_are_not_mixed_in_at_any_depth(tmp_path, parts, options):
    lay_out(tmp_path, [f"{name}/{part}" for name in ("nut", "bolt") for part in parts])
    with pytest.raises(UsageError, match=f"Set root='{tmp_path}/bolt/{parts[0]}'"):
        described(tmp_path, **options)


def test_masks_beside_their_pictures_are_not_samples(tmp_path):
    lay_out(tmp_path, ["benign", "malignant"])
    for name in ("benign", "malignant"):
        Image.new("L", (4, 4)).save(tmp_path / name / "a_mask.png")
    with pytest.raises(UsageError, match=r"'benign/a_mask'.* look like masks"):
        described(tmp_path)


@pytest.mark.parametrize("held_out", [["ant", "cow"], ["ant", "bat"], ["cow"]])
def test_a_split_that_lacks_a_class_folder_is_refused(tmp_path, held_out):
    lay_out(tmp_path / "train", ["ant", "bee", "cow"])
    with pytest.raises(UsageError, match=r"Give both classes=\['ant','bee','cow'"):
        described(lay_out(tmp_path / "val", held_out))


@pytest.mark.parametrize(
    "folders",
    [
        ["bus", "train"],
        ["a", "b", "c", "test tube", "train"],
        ["mask", "no mask"],
        ["face", "mask"],
        ["class1", "class2"],
        ["01", "02", "10"],
        ["a", "b", ".c/"],
    ],
)
def test_ordinary_classes_draw_no_warning(tmp_path, folders):
    assert "warnings" not in described(lay_out(tmp_path, folders))


@pytest.mark.parametrize("stage", [lambda one: one, lambda one: Mix(sources={"a": one})])
def test_a_trainer_is_warned_once(tmp_path, caplog, stage):
    with Server(stage(ImageFolder(root=lay_out(tmp_path, ["faces"])))), Consumer() as loader:
        for _ in range(2):
            next(iter(loader))
    (warning,) = [text for text in caplog.messages if text.startswith("Stream 'default'")]
    assert "'faces', so every label is 0" in warning


def test_classes_fixes_the_numbering(tmp_path):
    lay_out(tmp_path, ["7", "bee/", unicodedata.normalize("NFD", "émeu")])
    labels, info = served(tmp_path)
    assert labels == [0, 2] and info["classes"] == ["7", "bee", "émeu"]
    labels, info = served(tmp_path, classes=["émeu", "bee", "absent", 7])
    assert labels == [3, 0] and info["classes"] == ["émeu", "bee", "absent", "7"]
    labels, info = served(tmp_path, classes=["bee", "7"])
    assert labels == [1] and "not list 'émeu'" in info["warnings"][-1]
    with pytest.raises(UsageError, match=r"not list 'émeu'.*no files for 'emu'"):
        described(tmp_path, classes=["emu", "7"])


@pytest.mark.parametrize(("kind", "suffix"), [(AudioFolder, "wav"), (VideoFolder, "mp4")])
def test_sounds_and_videos_have_the_same_classes(tmp_path, kind, suffix):
    lay_out(tmp_path, ["a", "c"], suffix)
    lay_out(tmp_path, ["b"], "txt")
    with pytest.raises(UsageError, match=r"'b' in .*classes=\['a','c'\].*\['a','b','c'\]"):
        described(tmp_path, kind)
    assert described(tmp_path, kind, classes=["c", "b", "a"])["classes"] == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"classes": bad}, "must be a list") for bad in ("a,b", [], 2, [False], {"a": 1})),
        ({"classes": ["a", "a"]}, "more than once"),
        ({"classes": ["A"]}, "does not list 'a'.*no files for 'A'"),
    ],
)
def test_mistakes_are_explained(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        described(lay_out(tmp_path, ["a"]), **options)


@pytest.mark.parametrize("above", ["", "pets/"])
def test_classes_that_lie_deeper_suggest_their_root(tmp_path, above):
    lay_out(tmp_path, [f"{above}{split}/cat" for split in ("test", "train")])
    with pytest.raises(UsageError, match=f"set root='{tmp_path}/{above}train'"):
        described(tmp_path, classes=["cat", "dog"])


@pytest.mark.parametrize("name", ["b.jpg_large", "download", "a.png.1"])
def test_a_picture_with_an_unknown_suffix_is_not_passed_over(tmp_path, name):
    lay_out(tmp_path, ["cat", "dog"])
    beside = {"LICENSE": b"Free", "cat/boxes.pts": b"1 2", "cat/a.flo": b"\0", "mean.npy": b"\0"}
    for other, content in beside.items():
        (tmp_path / other).write_bytes(content)
    assert described(tmp_path)["skipped"] == 0
    Image.new("RGB", (4, 4)).save(tmp_path / "cat" / name, "JPEG")
    with pytest.raises(UsageError, match=f"{name}.*on_error=skip"):
        described(tmp_path)
    assert described(tmp_path, on_error="skip")["skipped"] == 1
