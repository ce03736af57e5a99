"""`publish_every`: a job's model as its producer's learner."""

import collections
import json
from pathlib import Path

import pytest
import tiny_transformers
import torch
from sweep_producers import Steered, producers_in_threads
from test_train import config, in_own_folder, sweep  # noqa: F401
from test_train_resume import run, saved
from tiny_chats import PROMPTS, save_chat

import gensocket
from gensocket._train import data, models
from gensocket._train.images import ImageTask
from gensocket._train.settings import Settings


@pytest.fixture
def trained_on(monkeypatch):
    """The batches of the jobs in this process, whose producers are here too."""
    seen, batches = [], data.batches
    monkeypatch.setattr(data, "batches", lambda *a: (seen.append(b) or b for b in batches(*a)))
    with producers_in_threads():
        yield seen


def versions(batches):
    return [set(batch["version"].tolist()) for batch in batches]


def test_a_sweeps_jobs_steer_one_producer_only_if_their_models_are_the_same(processes):
    Path("conf/producer").mkdir(parents=True)
    mine = "_target_: sweep_producers.Steered\nlearner: null\nmax_staleness: null"
    Path("conf/producer/mine.yaml").write_text(mine)
    sweep(
        processes,
        *("producer=replay", "producer@producer.source=mine", "producer.reuse=1"),
        *("producer.capacity=8", "model.width=2,4", "seed=0,1", "publish_every=2", "max_steps=20"),
        *("eval_steps=0", "min_consumers=2", "--config-dir", "conf"),
    ).succeeds(280)
    streams = [json.loads(Path(f"out/{n}/result.json").read_text())["stream"] for n in range(4)]
    assert streams[0] == streams[1] != streams[2] == streams[3]
    newest = collections.defaultdict(dict)
    for line in Path("steered").read_text().splitlines():
        pid, publisher, version, size = map(int, line.split())
        newest[pid, size] |= {publisher: version} if publisher else {}
    sizes = [sum(map(torch.numel, saved(f"out/{n}")["model"].values())) for n in (0, 2)]
    assert sorted(size for _, size in newest) == sizes
    assert all(len(found) == 2 and min(found.values()) >= 7 for found in newest.values()), newest


@pytest.mark.parametrize("pixels", ["float32", "uint8"])
def test_select_scores_with_the_weights_of_the_step_before_and_after_a_resume(pixels, trained_on):
    keys = ["producer=select", "producer.score=loss", "producer.keep=0.5", "publish_every=1"]
    keys += [f"producer.source.pixels={pixels}", "producer.source.batch_size=8", "eval_steps=1"]
    run(*keys, "producer.max_staleness=0", "max_steps=5")
    assert versions(trained_on) == [{1}, {2}, {3}, {4}, {5}]
    info = json.loads(Path("out/info.json").read_text())
    model = models.build(config()["model"], (task := ImageTask(info, Settings({}))).facts)
    model.load_state_dict(saved("out")["model"])
    run("resume=out", "max_steps=6")
    images, labels = task.pose(trained_on[5], torch.device("cpu"), 0)
    losses = torch.nn.functional.cross_entropy(model(images), labels, reduction="none")
    torch.testing.assert_close(trained_on[5]["score"], losses)
    assert trained_on[5]["index"].min() > trained_on[0]["index"].max()


@pytest.mark.parametrize("source", ["chat", "language_model"])
def test_a_student_writes_under_the_teacher_and_on_resuming_is_never_untrained(source, trained_on):
    save_chat(Path("teacher"))
    save_chat(Path("student"), family="qwen3", head_dim=8)
    keys = ["task=distill", "kl=reverse", "producer=teacher", "producer.output=logits"]
    keys += ["producer.model=teacher", f"producer@producer.source={source}", "publish_every=1"]
    own = ["model=teacher", "follow=true", "length=20", "batch_size=2", f"prompts={PROMPTS}"]
    if source == "chat":
        own += ["max_new_tokens=4"]
        keys += ["model=causal_lm", "model.name=student", "+held_out.prompts=[b]"]
    result = run(*keys, *(f"producer.source.{key}" for key in own), "max_steps=12")
    assert result["held_out"] and min(versions(trained_on)[-1]) > 6
    run("resume=out", "max_steps=16")
    assert len(trained_on) == 16 and all(0 not in found for found in versions(trained_on[12:]))


def test_a_student_with_another_tokenizer_is_refused(trained_on):
    save_chat(Path("teacher"))
    tiny_transformers.save_with_words(tiny_transformers.gpt2(), Path("other"), list("hijklmno"))
    keys = ["task=distill", "model=causal_lm", "model.name=other", "producer=teacher"]
    keys += ["producer@producer.source=language_model", "producer.source.length=8"]
    with pytest.raises(gensocket.GensocketError, match="teacher's tokenizer"):
        run(*keys, "producer.model=teacher", "producer.source.model=teacher")


def test_a_running_stream_takes_the_weights_or_says_why_not():
    learner = models.cnn(in_channels=1, num_classes=2, width=16)
    with gensocket.Server(Steered(learner, 0)):
        run("publish_every=2", "max_steps=6")
        with pytest.raises(gensocket.GensocketError, match="shape"):
            run("publish_every=2", "model.width=8")
    assert max(int(line.split()[2]) for line in Path("steered").read_text().splitlines()) == 3
    with (
        gensocket.Server(Steered(None)),
        pytest.raises(gensocket.GensocketError, match="no weights"),
    ):
        run("publish_every=2")
