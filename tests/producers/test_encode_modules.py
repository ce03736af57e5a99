"""`encode` with modules and functions of the user's, and its sparse logits."""

import pytest
import torch
from test_encode_text import TEXTS, Table, close, encoded, padded
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from toy_producers import Numbers, Skipping, first

from gensocket._base.errors import UsageError
from gensocket.producers._encode import logits as pieces
from gensocket.producers._encode.inputs import own_copy
from gensocket.producers.cache import Cache
from gensocket.producers.encode import Encode

VALUES = {"value": torch.tensor([[-1.0], [2.0]])}


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.pair = nn.Linear(1, 1), nn.GRU(1, 2)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, value):
        return self.relu(self.pair(self.shared(self.shared(value)))[0])


def test_each_call_of_a_module_and_outputs_that_change_later():
    model = Twice()
    batch = encoded(model, VALUES, "value", layers=["shared:1", "shared:2", "pair"])
    close(batch["shared:1"], model.shared(VALUES["value"]))
    close(batch["shared:2"], model.shared(batch["shared:1"]))
    close(batch["pair"], model.pair(batch["shared:2"])[0])
    with pytest.raises(UsageError, match=r"more than once.*'shared:2'"):
        encoded(model, VALUES, "value", layers=["shared"])
    assert not any(module._forward_hooks for module in model.modules())
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
    batch = encoded(model, VALUES, "value", layers=[0])
    assert batch["0"].equal(VALUES["value"]) and batch["features"].min() == 0


def test_with_no_output_the_model_stops_at_the_last_layer():
    model = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(99, 1))
    batch = encoded(model, VALUES, "value", output=None, layers=["1", "0"])
    assert list(batch) == ["value", "index", "1", "0"]
    close(batch["1"], batch["0"].tanh())


def test_several_fields_go_by_name_or_in_order():
    def model(x, scale=1, index=None):
        return {"sum": x[:, 0] * scale + index, "count": index}

    batch = encoded(model, VALUES, ["value", "index"], store_dtype="bfloat16", keep_field=False)
    assert list(batch) == ["sum", "count"] and batch["sum"].tolist() == [-1, 3]
    assert (batch["sum"].dtype, batch["count"].dtype) == (torch.bfloat16, torch.int64)
    named = {"index": "index", "scale": "index", "x": "value"}
    assert encoded(model, VALUES, named, key="my")["my_sum"].tolist() == [0, 3]
    assert encoded(torch.sub, VALUES, ["index", "value"])["features"].tolist() == [[1, 2], [-2, -1]]


def test_a_function_gets_strings_unless_it_has_a_tokenizer(tmp_path):
    import tiny_transformers

    def lengths(texts):
        return torch.tensor([len(text) for text in texts])

    def tokens(ids, attention_mask):
        return ids.sum(1) + attention_mask.sum(1)

    tiny_transformers.save_with_words(tiny_transformers.gpt2(), tmp_path)
    assert encoded(lengths, {"text": TEXTS}, "text")["features"].tolist() == [9, 3, 5]
    batch = encoded(tokens, {"text": TEXTS}, "text", tokenizer=tmp_path)
    assert batch["features"].tolist() == [20, 15, 10]
    assert batch["input_ids"].equal(padded()["input_ids"])
    [batch] = first(Encode(source=[{"text": []}], model=tmp_path, field="text", output="hidden"))
    assert batch["hidden"].shape == (0, 1, 16)


def test_a_language_model_of_the_users_is_given_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(pieces, "_TOKENS", 10)
    model, rows = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8)), []
    model.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    batch = encoded(model, padded(), output="top_logits", top_k=2, layers=["0"])
    assert rows == [2, 1]
    close(batch["top_logprobs"], model(batch["input_ids"]).log_softmax(-1).topk(2).values)
    close(batch["0"], model[0](batch["input_ids"]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("spread", [0.0, 2.0, 200.0])
def test_sampled_logits_give_the_whole_gradient_on_average(spread, device):
    torch.manual_seed(0)
    teacher, student = torch.randn(40) * spread, torch.randn(40, requires_grad=True)

    def gradient(ids, logprobs):
        losses = -(logprobs.exp() * student.log_softmax(-1)[ids]).sum(-1)
        return torch.autograd.grad(losses.mean(), student)[0]

    def served(output):
        def model(value):
            return teacher.to(device).expand(len(value), 100, 40)

        source = Numbers(size=100, batch_size=100)
        options = {"field": "value", "output": output, "top_k": 6, "temperature": 2}
        [batch] = first(Encode(source=source, model=model, **options), device=torch.device(device))
        return batch["top_ids"].cpu(), batch["top_logprobs"].cpu()

    exact = gradient(torch.arange(40), (teacher / 2).log_softmax(-1))
    ids, logprobs = served("sampled_logits")
    assert (gradient(ids, logprobs) - exact).abs().max() < 1e-3
    close(logprobs.exp().sum(-1), torch.ones(100, 100))
    assert logprobs.isfinite().all()
    if spread < 100:
        assert ids.sort().values.diff().all()
        assert (gradient(*served("top_logits")) - exact).abs().max() > 0.02


def test_a_batch_of_no_samples_has_every_field():
    model = nn.Sequential(nn.Linear(1, 5))
    options = {"field": "value", "output": "sampled_logits", "top_k": 2, "layers": ["0"]}
    batch = first(Encode(source=Skipping(size=3, batch_size=1), model=model, **options))[1]
    assert (batch["top_ids"].shape, batch["0"].shape) == ((0, 2), (0, 5))


def test_a_cache_tells_the_options_apart(tmp_path):
    model = nn.Sequential(nn.Linear(1, 5))

    def cached(**options):
        encode = Encode(
            source=Table(**VALUES), model=model, field="value", output="top_logits", **options
        )
        return first(Cache(source=encode, path=tmp_path))[0]

    assert cached(top_k=2)["top_ids"].shape == (2, 2) and cached()["top_ids"].shape == (2, 5)
    assert cached(store_dtype="bfloat16")["top_logprobs"].dtype == torch.bfloat16
    assert "0" in cached(layers=["0"])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: x * 1e5, {"store_dtype": "float16"}, "Set store_dtype=bfloat16"),
        (lambda x: torch.empty(2**60, dtype=torch.uint8), {}, "Lower batch_size"),
        (lambda x: {"name": "a"}, {}, "has a str under 'name'"),
        (lambda x: {"mean": x.mean()}, {}, "one row per sample.* in 'mean'"),
        (lambda x: {"index": x}, {}, "already has 'index'"),
        (lambda x: {"scores": x}, {"output": "top_logits"}, "needs 'logits'"),
        (lambda x: x, {"field": ["value", "index"]}, "Set field to a mapping"),
        (lambda x: x, {"field": []}, "field must be"),
        (lambda x: x, {"layers": ["a"]}, "needs a torch module"),
        (lambda x: x, {"store_dtype": "half"}, "store_dtype"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(UsageError, match=message):
        encoded(model, VALUES, **{"field": "value", **options})


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_packed_sequence_moves_without_its_batch_sizes(device):
    packed = pack_sequence([torch.ones(2, 2), torch.ones(3, 2)], enforce_sorted=False)
    moved = own_copy({"rows": [packed]}, torch.device(device))["rows"][0]
    assert [part.device.type for part in moved] == [device, "cpu", device, device]
    assert moved.batch_sizes.tolist() == [2, 2, 1] and moved.batch_sizes is not packed.batch_sizes
