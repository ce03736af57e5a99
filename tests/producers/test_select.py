"""`select`: what it keeps, and what it refuses."""

import itertools
import math

import pytest
import torch
from processes import eventually
from sources import status
from torch.utils.data import DataLoader, TensorDataset
from toy_producers import Counting, Numbers, Skipping, column, first, running

from gensocket import Consumer, Server
from gensocket import status as command
from gensocket.kit import UsageError
from gensocket.producers._stages.model_labels import ModelLabels
from gensocket.producers.map import Map
from gensocket.producers.select import Select
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer


def scrambled(batch):
    return batch["index"] * 37 % 101


@pytest.mark.parametrize("source", [Numbers(100, 7), Counting(100, 1), Counting(100, 100)])
def test_keep_serves_the_best_in_their_order_and_in_full_batches(source):
    select = Select(source=source, score=scrambled, keep=0.29, capacity=100, batch_size=4)
    batches = first(select)
    best = sorted(sorted(range(100), key=lambda index: -(index * 37 % 101))[:29])
    assert column(batches, "index") == best and column(batches, "value") == [[n] for n in best]
    assert column(batches, "score") == [index * 37 % 101 for index in best]
    assert [len(batch["index"]) for batch in batches] == [4] * 7 + [1]
    assert (select.size, select.info()["share_kept"]) == (29, 0.29)


@pytest.mark.parametrize("keep", [0.01, 0.3, 1])
def test_the_share_is_exact_though_all_scores_are_equal(keep):
    select = Select(source=Numbers(999, 5), score=lambda batch: batch["epoch"], keep=keep)
    assert len(column(first(select), "index")) == math.ceil(999 * keep) == select.size


def test_single_samples_are_ranked_against_others():
    batches = first(Select(source=Numbers(batch_size=1), score=scrambled, keep=0.25), 32)
    assert min(column(batches, "score")) > 70


@pytest.mark.parametrize("source", [Numbers(200), Counting(200), Skipping(200, 1)])
def test_threshold_serves_all_that_are_over_it(source):
    made = column([{"index": batch["index"].clone()} for batch in source_batches(source)], "index")
    batches = first(Select(source=source, score=scrambled, threshold=74, batch_size=8))
    assert column(batches, "index") == [index for index in made if index * 37 % 101 > 74]
    assert {len(batch["index"]) for batch in batches[:-1]} == {8}


def source_batches(source):
    with running(source) as batches:
        yield from batches


@pytest.mark.parametrize("rule", [{"keep": 0.4}, {"threshold": 0.5}])
@pytest.mark.parametrize("size", [None, 90])
def test_the_contract_holds_with_a_random_score(rule, size):
    def score(batch):
        return torch.rand(len(batch["index"]))

    check_producer(lambda: Select(source=Numbers(size, shuffle=True), score=score, **rule))


def test_an_epoch_does_not_depend_on_those_before():
    def make():
        return Select(source=Numbers(90, shuffle=True), score=scrambled, keep=0.35, capacity=8)

    with running(select := make()) as batches:
        list(itertools.islice(batches, 3))
        after = column(list(select.batches(1)), "index")
    assert after == column(first(make(), epoch=1), "index") != column(first(make()), "index")


def test_a_score_cannot_change_what_is_served_and_a_tuple_gains_an_item():
    data = torch.arange(10.0)
    loader = DataLoader(TensorDataset(data), batch_size=5)
    [[values, scores]] = first(Select(source=loader, score=lambda b: b[0].neg_(), keep=0.5))
    assert values.tolist() == [0, 1, 2, 3, 4] == (-scores).tolist() and data.sum() == 45


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"score": lambda b: 0 / (b["index"] - 6), "keep": 0.5}, "Sample 6 of epoch 0 .* NaN"),
        ({"score": lambda b: 0 / (b["index"] - 2), "threshold": -1}, "NaN"),
        ({"score": scrambled, "threshold": 100}, "none of 1,000 .* best score is 100, and"),
        ({"score": scrambled, "threshold": 100, "source": Numbers(8)}, "none of 8 "),
        ({"score": lambda b: b["index"] < 2, "threshold": 0.5}, "none of 1,000 "),
        ({"score": lambda b: b["value"].mean(), "keep": 0.5}, "each of 4 samples, not shape"),
        ({"score": lambda b: None, "keep": 0.5}, "must return a number"),
        ({"score": scrambled, "keep": 0.5, "key": "index"}, "already has 'index'"),
        ({"score": scrambled}, "either keep"),
        ({"score": scrambled, "keep": 25}, "at most 1"),
        ({"keep": 0.5}, "Set model"),
        ({"score": "finished", "keep": 0.5}, "no 'finished'. Set score to one of"),
        ({"model": torch.nn.Identity(), "field": "value", "keep": 0.5}, "score=output"),
    ],
)
def test_a_mistake_is_an_error_before_any_batch(options, words):
    with pytest.raises(UsageError, match=words):
        first(Select(**{"source": Numbers(), **options}), 1)


def test_a_field_can_be_the_score():
    source = [{"finished": torch.tensor([False, True]), "text": ["cut", "whole"]}]
    [batch] = first(Select(source=source, score="finished", threshold=0))
    assert batch["text"] == ["whole"]


def test_rare_samples_earn_patience():
    def score(batch):
        return (batch["index"] % 100 == 8) & (batch["index"] < 10**4)

    with running(Select(source=Numbers(), score=score, threshold=0, patience=10)) as batches:
        assert next(batches)["index"].tolist() == [8, 108, 208, 308]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("score", ["confidence", "certainty"])
def test_a_frozen_models_scores(score, device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(3072, 8))
    select = Select(source=Shapes(size=64), model=model, score=score, keep=0.25)
    [kept] = first(select, device=torch.device(device))
    made = first(Shapes(size=64), device=torch.device(device))
    chances = model(torch.cat([batch["image"] for batch in made]).to(device)).softmax(1).cpu()
    ours = chances[range(64), column(made, "label")] if score == "confidence" else chances.amax(1)
    expected = dict(zip(column(made, "index"), ours.tolist(), strict=True))
    near = pytest.approx([expected[index] for index in kept["index"].tolist()], abs=5e-3)
    assert kept["score"].tolist() == near and kept["score"].min() > ours.quantile(0.74) - 5e-3
    assert list(kept) == ["image", "label", "index", "score"] and "encoders" not in select.info()


def test_a_models_classes_are_matched_to_the_sources_by_name(tmp_path):
    import transformers

    names = {0: "Sea lion, seal", 1: "cat", 2: "dog"}
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label=names
    )
    model = transformers.ResNetForImageClassification(config)
    model.classifier[1].weight.data.zero_()
    model.classifier[1].bias.data = torch.tensor([0.5, 0.3, 0.2]).log()
    model.save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 8}).save_pretrained(tmp_path)

    def scores(classes, **options):
        def labelled(batch):
            return {"image": torch.zeros(2, 3, 8, 8), "label": batch["index"]}

        source = Map(source=Numbers(2, classes=classes), function=labelled)
        return column(
            first(Select(source=source, keep=1, **{"model": tmp_path, **options})), "score"
        )

    assert scores(["dog", "sea_lion"]) == pytest.approx([0.2, 0.5])
    assert scores(["hund", "robbe"], labels="as_is") == pytest.approx([0.5, 0.3])
    with pytest.raises(UsageError, match="'hund' is the name of none"):
        scores(["hund", "cat"])
    with pytest.raises(UsageError, match="2 classes, and the model 3 with no names"):
        scores(["dog", "cat"], model=lambda images: images.mean((2, 3)))


def test_classes_that_are_named_by_numbers_are_matched_by_them():
    labels = ModelLabels("by_name")
    labels.settle(sorted(map(str, range(11))), [f"LABEL_{number}" for number in range(11)])
    assert labels.of({"label": [1, 2, 3]}, 11) == [1, 10, 2]


def test_info_and_status_give_the_share_kept():
    select = Select(source=Numbers(), score=scrambled, keep=0.25)
    with Server(select), Consumer() as loader:
        assert next(iter(loader))["score"].min() > 70
        eventually(lambda: status()["selections"] == [{"source": None, "share_kept": 0.25}])
        assert "select: keeps 25.0% of its samples" in command._render(status())
        assert loader.info["share_kept"] == 0.25


def test_batches_that_cannot_be_cut_are_refused():
    loader = DataLoader(range(8), batch_size=4, collate_fn=lambda rows: torch.tensor(rows))
    with pytest.raises(UsageError, match="rows_are_samples"):
        first(Select(source=loader, score=lambda batch: batch, keep=0.5))
