import gzip
import json
import unicodedata
from contextlib import closing

import pytest
import torch
from tiny_transformers import words
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from gensocket import Consumer
from gensocket._base.errors import UsageError
from gensocket.kit import epoch_batches
from gensocket.producers._files import documents
from gensocket.producers.text import Text
from gensocket.testing import check_producer

STORY = "The café opened; nobody came.\n\n  Then Zoë did.\nThe end."


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    model = Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    model.train_from_iterator([STORY], trainers.BpeTrainer(initial_alphabet=alphabet))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model, eos_token="<end>")
    tokenizer.name_or_path = str(tmp_path_factory.mktemp("tokenizer"))
    tokenizer.save_pretrained(tokenizer.name_or_path)
    return tokenizer


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(files, **options):
        for name, data in files.items():
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        defaults = {"path": tmp_path, "tokenizer": tokenizer.name_or_path, "length": 1}
        with closing(Text(shuffle=False, **defaults | options)) as producer:
            producer.setup(torch.device("cpu"), 0)
            ids = torch.cat([batch["input_ids"] for batch in epoch_batches(producer, 0, 0)])
            return ids, tokenizer.decode(ids.flatten()), producer.info()

    return load


def test_documents_are_packed_without_padding(load, tokenizer, tmp_path):
    files = {"a.txt": STORY, "B.MD": "Short", ".hidden.txt": "no", "empty.txt": "", "c.png": "no"}
    ids, _, info = load(files, length=5)
    expected = tokenizer.encode(f"Short<end>{STORY}<end>")
    assert ids.dtype == torch.int64 and ids.shape == (len(expected) // 5, 5)
    assert ids.flatten().tolist() == expected[: ids.numel()]
    assert "1 of type '.png'" in info.pop("warnings")[0]
    assert info.pop("tokenizer") == tokenizer.name_or_path
    assert info.pop("vocabulary").startswith(f"{len(tokenizer)}:")
    assert info == {"skipped": 0, "vocab_size": len(tokenizer), "eos_token_id": expected[-1]}
    options = {"tokenizer": tokenizer.name_or_path, "length": 2, "batch_size": 3}
    check_producer(lambda: Text(path=tmp_path / "a.txt", **options))


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (STORY.encode("utf-8-sig"), "utf-8"),
        (STORY.replace("\n", "\r\n").encode("utf-16"), "utf-8"),
        (STORY.replace("\n", "\r").encode("utf-32"), "utf-8"),
        (f"\n\n{STORY}\r\n\r\n\x1a", "utf-8"),
        (unicodedata.normalize("NFD", STORY), "utf-8"),
        (STORY.encode("cp1252"), "cp1252"),
    ],
)
def test_how_a_file_was_saved_does_not_matter(load, data, encoding):
    assert load({"a.txt": data}, encoding=encoding)[1] == f"{STORY}<end>"
    lines = load({}, encoding=encoding, document="line")[1]
    assert lines == "The café opened; nobody came.<end>Then Zoë did.<end>The end.<end>"


def test_a_long_file_is_tokenised_as_if_whole(load, tokenizer, monkeypatch):
    monkeypatch.setattr(documents, "_PIECE", 40)
    text = "\n".join([STORY] * 30)
    assert load({"a.txt": text})[0].flatten().tolist() == tokenizer.encode(f"{text}<end>")


@pytest.mark.parametrize("marks_the_start", [False, True])
def test_a_long_record_is_tokenised_in_pieces(load, tmp_path_factory, monkeypatch, marks_the_start):
    model = Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.Metaspace()
    if marks_the_start:
        model.normalizer = normalizers.Prepend("▁")
    model.train_from_iterator([STORY])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model, eos_token="<end>")
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("metaspace"))
    text, sizes, call = " ".join([STORY] * 30), [], PreTrainedTokenizerFast.__call__

    def measured(self, texts, **options):
        sizes.extend(map(len, texts))
        return call(self, texts, **options)

    monkeypatch.setattr("gensocket.producers._files.documents._PIECE", 100)
    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", measured)
    ids = load({"a.jsonl": json.dumps({"text": text})}, tokenizer=folder)[0]
    assert ids.flatten().tolist() == tokenizer.encode(f"{text}<end>") and 50 < max(sizes) < 200


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("<s> $A", [8, 1, 9, 8, 2, 9]),
        ("<s> $A </s>", [8, 1, 9, 8, 2, 9]),
        ("</s> $A", [9, 1, 9, 8, 2]),
        ("$A", [1, 9, 8, 2, 9]),
    ],
)
def test_a_document_starts_as_the_tokenizer_starts_it(load, tmp_path_factory, template, expected):
    words(template).save_pretrained(folder := tmp_path_factory.mktemp("words"))
    ids = load({"a.txt": "a\n<s> b"}, tokenizer=folder, document="line")[0]
    assert ids.flatten().tolist() == expected


def test_through_the_command(processes, tmp_path, tokenizer):
    (tmp_path / "story.txt").write_text(STORY, "utf-8")
    options = ["producer.path=story.txt", f"producer.tokenizer={tokenizer.name_or_path}"]
    server = processes.serve("producer=text", "producer.length=1", "epochs=1", *options)
    with Consumer() as loader:
        (batch,) = loader
    assert tokenizer.decode(batch["input_ids"][batch["index"].argsort(), 0]) == f"{STORY}<end>"
    server.succeeds()


def test_json_lines(load):
    lines = ["\ufeff" + json.dumps({"body": STORY}), "", '{"body": "Hi", "id": 2}', ""]
    assert load({"a.jsonl": "\r\n".join(lines)}, field="body")[1] == f"{STORY}<end>Hi<end>"


def test_broken_files_and_records_are_skipped_whole(load, caplog, monkeypatch):
    monkeypatch.setattr("gensocket.producers.text._GROUP", 10)
    files = {
        "a.txt": b"A long start.\n" * 2000 + b"\xff",
        "b.jsonl": '{"text": "One"}\n{"text": \n{"text": "\\ud83d"}\n{"text": "Two"}',
    }
    _, text, info = load(files, on_error="skip", document="line")
    assert text == "One<end>Two<end>" and info["skipped"] == 3
    assert "a.txt" in caplog.text and "b.jsonl:2" in caplog.text


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.txt": STORY.encode("cp1252")}, {}, r"a\.txt.*encoding=cp1252"),
        ({"a.txt": "plain".encode("utf-16-le")}, {}, r"a\.txt.*encoding=utf-16-le"),
        ({"a.jsonl": '\n{"body": "x"}'}, {}, r"a\.jsonl:2.*\['body'\]"),
        ({"a.txt": "Hi"}, {"length": 128}, "fewer than length=128"),
        ({"a.txt": "Hi"}, {"tokenizer": "./no/such/folder"}, "Cannot load the tokenizer"),
        ({}, {"path": "no-such-file.txt"}, "no file or folder"),
        ({}, {"encoding": "klingon"}, "no encoding"),
        ({}, {"document": "page"}, "document must be file or line"),
    ],
)
def test_mistakes_are_explained(load, files, options, message):
    with pytest.raises(UsageError, match=message):
        load(files, **options)


def test_a_bad_byte_spoils_only_its_record(load):
    lines = b'{"text": "One"}\n{"text": "caf\xe9"}\n\0\0\n{"text": "Two"}'
    _, text, info = load({"a.jsonl": lines}, on_error="skip")
    assert text == "One<end>Two<end>" and info["skipped"] == 2
    with pytest.raises(UsageError, match=r"a\.jsonl:2.*encoding=cp1252"):
        load({})


def test_null_texts_are_left_out_and_counted(load, caplog):
    lines = '{"text": "One"}\n{"text": null}\n{"text": NaN}\n{"text": "Two"}'
    assert load({"a.jsonl": lines})[1] == "One<end>Two<end>"
    assert "2 record(s)" in caplog.text and "null 'text'" in caplog.text


def test_no_field_keeps_the_syntax(load):
    assert load({"a.json": '{"text": "One"}'}, field=None)[1] == '{"text": "One"}<end>'


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        ({"a.txt": "One", "b.txt.gz": gzip.compress(b"Two"), "a.csv": "id\nno"}, "a.csv"),
        ({"a.txt": "One", "a.txt.gz": gzip.compress(b"One"), "b.md": "Two"}, "a.txt.gz"),
        ({"README.md": "no", "a.json": '["One"]', "b.csv": "text\nTwo"}, "README.md"),
    ],
)
def test_a_folders_metadata_and_copies_are_not_its_corpus(load, caplog, files, left_out):
    assert load(files)[1] == "One<end>Two<end>"
    assert repr(left_out) in caplog.text


def test_a_truncated_archive_is_a_broken_file(load):
    files = {"a.txt.gz": gzip.compress(STORY.encode())[:-12], "b.txt": "Two"}
    assert load(files, on_error="skip")[1] == "Two<end>"
    with pytest.raises(UsageError, match=r"a\.txt\.gz.*ended before"):
        load({})


def test_trainers_get_the_warnings_but_not_one_for_every_file(load):
    files = {f"{n}.jsonl": '{"text": "One"}\n{"text": null}' for n in range(1, 15)}
    warnings = load(files | {"a.csv": "id\nno"})[2]["warnings"]
    assert "'a.csv'" in warnings[0] and "null" in warnings[1]
    assert len(warnings) == 11 and "more files" in warnings[-1]


@pytest.mark.parametrize(
    "files",
    [{"a.jsonl": '{"body": "a"}'}, {"a.jsonl": '{"text": 1, "body": "a"}'}, {"a.csv": "body\na"}],
)
def test_a_wrong_column_names_field(load, files):
    with pytest.raises(UsageError, match=r"body.*Set field=") as caught:
        load(files)
    assert "on_error" not in str(caught.value)
    with pytest.raises(UsageError, match="Check field="):
        load(files, on_error="skip")


def test_one_record_without_the_field_can_be_skipped(load):
    with pytest.raises(UsageError, match="on_error=skip"):
        load({"a.jsonl": '{"text": "a"}\n{"body": "b"}'})
