"""`select`, scoring with the weights that a trainer publishes."""

import math

import pytest
import tiny_transformers
import torch
import transformers
from steering import published
from torch import nn
from toy_producers import Numbers, Skipping, column, first, running

from gensocket.kit import UsageError
from gensocket.producers.select import Select
from gensocket.producers.shapes import Shapes


def classifier(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 10))


def entropy(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


@pytest.mark.parametrize("score", [None, "loss"])
def test_a_classifiers_scores_are_of_the_batchs_version(score):
    source = Shapes(resolution=16, batch_size=64)
    select = Select(source=source, learner=classifier(0), score=score, keep=0.25, batch_size=4)
    for seed, batch in enumerate(published(select, classifier(1))):
        logits = classifier(seed)(batch["image"])
        loss = nn.functional.cross_entropy(logits, batch["label"], reduction="none")
        torch.testing.assert_close(batch["score"], loss if score else entropy(logits))


@pytest.mark.parametrize("rule", [{"keep": 0.3}, {"keep": 1}, {"threshold": 60}])
@pytest.mark.parametrize("source", [Numbers(200, 64), Numbers(200, 3), Skipping(200, 1)])
def test_no_sample_is_scored_before_its_batch_is_due(source, rule):
    due, scored = 0, {}

    def score(batch, learner):
        scored.update(dict.fromkeys(batch["index"].tolist(), due))
        return batch["index"] * 37 % 101

    select, kept = (
        Select(source=source, learner=nn.Linear(1, 1), score=score, batch_size=4, **rule),
        [],
    )
    with running(select) as batches:
        for batch in batches:
            kept += batch["index"].tolist()
            assert {scored[index] for index in batch["index"].tolist()} == {due}
            due += 1
    if "keep" in rule:
        assert len(kept) == math.ceil(len(scored) * rule["keep"]) and due == -(-len(kept) // 4)
    else:
        assert kept == [index for index in scored if index * 37 % 101 > 60]


@pytest.mark.parametrize("score", ["loss", "entropy"])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_language_model_scores_the_tokens_that_it_would_learn(score, labelled):
    model, ids = tiny_transformers.gpt2().eval(), torch.randint(8, (3, 7))
    lengths, start = [7, 5, 4], 3 if labelled else 1
    mask = (torch.arange(7) < torch.tensor(lengths)[:, None]).long()
    labels = ids.where((mask == 1) & (torch.arange(7) >= start), -100)
    batch = {"input_ids": ids, "attention_mask": mask} | ({"labels": labels} if labelled else {})
    served = first(Select(source=[batch], learner=model, score=score, keep=1))
    for row, (length, got) in enumerate(zip(lengths, column(served, "score"), strict=True)):
        output = model(ids[row, None, :length], labels=labels[row, None, :length])
        expected = output.loss if score == "loss" else entropy(output.logits[0, start - 1 : -1])
        assert got == pytest.approx(expected.mean().item(), abs=1e-5)


def test_a_masked_language_model_is_not_scored_as_a_causal_one():
    sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=8, **sizes))
    with pytest.raises(UsageError, match="or a causal language model"):
        first(Select(source=[{"input_ids": torch.randint(8, (3, 7))}], learner=model, keep=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "confidence"}, "loss or entropy"),
        ({"model": classifier(0)}, "Leave model and capacity null"),
        ({"capacity": 100}, "Leave model and capacity null"),
        ({"learner": None, "max_staleness": 2}, "needs a learner"),
        ({"field": "picture"}, "Set field"),
    ],
)
def test_refusals(options, message):
    usual = {"source": Shapes(resolution=16), "learner": classifier(0), "keep": 0.5}
    with pytest.raises(UsageError, match=message):
        first(Select(**usual | options), 1)
