"""What makes a held-out score a true one."""

import contextlib
import json
import shutil

import pytest
from sweep_producers import producers_in_threads
from test_train import FOLDER, config, held_out

from gensocket._base.errors import UsageError
from gensocket._train import job
from gensocket._train.held_out import NoHeldOut
from gensocket._train.images import ImageTask
from gensocket._train.settings import Settings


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


CHAT = ["producer=teacher", "producer@producer.source=chat", "producer.source.follow=true"]


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ([], r"2 of the held-out prompts.*\+held_out\.prompt_file=val\.txt"),
        (["+held_out.answers=2", "+held_out.system=Hello"], "2 of the held-out prompts"),
        (["+held_out.prompt_file=leaks.jsonl"], "1 of the held-out prompts, such as 'why not'"),
        (["producer@validation=chat", "validation.prompts=[Who]"], r"validation\.prompt_file"),
        (["+held_out.prompts=[When]"], None),
    ],
)
def test_held_out_prompts_are_never_trained_on(changes, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.txt").write_text("Who\r\nWhy not\r\n", "utf-8-sig")
    chats = ([{"role": "user", "content": text}] for text in ("why  NOT", "When"))
    (tmp_path / "leaks.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    with pytest.raises(NoHeldOut, match=refusal) if refusal else contextlib.nullcontext():
        found = held_out(*CHAT, "producer.source.prompt_file=train.txt", *changes)
        assert (found["prompts"], found["prompt_file"], found["follow"]) == (["When"], None, False)


def test_a_validation_producer_keeps_its_stages_and_may_not_overlap():
    keys = ["producer=shapes", "producer@validation=select", "validation.keep=0.5"]
    assert held_out(*keys, "validation.source.split=val")["keep"] == 0.5
    with pytest.raises(NoHeldOut, match=r"validation\.source\.split=val"):
        held_out(*keys)


OWN = ["producer=dataset", "producer.dataset._target_=sweep_producers.digits", "max_steps=1"]
OWN += ["model.num_classes=2"]


@pytest.mark.parametrize("more", [[], ["producer.shuffle=false", "producer.batch_size=8"]])
def test_a_dataset_that_ignores_its_split_is_not_scored(more, tmp_path):
    with producers_in_threads():
        assert job.train(config(*OWN, *more), tmp_path, None)["held_out"]
        more = [*OWN, *more, "+producer.dataset.ignores=true"]
        assert job.train(config(*more), tmp_path, None)["held_out"] is None
        with pytest.raises(UsageError, match="size and first samples"):
            job.train(
                config(*more, "+held_out.split=val", "+held_out.batch_size=5"), tmp_path, None
            )


def test_held_out_images_that_the_model_cannot_read_are_refused_at_the_start(tmp_path):
    with producers_in_threads(), pytest.raises(UsageError, match=r"other channels.*\[3\].*\[1\]"):
        job.train(config(*OWN, "+held_out.dataset.channels=3"), tmp_path, None)


def test_one_class_is_nothing_to_classify():
    fields = {"image": {"shape": [2, 3, 8, 8]}, "label": {"shape": [2], "dtype": "int64"}}
    with pytest.raises(UsageError, match="one class"):
        ImageTask({"name": "a", "fields": fields, "classes": ["faces"]}, Settings({}))
