"""What makes a held-out score a true one."""

import shutil

import pytest
from test_train import FOLDER, held_out

from gensocket._base.errors import UsageError
from gensocket._train.held_out import NoHeldOut
from gensocket._train.task import Task


@pytest.mark.parametrize(
    ("source", "shuffle"), [("producer=dataset", None), (f"{FOLDER} +held_out.root=val", True)]
)
def test_the_first_batches_are_a_fair_draw(source, shuffle):
    found = held_out(*source.split(), "producer.shuffle=false", "producer.drop_last=true")
    assert (found["shuffle"], found["drop_last"]) == (shuffle, False)


def test_copies_of_training_files_are_not_held_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("photos", "val"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "LICENSE").write_text("Free")
        (tmp_path / folder / "a.png").write_text(folder[0] * 1000)
    overrides = [*FOLDER.split(), "+held_out.root=val"]
    assert held_out(*overrides)["root"] == "val"
    shutil.copy(tmp_path / "photos/a.png", tmp_path / "val")
    with pytest.raises(NoHeldOut, match=r"such as .*val/a\.png"):
        held_out(*overrides)


def test_one_class_is_nothing_to_classify():
    fields = {"image": {"shape": [2, 3, 8, 8]}, "label": {"shape": [2], "dtype": "int64"}}
    with pytest.raises(UsageError, match="one class"):
        Task.choose("auto", {"name": "a", "fields": fields, "classes": ["faces"]}, None)
