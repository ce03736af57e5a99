import io
import os
import pickle
import random
import unicodedata
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from gensocket import Consumer
from gensocket._base.errors import UsageError
from gensocket._batch.compare import difference
from gensocket._memory.recycle import Recycler
from gensocket.kit import epoch_batches
from gensocket.producers._files.images import Decoder
from gensocket.producers._files.pixels import Resampler, choose_crop
from gensocket.producers.image_folder import ImageFolder
from gensocket.testing import check_producer

COLOURS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [220, 220, 60]]], np.uint8)
QUARTERS = Image.fromarray(COLOURS).resize((96, 64), Image.Resampling.NEAREST)
GREYS = np.asarray(Image.fromarray(COLOURS).convert("L"))[..., None].repeat(3, 2)


def encoded(image, kind="JPEG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
    return out.getvalue()


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


@contextmanager
def running(root, seed=0, **options):
    defaults = {"resolution": 16, "augment": False, "shuffle": False}
    with closing(ImageFolder(root=root, **defaults | options)) as producer:
        producer.setup(torch.device("cpu"), seed)
        yield producer


def load(root, seed=0, epoch=0, **options):
    with running(root, seed, **options) as producer:
        return list(epoch_batches(producer, seed, epoch)), producer.info()


def quarters(root, **options):
    """The colour in the middle of each quarter of the folder's one image."""
    (batch,), _ = load(root, **options)
    side = batch["image"].shape[-1]
    middles = slice(side // 4, None, side // 2)
    return batch["image"][0, :, middles, middles].permute(1, 2, 0).numpy() * 255


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    photo = Image.fromarray(load_sample_image("china.jpg"))
    crops = (photo.crop((9 * n, 0, 250 + 30 * n, 400 - 20 * n)) for n in range(10))
    files = {f"{'ab'[n % 2]}/{n}.jpg": encoded(crop) for n, crop in enumerate(crops)}
    return write(tmp_path_factory.mktemp("photos"), files)


@pytest.mark.parametrize("num_workers", [0, 3])
def test_contract(photos, num_workers):
    producer = ImageFolder(root=photos, resolution=32, batch_size=4, num_workers=num_workers)
    check_producer(lambda: pickle.loads(pickle.dumps(producer)))


def test_augmentation_follows_the_seed_and_epoch_but_not_the_threads(photos):
    state = random.getstate()
    (first,), _ = load(photos, augment=True, num_workers=0)
    assert not difference([first], load(photos, augment=True, num_workers=3)[0], 0)
    for change in ({"seed": 1}, {"epoch": 1}):
        (other,), _ = load(photos, augment=True, **change)
        assert (other["image"] != first["image"]).flatten(1).any(1).all()
    assert random.getstate() == state


def test_half_of_the_crops_are_flipped(tmp_path):
    ramp = Image.linear_gradient("L").rotate(90)
    with running(write(tmp_path, {"a.jpg": encoded(ramp)}), augment=True) as producer:
        images = torch.cat([producer.make([0], epoch)["image"] for epoch in range(200)])
    slopes = images[:, 0, 8, -1] - images[:, 0, 8, 0]
    assert 70 < (slopes > 0).sum() < 130
    assert slopes.abs().min() < 0.4 and slopes.abs().max() > 0.85


@pytest.mark.parametrize("side", [24, 100, 224])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"kind": "BMP"}]
)
def test_crops_are_close_to_pillow_s_antialiased_ones(options, side):
    data = encoded(Image.fromarray(load_sample_image("china.jpg")[:375, :500]), **options)
    decoder, resampler, rng = Decoder(side), Resampler("image"), random.Random(0)
    image, out, errors = Image.open(io.BytesIO(data)), np.empty((3, side, side), np.float32), []
    for _ in range(12):
        crop = choose_crop(500, 375, rng, 0.08)
        resampler.write(*decoder.decode(data, lambda *_, crop=crop: crop).part(crop), out)
        part = image.crop((crop.left, crop.top, crop.left + crop.width, crop.top + crop.height))
        expected = np.asarray(part.resize((side, side), Image.Resampling.BILINEAR)) / 255
        errors.append(out.transpose(1, 2, 0) - expected[:, :: -1 if crop.flip else 1])
    # A reduced-size JPEG decode moves the crop's edges by a fraction of an output pixel.
    assert np.sqrt(np.mean(np.square(errors))) < (0.013 if side == 224 else 0.035)


def test_fine_stripes_do_not_alias(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (120, 60))
    (batch,), _ = load(
        write(tmp_path, {"a.png": encoded(Image.fromarray(stripes), "PNG")}), resolution=64
    )
    assert batch["image"].std() < 0.06


def test_a_batch_never_changes_while_any_view_of_it_lives(photos):
    with running(photos, resolution=128, batch_size=2, augment=True) as producer:
        view = producer.make([0, 1], 0)["image"][1, 2].numpy()
        expected = view.copy()
        for epoch in range(1, 4):
            assert sum(len(batch["image"]) for batch in epoch_batches(producer, 0, epoch)) == 10
    assert (view == expected).all()


def test_memory_is_reused_once_its_last_view_is_gone():
    buffers = Recycler(keep=2)
    view = torch.from_numpy(buffers.take_array(1 << 26).view(np.float32))[:1].fill_(7)
    other = buffers.take_array(1 << 26)
    assert other.ctypes.data != view.data_ptr()
    del view
    assert buffers.take_array(1 << 26).view(np.float32)[0] == 7


SIXTEEN_BITS = Image.fromarray(np.asarray(QUARTERS.convert("L")).astype(np.uint16) * 257)
KINDS = {
    "UPPER.JPG": (encoded(QUARTERS), COLOURS),
    "png in disguise.jpg": (encoded(QUARTERS, "PNG"), COLOURS),
    "jpeg in disguise.png": (encoded(QUARTERS), COLOURS),
    "trailing bytes.jpg": (encoded(QUARTERS) + b"\0extra", COLOURS),
    "bad exif.jpg": (encoded(QUARTERS, exif=b"Exif\0\0nonsense"), COLOURS),
    "large.jpeg": (encoded(QUARTERS.resize((1501, 1003))), COLOURS),
    "cmyk.jpg": (encoded(QUARTERS.convert("CMYK")), COLOURS),
    "grey.jpg": (encoded(QUARTERS.convert("L")), GREYS),
    "grey alpha.png": (encoded(QUARTERS.convert("LA"), "PNG"), GREYS),
    "palette.png": (encoded(QUARTERS.quantize(4), "PNG"), COLOURS),
    "palette.gif": (encoded(QUARTERS.quantize(4), "GIF"), COLOURS),
    "opaque.png": (encoded(QUARTERS.convert("RGBA"), "PNG"), COLOURS),
    "café.webp": (encoded(QUARTERS, "WEBP"), COLOURS),
    "16 bits.png": (encoded(SIXTEEN_BITS, "PNG"), GREYS),
    "16 bits.pgm": (encoded(SIXTEEN_BITS.convert("I"), "PPM"), GREYS),
    "16 bits.tif": (encoded(SIXTEEN_BITS, "TIFF"), GREYS),
    "16 bits in 32.tif": (encoded(SIXTEEN_BITS.convert("I"), "TIFF"), GREYS),
    "8 bits in 32.tif": (encoded(QUARTERS.convert("L").convert("I"), "TIFF"), GREYS),
}


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_file_gives_its_colours(tmp_path, name):
    data, expected = KINDS[name]
    assert np.abs(quarters(write(tmp_path, {name: data})) - expected).max() < 5


def test_sixteen_bit_colour(tmp_path):
    import cv2

    cv2.imwrite(str(tmp_path / "a.png"), np.asarray(QUARTERS)[..., ::-1].astype(np.uint16) * 257)
    assert np.abs(quarters(tmp_path) - COLOURS).max() < 1


@pytest.mark.parametrize("palette", [False, True])
def test_transparent_pixels_are_white(tmp_path, palette):
    pixels = np.array(QUARTERS.convert("RGBA"))
    pixels[:32, :48, 3] = 0
    image = Image.fromarray(pixels).quantize(4) if palette else Image.fromarray(pixels)
    found = quarters(write(tmp_path, {"a.png": encoded(image, "PNG")}))
    assert (found[0, 0] == 255).all() and np.abs(found[1] - COLOURS[1]).max() < 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation(tmp_path, orientation, kind):
    turn = Image.Transpose
    stored = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
    stored += [turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    exif = Image.Exif()
    exif[0x0112] = orientation
    write(
        tmp_path, {"a.jpg": encoded(QUARTERS.transpose(stored[orientation - 2]), kind, exif=exif)}
    )
    for resolution in (16, 48):
        assert np.abs(quarters(tmp_path, resolution=resolution) - COLOURS).max() < 5


def test_classes_among_litter(tmp_path, caplog):
    good = encoded(QUARTERS)
    mac = unicodedata.normalize("NFD", "été 2020")
    latin = os.fsdecode(b"z\xe9bre")
    images = ["cat/1.jpg", "cat/deep/2.JPEG", f"{mac}/à b.jpg", f"{latin}/1.jpg"]
    litter = [".DS_Store", "cat/._1.jpg", "cat/Thumbs.db", ".ipynb_checkpoints/1.jpg"]
    litter += ["cat/.ipynb_checkpoints/1.jpg", "__MACOSX/cat/1.jpg", "README.md", "cat/1.heic"]
    write(tmp_path, dict.fromkeys(images, good) | dict.fromkeys(litter, b"junk"))
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    (tmp_path / "dog").symlink_to(tmp_path / "cat/deep")
    os.mkfifo(tmp_path / "cat/pipe.jpg")
    (batch,), info = load(tmp_path)
    assert info.pop("warnings") == caplog.messages
    assert info == {"classes": ["cat", "dog", "z\\xe9bre", "été 2020"], "skipped": 0}
    assert batch["label"].tolist() == [0, 0, 1, 2, 3]
    assert "'.heic'" in caplog.text
    (batch,), info = load(tmp_path, labels=False)
    assert list(batch) == ["image", "index"] and len(batch["image"]) == 5 and "classes" not in info


@pytest.mark.parametrize("data", [b"", b"<html>", encoded(QUARTERS)[:-60], None])
def test_a_broken_file_is_named_or_skipped(tmp_path, caplog, data):
    write(tmp_path, {"a/0.jpg": encoded(QUARTERS), "c/2.jpg": encoded(QUARTERS.convert("L"))})
    if data is None:
        (tmp_path / "a/1.jpg").symlink_to("gone.jpg")
    else:
        write(tmp_path, {"a/1.jpg": data})
    with pytest.raises(UsageError, match=r"a/1\.jpg.*on_error=skip"):
        load(tmp_path)
    with running(tmp_path, on_error="skip") as producer:
        batch = producer.make([0, 1, 2], 0)
        assert batch["index"].tolist() == [0, 2] and batch["label"].tolist() == [0, 1]
        assert not difference(batch, producer.make([0, 2], 0), 0)
        assert producer.make([1], 1)["image"].shape == (0, 3, 16, 16)
        assert producer.info()["skipped"] == 1
    assert len([line for line in caplog.messages if "1.jpg" in line]) == 1


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, "is not a folder"),
        (["a.heic"], {}, "has no file that ends in .*1 of type '.heic'"),
        (["a.jpg", "old/b.jpg", "old/c.jpg"], {}, "'a.jpg'.*set labels=false"),
        (["a.jpg", "b.HEIC"], {}, "b.HEIC.*Convert it"),
        (["a.jpg"], {"resolution": 0}, "resolution must be"),
        (["a.jpg"], {"min_area": 8}, "min_area must be"),
        (["a.jpg"], {"augment": "no"}, "augment must be true or false"),
        (["a.jpg"], {"on_error": "ignore"}, "on_error must be raise or skip"),
    ],
)
def test_mistakes_are_explained(tmp_path, files, options, message):
    with pytest.raises(UsageError, match=message):
        load(write(tmp_path / "data", dict.fromkeys(files, b"")), **options)


def test_through_the_command_with_a_broken_file(processes, tmp_path):
    files = {f"{'ab'[n // 3]}/{n}.jpg": encoded(QUARTERS) if n != 4 else b"" for n in range(6)}
    options = [f"producer.root={write(tmp_path / 'data', files)}", "producer.on_error=skip"]
    server = processes.serve("producer=image_folder", "producer.batch_size=1", "epochs=2", *options)
    with Consumer(batch_size=2) as loader:
        for _ in range(2):
            batches = list(loader)
            assert sorted(torch.cat([b["index"] for b in batches]).tolist()) == [0, 1, 2, 3, 5]
            assert batches[0]["image"].shape == (2, 3, 224, 224)
    assert server.succeeds().count("4.jpg") == 1


def test_a_dead_link_to_a_folder_is_named(tmp_path):
    write(tmp_path, dict.fromkeys(["a/0.jpg", "c/0.jpg"], encoded(QUARTERS)))
    (tmp_path / "b").symlink_to("gone")
    for labels in (True, False):
        with pytest.raises(UsageError, match="/b' leads nowhere"):
            load(tmp_path, on_error="skip", labels=labels)


def test_a_photograph_may_be_larger_than_pillow_allows(tmp_path):
    data = bytearray(encoded(Image.new("L", (16320, 8), 90), restart_marker_rows=1))
    height_at, rows_at = data.index(b"\xff\xc0") + 5, data.index(b"\xff\xda") + 10
    # Its one row of blocks, over and over: encoding 200 megapixels would take seconds.
    rows = (data[rows_at:-2] + bytes([0xFF, 0xD0 + n % 8]) for n in range(12240 // 8))
    data[rows_at:-2] = b"".join(rows)[:-2]
    data[height_at : height_at + 2] = (12240).to_bytes(2, "big")
    assert np.abs(quarters(write(tmp_path, {"a.jpg": data})) - 90).max() < 1
    data[height_at : height_at + 2] = (20000).to_bytes(2, "big")
    with pytest.raises(UsageError, match="16320 x 20000, over the limit of 268,435,456 pixels"):
        load(write(tmp_path, {"a.jpg": data}))
