"""Prompts and corpora read the same texts from every form of a file."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from gensocket.kit import UsageError
from gensocket.producers._diffusion.prompts import Prompts, from_file
from gensocket.producers._files.documents import read_pieces
from gensocket.producers._files.text import read_text
from gensocket.producers.language_model import LanguageModel
from gensocket.producers.text_to_image import TextToImage

TEXTS = ['"OPEN" on a café door', "bottle, label, text", 'a 12" record']
LABELS = ["sign", "jar", "sign"]
ROWS = [{"id": n, "text": TEXTS[n], "label": LABELS[n]} for n in range(3)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
PLAIN_TSV = "Text\tLabel\n" + "".join(f"{row['text']}\t{row['label']}\n" for row in ROWS)


def table(rows, delimiter=","):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def columns(new_writer):
    data = pa.Table.from_pylist(ROWS)
    with new_writer(out := io.BytesIO(), data.schema) as writer:
        writer.write_table(data)
    return out.getvalue()


FORMS = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "no-suffix": json.dumps(ROWS, indent=1),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "jq.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"images": [{"id": 1}], "annotations": ROWS}),
    "by-id.json": json.dumps({f"n{row['id']}": row for row in ROWS}),
    "lists.json": json.dumps({"text": TEXTS, "label": LABELS}),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS)), "label": dict(enumerate(LABELS))}),
    "utf16.JSON": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
    "a.csv": table(ROWS),
    "table.txt": table(ROWS),
    "totals.csv": table([*ROWS, {"id": 3, "text": "Total"}]),
    "quoted.tsv": table(ROWS, "\t"),
    "plain.tsv": PLAIN_TSV,
    "excel.txt": PLAIN_TSV.encode("utf-16"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.csv.bz2": bz2.compress(table(ROWS).encode()),
    "a.tsv.XZ": lzma.compress(PLAIN_TSV.encode("utf-8-sig")),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.json.lz4": pa.compress(LINES.encode(), "lz4", asbytes=True),
    "a.parquet": columns(pq.ParquetWriter),
    "a.arrow": columns(pa.ipc.new_stream),
    "a.feather": columns(pa.ipc.new_file),
}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def documents(path):
    def bad_record(where, error):
        raise UsageError(f"{where}: {error}")

    pieces = read_pieces(str(path), "utf-8", True, "text", bad_record, print)
    return "".join(piece.text + "\0" * piece.is_last for piece in pieces).split("\0")[:-1]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_texts(save, name):
    path = save(name, FORMS[name])
    assert from_file(path, None) == Prompts(TEXTS, [1, 0, 1], ["jar", "sign"])
    assert documents(path) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.csv", "text\nbottle, label, text\ntext,logo\n", ["bottle, label, text", "text,logo"]),
        ("a.csv", "text,topic\nprompt,label x\n", ["prompt"]),
        ("a.csv", 'text,topic\n"Go" sign,street\n', ['"Go" sign']),
        ("a.csv", 'text\n"say ""hi"" , then go"\n', ['say "hi" , then go']),
        ("a.csv", "text\n" + "long" * 50_000, ["long" * 50_000]),
        ("a.csv", "text,n\none,1\ntwo,1\ntotal,1\n", ["one", "two", "total"]),
        ("a.tsv", 'text\tn\n"Go on\t1\na 12"\t2\n', ['"Go on', 'a 12"']),
        ("a.txt", "text, logo\nred, barn\n", ["text, logo", "red, barn"]),
        ("a.txt", "{red|blue} car\n[cat:dog:0.5]\n", ["{red|blue} car", "[cat:dog:0.5]"]),
        ("a.txt", '{"scene": "a pier"}\n', ['{"scene": "a pier"}']),
    ],
    ids=lambda value: str(value)[:30],
)
def test_texts_that_look_like_syntax(save, name, content, texts):
    path = save(name, content)
    assert from_file(path, None).texts == documents(path) == texts


@pytest.mark.parametrize("delimiter", ",;\t")
def test_what_a_csv_writer_wrote_comes_back(save, delimiter):
    rng, parts = random.Random(0), ['"', ",", ";", " ", "\n", "text", "label", "é"]
    for _ in range(100):
        texts = ["".join(rng.choices(parts, k=5)).strip() or "a" for _ in range(4)]
        path = save("a.csv", table([{"text": one, "n": 1} for one in texts], delimiter))
        assert from_file(path, None).texts == documents(path) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"PK\x03\x04", "a spreadsheet"),
        ("a.tar.gz", gzip.compress(b"text"), "an archive"),
        ("a.yaml", "- one\n- two\n", "markup"),
        ("a.jsonl", gzip.compress(LINES.encode()), "packed data.*[.]gz"),
        ("a.txt", "{\\rtf1 one}", "RTF"),
        ("a.txt", "version https://git-lfs.example/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("a.txt", '{"body": "one"}\n{"body": "two"}', "no field.*'body'"),
        ("a.parquet", "one", "cannot be opened as .parquet"),
        ("a.json", '[\n"one",\n]', "not valid JSON.*line [23]"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"\['train', 'test'\]"),
        ("a.jsonl", '{"text": "one"}\n{"text": ["a"]}', r"2.*\['a'\] where a text"),
        ("a.csv", "a dog, a ball, grass\nbottle, label, text\njar, lid, wood\n", "no header row"),
        ("a.tsv", 'text\tn\n"a ""b"""\t1\n"cut off', "double quotes.*line 3"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_other_files_are_refused_by_name(save, name, content, message):
    path = save(name, content)
    with pytest.raises(UsageError, match=message):
        from_file(path, None)
    with pytest.raises(ValueError, match=message):
        documents(path)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"text": None}, "line 2, has no prompt: it is null"),
        ({"text": "a"}, "line 2, has no label"),
    ],
)
def test_no_prompt_or_label_goes_missing(save, second, message):
    with pytest.raises(UsageError, match=message):
        from_file(save("a.jsonl", f"{json.dumps(ROWS[0])}\n{json.dumps(second)}"), None)


@pytest.mark.parametrize("text", ["", "é", "¤§¶†‡ ÃÂ ©®™ ±±±", "猫🙂\x1b[0m ÀàÈ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_guessed_at(save, text, encoding):
    assert read_text(save("a.txt", text.encode(encoding))) == text


def test_zstd_frames_with_the_longest_window(save):
    zstd = pytest.importorskip(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    frames = [packer.compress(line.encode()) + packer.flush() for line in LINES.splitlines(True)]
    path = save("a.jsonl.zst", b"".join(frames))
    assert from_file(path, None).texts == documents(path) == TEXTS
    with pytest.raises(ValueError, match="cannot be read"):
        documents(save("a.jsonl.zst", b"".join(frames)[:-5]))


def test_what_is_too_large_is_refused_with_the_limit(save, monkeypatch):
    with pytest.raises(UsageError, match=r"a\.txt, line 2, is over the limit of 1,048,576"):
        from_file(save("a.txt", "short\n" + "long " * 2**18), None)
    path = save("a.jsonl.gz", gzip.compress(json.dumps({"text": "long " * 2**15}).encode()))
    with pytest.raises(UsageError, match=r"a\.jsonl\.gz is over the limit of 1,000 characters"):
        read_text(path, most=1000)
    monkeypatch.setattr("gensocket.producers._files.documents.MOST_HELD", 1000)
    with pytest.raises(ValueError, match="over the limit of 1,000 characters"):
        documents(path)


@pytest.mark.parametrize("producer", [TextToImage, LanguageModel])
def test_the_prompt_keys(save, producer):
    path = save("my prompts.jsonl", LINES)
    for slip in (str(path), [str(path)], "missing.json"):
        with pytest.raises(UsageError, match="Set prompt_file="):
            producer(prompts=slip)
    with pytest.raises(UsageError, match="one source"):
        producer(prompts=["a"], prompt_file=path)
    with pytest.raises(UsageError, match="no field 'body'"):
        producer(prompt_file=path, prompt_field="body").setup(torch.device("cpu"), 0)
    assert from_file(path, None, "label").texts == LABELS
    older = save("older.csv", "рыжий кот\nспит".encode("cp1251"))
    with pytest.raises(UsageError, match="starts with 'рыжий кот'"):
        producer(prompt_file=older, encoding="cp1251").setup(torch.device("cpu"), 0)


def test_an_empty_table_is_empty(save):
    assert documents(save("a.csv", "\n")) == []
    with pytest.raises(UsageError, match="no prompts"):
        from_file(save("a.csv", "\n"), None)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_wrong_column_names_prompt_field_and_every_column(save, name):
    row = {f"long_column_{n}": "a" for n in range(15)}
    pq.write_table(pa.Table.from_pylist([row]), out := io.BytesIO())
    content = {"a.jsonl": json.dumps(row), "a.csv": table([row]), "a.parquet": out.getvalue()}
    with pytest.raises(UsageError, match=r"long_column_14.*Set prompt_field="):
        from_file(save(name, content[name]), None)
