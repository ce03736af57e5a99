"""`pixels=uint8`: the same pictures in a quarter of the bytes, through every stage."""

import numpy as np
import pytest
import torch
from PIL import Image
from toy_producers import Numbers, first

import gensocket
from gensocket._base.errors import UsageError
from gensocket._batch.html import as_images
from gensocket._train.images import ImageTask
from gensocket._train.settings import Settings
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.digits import Digits
from gensocket.producers.encode import Encode
from gensocket.producers.image_folder import ImageFolder
from gensocket.producers.mix import Mix
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.replay import Replay
from gensocket.producers.shapes import Shapes
from gensocket.producers.video_folder import VideoFolder

HALF_A_LEVEL = 0.501 / 255


def shapes(folder, **options):
    return Shapes(batch_size=4, size=8, **options)


def digits(folder, **options):
    return DatasetProducer(dataset=Digits, batch_size=4, **options)


def photos(folder, **options):
    noise = np.random.default_rng(0).integers(256, size=(4, 20, 30, 3), dtype=np.uint8)
    for number, picture in enumerate(noise):
        Image.fromarray(picture).save(folder / f"{number}.png")
    return ImageFolder(root=folder, resolution=8, **options)


def diffusion(folder, **options):
    import tiny_pipelines

    from gensocket.producers.diffusion import Diffusion

    tiny_pipelines.ddpm().save_pretrained(folder)
    return Diffusion(model=folder, batch_size=2, steps=2, **options)


def assert_same_pictures(whole, floats, within=HALF_A_LEVEL):
    assert (whole.dtype, floats.dtype) == (torch.uint8, torch.float32)
    torch.testing.assert_close(whole / 255, floats, atol=within, rtol=0)


@pytest.mark.parametrize("source", [shapes, digits, photos, diffusion])
def test_a_source_serves_the_same_pictures_and_a_model_gets_floats(source, tmp_path):
    [floats] = first(source(tmp_path), 1)
    encode = Encode(source=source(tmp_path, pixels="uint8"), model=lambda image: image)
    [whole] = first(encode, 1)
    assert_same_pictures(whole["image"], floats["image"])
    assert whole["index"].equal(floats["index"])
    assert encode.info().get("pixels") == "uint8"
    assert whole["features"].equal(whole["image"] / 255)


@pytest.mark.parametrize(
    "stage",
    [
        lambda source: Mix(sources={"a": source(), "b": source()}, batch_size=6),
        lambda source: Replay(source=source(), flip=True),
        lambda source: Replay(source=Mix(sources={"a": source()}), transform=lambda x: 1 - x),
    ],
)
def test_a_stage_keeps_the_bytes(stage):
    [floats] = first(stage(Shapes), 1)
    [whole] = first(stage(lambda: Shapes(pixels="uint8")), 1)
    assert_same_pictures(whole["image"], floats["image"])


def test_a_recording_keeps_the_bytes_and_their_meaning(tmp_path):
    [served, _] = first(Record(source=shapes(tmp_path, pixels="uint8"), path=tmp_path))
    [played] = first(Encode(source=Playback(path=tmp_path), model=lambda image: image), 1)
    assert played["image"].dtype == torch.uint8 and played["image"].equal(served["image"])
    assert played["features"].equal(served["image"] / 255)


def test_a_users_own_bytes_reach_their_code_unscaled():
    class Masks(Numbers):
        def make(self, indices, epoch):
            return {"image": torch.full((len(indices), 1, 2, 2), 7, dtype=torch.uint8)}

    replay = Replay(source=Masks(), transform=lambda mask: mask + 1)
    [batch] = first(Encode(source=replay, model=lambda mask: mask + 1), 1)
    assert (batch["image"].unique().tolist(), batch["features"].unique().tolist()) == ([8], [9])


@pytest.mark.parametrize("task", ["classify", "rotation"])
def test_the_trainer_and_the_notebook_see_the_same_pictures(task):
    def seen(pixels):
        with gensocket.Server(Shapes(pixels=pixels), pixels), gensocket.Consumer(pixels) as loader:
            batch = next(iter(loader))
            assert loader.info["fields"]["image"]["dtype"] == pixels
            assert "<img" in gensocket.peek(pixels, n=2)._repr_html_()
            posed = ImageTask(loader.info, Settings({"task": task})).pose(
                batch, torch.device("cpu"), 0
            )
            return posed, np.stack(as_images(batch["image"]))

    (floats, shown), (whole, shown_whole) = seen("float32"), seen("uint8")
    torch.testing.assert_close(whole, floats, atol=HALF_A_LEVEL, rtol=0)
    assert np.array_equal(shown, shown_whole)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Shapes(pixels="float16"), "pixels must be"),
        (lambda: ImageFolder(root=".", pixels="bytes"), "pixels must be"),
        (lambda: VideoFolder(root=".", pixels=8), "pixels must be"),
        (lambda: DatasetProducer(dataset=[1, 2], pixels="uint8"), "cannot be passed on"),
        (
            lambda: digits(None, pixels="uint8", transform=lambda one: one["image"] / 255),
            "holds no uint8",
        ),
        (lambda: Mix(sources={"a": Shapes(), "b": Shapes(pixels="uint8")}), "same .*pixels"),
        (
            lambda: Replay(source=Shapes(pixels="uint8"), transform=lambda x: x * 4 - 2),
            "normalise in the trainer",
        ),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(UsageError, match=message):
        first(build(), 1)
