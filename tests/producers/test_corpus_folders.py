"""Which of a folder's files are its corpus."""

import gzip
import os

import pytest

from gensocket.kit import UsageError
from gensocket.producers._files.documents import corpus_files
from gensocket.producers._files.files import BrokenFiles, Warnings

RECORDS = '{"text": "The first story."}\n{"text": "The second story."}\n'
CORPUS = {
    "a.csv": "id,text\n1,A story\n",
    "b.json": '["A story", "Another"]',
    "c.jsonl": RECORDS,
    "notes.txt": "A note",
    "state.txt": "Of the union",
}


def chosen(root, files):
    for name, data in files.items():
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    warnings = Warnings()
    files = corpus_files(str(root), "utf-8", "text", BrokenFiles("raise"), warnings)
    return list(map(os.path.basename, files)), warnings.info().get("warnings", [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("README.md", "# Stories"),
        ("readme_fr.txt", "Histoires"),
        ("LICENSE.txt", "Free"),
        ("CHANGELOG.md", "More stories"),
        ("md5sums.txt", "00  a.csv"),
        ("SHA256SUMS.txt", "00  a.csv"),
        ("checksums.json", '{"a.csv": "00"}'),
        ("dataset_info.json", '{"features": {}}'),
        ("stats.json", '{"stories": 5}'),
        ("metadata.jsonl", '{"file_name": "notes.txt"}'),
        ("authors.tsv", "id\tname\n1\tAnon\n"),
        ("c.jsonl.gz", gzip.compress(RECORDS.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_what_describes_or_repeats_a_corpus_costs_and_adds_nothing(tmp_path, name, content):
    files, (warning,) = chosen(tmp_path, CORPUS | {name: content})
    assert files == list(CORPUS) and repr(name) in warning


def test_a_large_table_with_other_columns_is_kept_for_its_error(tmp_path):
    files = {"a.csv": "story\nA long story\nA longer story\n", "b.txt": "A note"}
    assert chosen(tmp_path, files) == (list(files), [])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"README.md": "# Stories"}, "holds no corpus"),
        ({"a.csv": CORPUS["a.csv"], "a.jsonl": RECORDS}, "a.csv' may be a copy"),
        ({"train.jsonl": RECORDS, "test.jsonl": RECORDS}, "'train.jsonl' and 'test.jsonl'.*splits"),
        ({"a.txt": "A note", "a.pdf": "%PDF", "README.pdf": "", "b.docx": "PK"}, "b.docx.*Convert"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        chosen(tmp_path, files)


@pytest.mark.parametrize("name", ["wiki_00", "wiki.train.tokens"])
def test_a_text_with_an_unknown_suffix_is_not_passed_over(tmp_path, name):
    beside = {"LICENSE": "Free", "SHA256SUMS": "00", "get.sh": "wget", "a.ann": "T1", "x.y": "\0"}
    assert chosen(tmp_path, {"a.txt": "A note"} | beside)[0] == ["a.txt"]
    with pytest.raises(UsageError, match=f"{name}.*suffix of 'a.txt'"):
        chosen(tmp_path, {name: "A story"})
