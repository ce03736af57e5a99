"""`task=distill` and `task=sae`, on a tiny teacher."""

import json
import math
import random
import re

import hydra
import pytest
import tiny_transformers
import torch
from host_syncs import DEVICE, host_syncs
from sweep_producers import stop_shared_streams
from torch.distributions import Categorical, kl_divergence

import gensocket
from gensocket._cli import hydra_app
from gensocket._train import data, job, report
from gensocket._train.distill import Distill, Student
from gensocket._train.held_out import held_out_config
from gensocket._train.loop import Trainer
from gensocket._train.sae import Autoencode, TopK
from gensocket._train.settings import Settings
from gensocket.producers.encode import Encode

CPU = torch.device("cpu")
SMALL = {"distill": ["model.width=16", "model.depth=1", "optimizer.lr=0.02"], "sae": ["model.k=4"]}
IDS = torch.randint(8, (4, 6), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 6, [1] * 4 + [0] * 2, [0] * 3 + [1] * 3, [1] + [0] * 5])


@pytest.fixture(autouse=True)
def in_own_folder(stream_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    stop_shared_streams()


def config(task, *overrides):
    with hydra.initialize_config_module("gensocket.conf", version_base="1.3"):
        words = [f"task={task}", *SMALL[task], *overrides]
        return hydra_app.resolve(hydra.compose("train", words))


def task_for(kind, batch, *overrides, **teacher):
    fields = {name: {"shape": list(x.shape), "dtype": str(x.dtype)} for name, x in batch.items()}
    info = {"name": "a", "fields": fields, "vocab_size": 8, "encoders": {"teacher": teacher}}
    return kind(info, Settings(config(kind.name, *overrides)))


def taught_by(logits, top_k=None, **fields):
    batch = {"input_ids": IDS, "attention_mask": MASK, **fields}
    if top_k is None:
        return batch | {"logits": logits}
    top = logits.log_softmax(-1).topk(top_k)
    return batch | {"top_ids": top.indices, "top_logprobs": top.values}


def student():
    model = Student(vocab_size=8, width=16, depth=2, heads=2)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def test_one_command_sweeps_autoencoders_over_a_models_layers(processes, tmp_path):
    tiny_transformers.save_with_words(tiny_transformers.gpt2(), tmp_path / "model")
    for name, count in (("train", 3000), ("val", 319)):
        words = random.Random(name).choices("abcdefg", k=count)
        (tmp_path / f"{name}.txt").write_text(" ".join(words))
    text = ("path=train.txt", "tokenizer=model", "length=16")
    output = processes.command(
        *("-m", "gensocket.train", "-m", "hydra.sweep.dir=out", "task=sae", "producer=activations"),
        *(f"producer.source.source.{key}" for key in text),
        *("producer.source.model=model", "producer.capacity=256", "producer.batch_size=64"),
        *("producer.source.layers=[transformer.wte,transformer.h.0]", "+held_out.path=val.txt"),
        *("layer=transformer.wte,transformer.h.0", "model.k=8", "epochs=2"),
        warm=True,
    ).succeeds(240)
    assert re.search(r"loss +explained +active +dead +measured on", output)
    assert len(re.findall(r"^#\d .* 94 .* 320 held-out samples$", output, re.M)) == 2
    first, second = (json.loads((tmp_path / f"out/{n}/result.json").read_text()) for n in (0, 1))
    assert first["stream"] == second["stream"] and first["metric"] != second["metric"]
    assert min(one["held_out"]["explained"] for one in (first, second)) > 0.7


def test_one_forward_pass_feeds_a_student_and_an_autoencoder(tmp_path):
    teacher = tiny_transformers.gpt2().eval()
    source = [{"input_ids": IDS, "attention_mask": MASK}]
    keys = {"field": "input_ids", "output": "top_logits", "layers": ["transformer.h.0"]}
    with gensocket.Server(Encode(source=source, model=teacher, **keys)):
        with data.training_stream(Settings(config("sae")), CPU) as loader:
            assert list(next(iter(loader))) == ["transformer.h.0", "attention_mask"]
        with pytest.raises(gensocket.GensocketError, match=r"named 'h'.*transformer\.h\.0"):
            job.train(config("sae", "layer=h"), tmp_path, None)
        with pytest.raises(gensocket.GensocketError, match=r"model\.vocab_size must"):
            job.train(config("distill", "model.vocab_size=7"), tmp_path, None)
        ran = [job.train(config(t, "epochs=80"), tmp_path, 0) for t in SMALL]
    teachers = torch.distributions.Categorical(logits=teacher(IDS, attention_mask=MASK).logits)
    entropy = teachers.entropy()[MASK.bool()].mean().item()
    assert entropy - 0.1 < ran[0]["metric"] < entropy + 0.15 < math.log(8)
    assert ran[1]["train"]["explained"] > 0.8 and ran[1]["train"]["active"] <= 4
    table = report.results([one | {"job": n, "overrides": []} for n, one in enumerate(ran)])
    assert re.search(r"loss +text_loss +accuracy +explained", table)


def test_held_out_text_goes_through_the_teacher_at_its_temperature():
    keys = ["producer=teacher", "producer@producer.source=language_model", "producer.temperature=2"]
    trained = config("distill", *keys)
    found = held_out_config(trained["producer"], {}, on_outputs=True)
    assert found == config("distill", *keys, "producer.source.split=test")["producer"]
    fields = {"input_ids": {"shape": [4, 6]}, "logits": {"shape": [4, 6, 8]}}
    teacher = Encode(source=[torch.zeros(4, 6)], model=torch.relu, output="logits", temperature=2)
    teacher.setup(torch.device("cpu"), 0)
    assert Distill({"fields": fields, **teacher.info()}, Settings({})).temperature == 2


@pytest.mark.parametrize("temperature", [1, 2])
@pytest.mark.parametrize("top_k", [None, 8])
def test_a_students_figures_are_those_of_its_sequences_without_padding(top_k, temperature):
    model, logits = student(), torch.randn(4, 6, 8)
    batch = taught_by(logits / temperature if top_k else logits, top_k)
    task = task_for(Distill, batch, output="logits", temperature=temperature)
    score = task.score(model, batch, CPU, 0)
    sequences = [ids[real] for ids, real in zip(IDS, MASK.bool(), strict=True)]
    alone = [model(ids[None])[0] for ids in sequences]
    wanted = (logits[MASK.bool()] / temperature).softmax(-1)
    before, after = torch.cat([one[:-1] for one in alone]), torch.cat([s[1:] for s in sequences])
    expected = {
        "loss": torch.nn.functional.cross_entropy(torch.cat(alone) / temperature, wanted),
        "text_loss": torch.nn.functional.cross_entropy(before, after),
        "accuracy": (before.argmax(1) == after).float().mean(),
    }
    torch.testing.assert_close(task.figures(score.sums), expected)
    torch.testing.assert_close(score.loss, expected["loss"])


@pytest.mark.parametrize("top_k", [None, 8])
@pytest.mark.parametrize("kl", ["forward", "reverse"])
def test_only_the_places_that_predict_an_answer_are_taught(kl, top_k):
    model, logits, labels = student(), torch.randn(4, 6, 8), torch.full((4, 6), -100)
    labels[0, 4:], labels[1, 2:4] = IDS[0, 4:], IDS[1, 2:4]
    batch = taught_by(logits, top_k, labels=labels)
    score = (task := task_for(Distill, batch, f"kl={kl}")).score(model, batch, CPU, 0)
    rows, places = [0, 0, 1, 1], [3, 4, 1, 2]
    ours, theirs = (Categorical(logits=x[rows, places]) for x in (model(IDS, MASK), logits))
    forward = kl_divergence(theirs, ours) + theirs.entropy()
    expected = forward if kl == "forward" else kl_divergence(ours, theirs)
    torch.testing.assert_close(score.loss, expected.mean(), atol=1e-4, rtol=0)
    text_loss = -ours.log_prob(labels[labels >= 0]).mean()
    torch.testing.assert_close(task.figures(score.sums)["text_loss"], text_loss)


def test_reverse_kl_from_a_teachers_top_logits_leads_to_the_teacher():
    teacher = torch.tensor([0.5, 0.25, 0.1, 0.05, 0.04, 0.03, 0.02, 0.01])
    batch = taught_by(teacher.log().expand(4, 6, 8), 3)
    task = task_for(Distill, batch, "kl=reverse", output="top_logits")
    logits = torch.zeros(8, requires_grad=True)
    for _ in range(200):
        loss = task.score(lambda *_, **__: logits.expand(4, 6, 8), batch, CPU, 0).loss
        logits.data -= torch.autograd.grad(loss, logits)[0]
    # The other five, of which nothing is known, get no more than the least of these.
    torch.testing.assert_close(logits.softmax(0)[:3], teacher[:3] / 0.95, atol=1e-3, rtol=0)
    with pytest.raises(gensocket.GensocketError, match="output=top_logits"):
        task_for(Distill, batch, "kl=reverse", output="sampled_logits")


def test_a_student_does_not_see_ahead():
    model = student()
    torch.testing.assert_close(model(IDS)[:, :3], model(IDS[:, :3]))


def test_an_autoencoders_figures_leave_out_padding_and_span_batches():
    hidden = torch.randn(4, 6, 8).where(MASK.bool()[..., None], torch.nan)
    task = task_for(Autoencode, {"x": hidden, "attention_mask": MASK})
    learner = Trainer(Settings(config("sae")), task, CPU)
    found = learner.evaluate({"x": hidden[[n]], "attention_mask": MASK[[n]]} for n in range(4))
    rows = torch.nn.functional.normalize(hidden[MASK.bool()], dim=1)
    with torch.no_grad():
        rebuilt, codes = learner.model(rows)
    error = (rebuilt - rows).square().sum(1).mean().item()
    expected = {"loss": error, "explained": 1 - error / rows.var(0, correction=0).sum().item()}
    expected |= {"active": 4, "dead": (codes.amax(0) == 0).float().mean().item(), "samples": 4}
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_mask_of_another_name_is_not_guessed_at():
    batches = [{"x": torch.rand(4, 6, 8), "keep_mask": MASK}]
    with gensocket.Server(batches), pytest.raises(gensocket.GensocketError, match="keep_mask"):
        data.training_stream(Settings(config("sae")), CPU)


def test_no_step_waits_for_the_gpu():
    batch = {"input_ids": IDS, "attention_mask": MASK, "x": torch.rand(4, 8)}
    batch |= {"top_ids": IDS[..., None], "top_logprobs": torch.zeros(4, 6, 1)}
    models = student().to(DEVICE), TopK(in_features=8, expansion=2, k=2).to(DEVICE)
    tasks = task_for(Distill, batch | {"labels": IDS}, "kl=reverse"), task_for(Autoencode, batch)
    batch["labels"] = IDS
    with host_syncs() as waits:
        for task, model in zip(tasks, models, strict=True):
            assert task.score(model, batch, DEVICE, 0).loss.device == DEVICE
    assert not waits
