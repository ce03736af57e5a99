import pytest

from gensocket._base.errors import UsageError
from gensocket.producers._diffusion.prompts import Prompts, from_file

TEXTS = ["a dog, running; fast", 'a café "au lait"']
TABLE = 'prompt,label\n"a dog, running; fast",dog\n"a café ""au lait""",cup\n'


def read(tmp_path, name, content, classes=None, encoding="utf-8"):
    file = tmp_path / name
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return from_file(file, classes, None, encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    lines, table = end.join(TEXTS).encode(encoding), TABLE.replace("\n", end).encode(encoding)
    # A byte order mark overrules the named encoding.
    named = "utf-8" if encoding == "utf-8" else "cp1252"
    assert read(tmp_path, "p.txt", lines, None, named) == Prompts(TEXTS, [], [])
    assert read(tmp_path, "p.CSV", table, None, named) == Prompts(TEXTS, [1, 0], ["cup", "dog"])


@pytest.mark.parametrize(
    "content",
    [
        'Prompt;Label\n"a dog, running; fast";dog\n;\na café "au lait";cup\n',
        'sep=;\nlabel;notes;prompt\ndog;;"a dog, running; fast"\ncup;x;a cafe\u0301 "au lait";\n',
        'caption\tclass\na dog, running; fast\tdog\na café "au lait"\tcup',
        "Prompts\n\n" + TABLE,
        "Prompts\nExported today\n" + TABLE.replace("t,l", "t, l"),
        f"```csv\n{TABLE}```",
        TABLE.replace('",', '" , ').replace("t,l", "t, l"),
    ],
)
def test_tables_as_spreadsheets_and_people_write_them(tmp_path, content):
    assert read(tmp_path, "p.csv", content) == Prompts(TEXTS, [1, 0], ["cup", "dog"])


def test_a_single_column_keeps_its_commas(tmp_path):
    assert read(tmp_path, "p.csv", 'prompt\na, b\n"c, d"\n').texts == ["a, b", "c, d"]


@pytest.mark.parametrize(("labels", "message"), [(("dog", "Dog."), "both"), ((3, "n/a"), "mixes")])
def test_a_slip_in_a_label_does_not_become_a_class(tmp_path, labels, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, "p.csv", "prompt,label\na,{}\nb,{}\n".format(*labels))


def test_numbers_are_labels_and_classes_set_the_order(tmp_path):
    assert read(tmp_path, "p.csv", "prompt,label\na,1.0E+01\nb,2.0\n").labels == [10, 2]
    assert read(tmp_path, "p.csv", TABLE, ["dog", "fox", "cup"]).labels == [0, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a dog,dog\n", "no header row"),
        ("prompt,label\n\n", "no prompts"),
        ("prompt,label\na,dog\nbig, red,dog\n", "line 3, has more cells"),
        ("prompt,label\na,\n", "line 2, has no label"),
        ("prompt,label\n,dog\n", "line 2, has no prompt"),
        ("prompt,label\na,cat\n", "line 2: No class 'cat'"),
        ('prompt,label\n"a,dog\nb,dog\n', "double quote"),
        ("prompt\na\n", "no 'label' column"),
        (b"PK\x03\x04\x00\x00\xff", "not text"),
        (TABLE.encode("cp1252"), "p.csv is not UTF-8.*encoding=cp1252"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, "p.csv", content, ["dog"])
