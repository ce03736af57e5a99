"""Describing code and settings: what changes a description, and what does not."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from gensocket.kit import describe

SCRIPT = '''
import argparse, collections, dataclasses, enum, functools, logging, re
import numpy as np, torch
from random import randint
from numpy.random import rand

args = argparse.Namespace(size=8, lr=0.1)
config = {"gain": 2, "decay": 0.5}
log = logging.getLogger("mine")
Pair = collections.namedtuple("Pair", "x y")

class Mode(enum.Enum):
    NEAR = 1

@dataclasses.dataclass(slots=True)
class Options:
    pad: int = 4

@functools.lru_cache
def helper(x):
    return x + 11

class Base(torch.utils.data.Dataset):
    @property
    def shift(self):
        return 12

class Data(Base):
    """Some words."""

    def __init__(self, scale):
        self.rows, self.table = torch.arange(6), np.eye(3)
        self.names = {"cat", "dog", "bird"}
        self.files = [(f"{n}.png", n) for n in range(100)]
        self.pairs = [Pair(n, Mode.NEAR) for n in range(40)]
        self.options, self.pattern, self.me = Options(), re.compile("a+"), self
        self.transform = lambda x: x * scale
        self.round = functools.partial(round, ndigits=3)
        self.pool = torch.nn.Sequential(torch.nn.AvgPool2d(2))

    @torch.no_grad()
    def __getitem__(self, index):
        """More words."""
        log.debug("reading", randint(0, 9), rand())
        if index in {"a", "b", "c"}:
            return [config["gain"] * n for n in range(args.size)]
        return helper(self.rows.sum(dim=0))  # A comment.

data = Data(scale=5)
'''


def described(script=SCRIPT):
    scope = {"__name__": "__main__"}
    exec(compile(script, "<cell>", "exec"), scope)
    return describe(scope["data"], "data")


@pytest.mark.parametrize(
    "old, new, named",
    [
        ("size=8", "size=9", "args.size is 9, not 8"),
        ('"gain": 2', '"gain": 3', "config.gain is 3, not 2"),
        ("x + 11", "x - 11", "helper"),
        ("return 12", "return 13", "shift"),
        ("scale=5", "scale=6", "data.transform.scale is 6, not 5"),
        ("x * scale", "x / scale", "data.transform differs"),
        ("arange(6)", "arange(1, 7)", "data.rows differs"),
        ("eye(3)", "ones((3, 3))", "data.table differs"),
        ('"bird"', '"fish"', "data.names"),
        (".png", ".jpg", "data.files"),
        ("Pair(n,", "Pair(-n,", "data.pairs"),
        ("Options()", "Options(5)", "data.options.pad is 5, not 4"),
        ("a+", "a*", "data.pattern"),
        ("ndigits=3", "ndigits=2", "ndigits"),
        ("AvgPool2d(2)", "AvgPool2d(3)", "kernel_size is 3, not 2"),
        ("dim=0", "axis=0", "__getitem__"),
    ],
)
def test_an_edit_is_named(old, new, named):
    before, after = described(), described(SCRIPT.replace(old, new))
    assert not before.unseen and before.digest != after.digest
    assert named in "\n".join(after.differences(before.facts))


@pytest.mark.parametrize(
    "old, new",
    [
        ("lr=0.1", "lr=0.2"),
        ('"decay": 0.5', '"decay": 0.9'),
        ("words", "prose"),
        ("# A comment.", "\n\n"),
        ("class Base", "\n\n\nclass Base"),
    ],
)
def test_an_edit_that_decides_nothing_changes_nothing(old, new):
    assert described(SCRIPT.replace(old, new)).differences(described().facts) == []


def test_another_process_gives_the_same_digest():
    end = "from gensocket.kit import describe; print(describe(data, 'data').digest)"
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT + end],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.strip() == described().digest, done.stderr


def test_a_module_imported_inside_a_function_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late_helpers.py").write_text("GAIN = 2\ndef boost(x): return x * GAIN")

    def transform(x):
        from late_helpers import boost

        return boost(x)

    assert describe(transform, "f").facts["f.late_helpers.boost.GAIN"] == "2"


def test_what_cannot_be_seen_is_listed_and_attributes_can_be_left_out():
    layer = torch.nn.ReLU()
    with open(__file__) as layer.file:
        assert describe(layer, "layer").unseen == {"layer.file": "TextIOWrapper"}
        assert not describe(layer, "layer", lambda owner, name: name == "file").unseen


def test_a_mapped_array_counts_by_its_file_and_place(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros(8))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    first, second = describe(rows[:4], "rows"), describe(rows[4:], "rows")
    assert first.digest != second.digest and str(tmp_path / "rows.npy") in first.texts["rows"]
