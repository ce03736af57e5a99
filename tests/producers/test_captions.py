"""Captions in `image_folder`, as people keep them."""

import json
import unicodedata
from contextlib import closing

import pytest
import torch
from PIL import Image

from gensocket import Consumer, Server
from gensocket._base.errors import UsageError
from gensocket.producers.image_folder import ImageFolder
from gensocket.testing import check_producer

TEXTS = ['a cat, "asleep"', "un café"]
CSV = 'file_name,text\nb.png,un café\na.png,"a cat, ""asleep"""\n'
NFD = unicodedata.normalize("NFD", "é")


def lines(*rows, keys=("file_name", "text")):
    return "".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)


JSONL = lines(("b.png", TEXTS[1]), ("a.png", TEXTS[0]))


def folder(root, files, images=("a.png", "b.png")):
    for number, name in enumerate(images):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(root / name)
    for name, data in files.items():
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def read(root, epoch=0, **options):
    with closing(ImageFolder(root=root, resolution=4, num_workers=0, **options)) as producer:
        producer.setup(torch.device("cpu"), 0)
        batch = producer.make(list(range(producer.size)), epoch)
        return batch, " ".join(producer.info().get("warnings", ()))


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": JSONL},
        {"metadata.jsonl": JSONL.replace('"text"', '"Caption"').replace("a.png", "./a.png")},
        {"metadata.csv": CSV},
        {"Metadata.CSV": CSV.replace("\n", "\r\n").encode("utf-16")},
        {"metadata.csv": 'Captions\n\nid;Image;prompt\n1;a.png;a cat, "asleep"\n2;b.png;un café'},
        {"metadata.csv": CSV, "metadata.jsonl": JSONL, "b.txt": TEXTS[1]},
        {"a.txt": f"\ufeff{TEXTS[0]}\r\n", "b.TXT": TEXTS[1].encode("utf-16")},
        {"a.txt": TEXTS[0], "metadata.jsonl": lines(("b.png", [None, TEXTS[1]]), ("a.png", []))},
        {"a.caption": TEXTS[0], "b.png.txt": f"un caf{NFD}\n"},
    ],
)
def test_captions_are_found_and_nothing_else_changes(tmp_path, files):
    batch, warnings = read(folder(tmp_path, files))
    assert batch.pop("caption") == TEXTS and not warnings
    plain, warnings = read(tmp_path, captions=False)
    assert list(plain) == list(batch) and all(plain[key].equal(batch[key]) for key in plain)
    assert "not read" in warnings


def test_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table({"file_name": ["a.png", "b.png"], "Alt": TEXTS})
    parquet.write_table(table, folder(tmp_path, {}) / "metadata.parquet")
    assert read(tmp_path, caption_field="alt")[0]["caption"] == TEXTS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.jsonl": lines(("a", "a"), ("b", "b"))}, "for no image.* with the suffix"),
        ({"metadata.jsonl": JSONL + "{oops\n"}, "line 3, is not one JSON value"),
        ({"metadata.jsonl": JSONL, "a.txt": "x"}, "two captions.*line 2.*a.txt"),
        ({"metadata.jsonl": lines(("a.png", "x"), ("b.jpg", "y"))}, "b.jpg.*such as 'b.png'"),
        ({"metadata.jsonl": lines(("a.png", ["x", 3]))}, "where a text should be"),
        ({"metadata.jsonl": lines(("a.png", "x" * 2**20 + "x"))}, "1, is over .*1,048,576"),
        ({"metadata.csv": "file_name,text\n"}, "holds no captions"),
        ({"metadata.jsonl": JSONL + lines(("a.png", {"fr": "x"}))}, "line 3, has no field"),
        ({"a.txt": b"x" * 2**21}, "a.txt is over the limit of 1,048,576"),
        ({"a.txt": "雪の朝".encode("shift_jis")}, "a.txt is not UTF-8.*encoding="),
        ({"metadata.jsonl": '"a.png"\n"b.png"\n'}, "line 1, has 'a.png', not a record"),
        ({"metadata.csv": "file_name,text,caption\na.png,x,y"}, "different texts.*caption_field"),
        ({"metadata.csv": "file_name,text\na.png,x, y\nb.png,z"}, "line 2, has more cells"),
        ({"a.txt": "x", "a.caption": "y", "b.txt": "z"}, "two captions.*captions=.txt"),
        ({"a.txt": b"\x00\x01\x02", "b.txt": "z"}, "a.txt is not text"),
    ],
)
def test_faulty_captions_are_refused_unless_none_are_wanted(tmp_path, files, message):
    for captions in (None, True):
        with pytest.raises(UsageError, match=message):
            read(folder(tmp_path, files), captions=captions)
    assert list(read(tmp_path, captions=False)[0]) == ["image", "index"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.csv": "file_name,label\na.png,0\nb.png,1"}, "'label'.* Set caption_field"),
        ({"metadata.csv": "a.png,x\nb.png,y"}, "no header row with a 'file_name'"),
        ({"a.txt": "0 0.5 0.5 0.2 0.2\n1 .1 .1 .1 .1", "b.txt": ""}, "detector's boxes"),
    ],
)
def test_labels_and_boxes_are_not_captions(tmp_path, files, message):
    with pytest.raises(UsageError, match=message) as error:
        read(folder(tmp_path, files), captions=True)
    batch, warnings = read(tmp_path)
    assert list(batch) == ["image", "index"] and str(error.value) in warnings


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "x"},
        {"metadata.csv": "file_name,text\na.png,x"},
        {"metadata.jsonl": lines(("a.png", "x"), ("b.png", None))},
        {"metadata.jsonl": '{"file_name": "b.png"}\n' + lines(("a.png", "x"))},
    ],
)
def test_a_missing_caption_costs_no_other(tmp_path, files):
    batch, warnings = read(folder(tmp_path, files))
    assert batch["caption"] == ["x", ""] and "such as 'b.png'" in warnings
    with pytest.raises(UsageError, match=r"1 of 2 images .* such as 'b\.png'"):
        read(tmp_path, captions=True)
    with pytest.raises(UsageError, match="2 of 3 images"):
        read(folder(tmp_path, {}, ["c.png"]))


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": lines(("a.png", ["x", "y", "z"]))},
        {"metadata.jsonl": lines(("a.png", [{"caption": text} for text in "xyz"]))},
        {"metadata.csv": "image,caption\na.png,x\na.png,y\na.png,z"},
        {"metadata.csv": "file_name,captions\na.png,\"['x', 'y', 'z']\""},
    ],
)
def test_several_captions_take_turns(tmp_path, files):
    folder(tmp_path, files, ["a.png"])
    for augment, expected in ((True, "xyz"), (False, "xxx")):
        found = [read(tmp_path, epoch, augment=augment)[0]["caption"][0] for epoch in range(3)]
        assert sorted(found) == list(expected)


@pytest.mark.parametrize(("text", "encoding"), [("снег", "cp1251"), ("雪天", "gbk")])
def test_an_older_encoding_is_read_when_it_is_named(tmp_path, text, encoding):
    table = f"file_name,text\nb.png,{text}".encode(encoding)
    folder(tmp_path, {"a.txt": text.encode(encoding), "metadata.csv": table})
    assert read(tmp_path, encoding=encoding)[0]["caption"] == [text, text]


def test_choosing_among_several(tmp_path):
    table = "file_name,text,caption\na.png,1,3\nb.png,2,4"
    files = {"metadata.csv": table, "a.txt": "5", "b.txt": "6", "a.tags": "7", "b.tags": "8"}
    folder(tmp_path, files)
    for options, expected in [
        ({"caption_field": "text"}, "12"),
        ({"captions": "metadata.csv", "caption_field": "Caption"}, "34"),
        ({"captions": ".txt"}, "56"),
        ({"captions": ".tags"}, "78"),
    ]:
        assert read(tmp_path, **options)[0]["caption"] == list(expected)


def test_a_table_in_each_split(tmp_path):
    files = {f"{s}/metadata.jsonl": lines((f"x\\{NFD}.png", s)) for s in ("test", "train")}
    folder(tmp_path, files, ["test/x/é.png", f"train/x/{NFD}.png"])
    assert read(tmp_path / "train")[0]["caption"] == ["train"]
    batch, _ = read(tmp_path, labels=False, classes=["test", "train"])
    assert batch["caption"] == ["test", "train"] and "label" not in batch


def test_one_table_above_the_splits(tmp_path):
    table = lines(("train/a.png", "x"), ("test/a.png", "y"))
    folder(tmp_path, {"metadata.jsonl": table}, ["train/a.png", "test/a.png"])
    with pytest.raises(UsageError, match=f"captions='{tmp_path}/metadata.jsonl'"):
        read(tmp_path / "test", captions=True)
    batch, warnings = read(tmp_path / "test", captions=tmp_path / "metadata.jsonl")
    assert batch["caption"] == ["y"] and not warnings


def test_a_row_for_an_image_that_is_gone_is_named(tmp_path):
    files = {"10_cat/a.txt": "", "2_dog/a.txt": "dog", "metadata.jsonl": lines(("gone.png", "x"))}
    batch, warnings = read(folder(tmp_path, files, ["10_cat/a.png", "2_dog/a.png"]))
    assert batch["caption"] == ["", "dog"] and batch["label"].tolist() == [0, 1]
    assert "gone.png" in warnings


def test_captions_stay_with_their_images_through_skips_and_a_stream(tmp_path):
    files = {f"{n}.txt": str(n) for n in range(9) if n != 2} | {"5.png": b"broken"}
    folder(tmp_path, files, [f"{n}.png" for n in range(9)])

    def source():
        options = {"captions": True, "on_error": "skip", "pixels": "uint8", "batch_size": 4}
        return ImageFolder(root=tmp_path, resolution=4, **options)

    with Server(source(), epochs=1), Consumer(batch_size=3) as loader:
        rows = [row for b in loader for row in zip(b["caption"], b["image"], strict=True)]
    assert sorted(text for text, _ in rows) == list("0134678")
    assert all(image.eq(int(text)).all() for text, image in rows)


def test_the_contract(tmp_path):
    folder(tmp_path, {"metadata.csv": CSV})
    check_producer(lambda: ImageFolder(root=tmp_path, resolution=4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"captions": "yes"}, "captions must be"),
        ({"captions": 1}, "captions must be"),
        ({"captions": False, "caption_field": "text"}, "Leave one out"),
        ({"caption_field": 3}, "name of a column"),
        ({"captions": True}, "no captions in"),
        ({"captions": ".txt"}, "has a .txt file beside it"),
        ({"captions": "nowhere.csv"}, "nowhere.csv cannot be read"),
        ({"encoding": "base64"}, "no encoding"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        read(folder(tmp_path, {}), **options)
