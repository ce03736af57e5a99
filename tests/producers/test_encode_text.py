"""`encode` on tokens and strings, against calling each model directly."""

import pytest
import tiny_transformers
import torch
import transformers as t
from host_syncs import DEVICE, host_syncs
from tiny_transformers import WORDS
from toy_producers import first, running

import gensocket
from gensocket._base.errors import UsageError
from gensocket.producers._encode import logits as pieces
from gensocket.producers.cache import Cache
from gensocket.producers.encode import Encode
from gensocket.producers.language_model import LanguageModel
from gensocket.producers.shuffle import Shuffle
from gensocket.producers.text import Text
from gensocket.testing import check_producer

SIZES = dict(vocab_size=8, hidden_size=16, intermediate_size=8, num_hidden_layers=1)
SIZES.update(num_attention_heads=2, initializer_range=0.5, max_position_embeddings=32)
LLM = dict(SIZES, num_key_value_heads=2, pad_token_id=0, bos_token_id=0, eos_token_id=0)
SEQ2SEQ = dict(vocab_size=8, d_model=8, pad_token_id=0, decoder_start_token_id=0)


def bart():
    sides = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}coder_{k}": v for side in ("en", "de") for k, v in sides.items()}
    model = t.BartForConditionalGeneration(t.BartConfig(**SEQ2SEQ, **sizes, init_std=0.5))
    model.final_logits_bias.normal_()
    return model


MODELS = {
    "gpt2": tiny_transformers.gpt2,
    "gemma2": lambda: t.Gemma2ForCausalLM(
        t.Gemma2Config(**LLM, head_dim=8, final_logit_softcapping=2.0)
    ),
    "cohere": lambda: t.CohereForCausalLM(t.CohereConfig(**LLM, logit_scale=0.3)),
    "granite": lambda: t.GraniteForCausalLM(t.GraniteConfig(**LLM, logits_scaling=3.0)),
    "opt": lambda: t.OPTForCausalLM(t.OPTConfig(**SIZES, ffn_dim=8, init_std=0.5)),
    "bert": lambda: t.BertForMaskedLM(t.BertConfig(**SIZES)),
    "roberta": lambda: t.RobertaForMaskedLM(t.RobertaConfig(**SIZES, pad_token_id=0)),
    "classifier": lambda: t.BertForSequenceClassification(t.BertConfig(**SIZES, num_labels=3)),
    "t5": lambda: t.T5ForConditionalGeneration(
        t.T5Config(**SEQ2SEQ, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    ),
    "bart": bart,
}
ROWS = [[1, 2, 3, 4, 5], [6, 7], [3, 3, 1]]
TEXTS = ["a b c d e", "f g", "c c a"]


class Table(gensocket.Producer):
    def __init__(self, batch_size=3, **columns):
        self.columns, self.batch_size, self.shuffle = columns, batch_size, False
        self.size = len(next(iter(columns.values())))

    def make(self, indices, epoch):
        return {
            name: values[indices] if torch.is_tensor(values) else [values[i] for i in indices]
            for name, values in {**self.columns, "index": torch.arange(self.size)}.items()
        }


def padded(side="right"):
    rows = [torch.tensor(row) for row in ROWS]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            torch.manual_seed(0)
            folder = tmp_path_factory.mktemp(name)
            made[name] = folder, tiny_transformers.save_with_words(MODELS[name](), folder)
        return made[name]

    return get


def encoded(model, columns, field="input_ids", **options):
    return first(Encode(source=Table(**columns), model=model, field=field, **options))[0]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "cohere", "granite", "opt", "bert", "roberta"])
def test_top_logits_of_a_padded_row_are_those_of_the_row_alone(saved, name, side, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 4 * 8)
    folder, model = saved(name)
    batch = encoded(folder, padded(side), output="top_logits", top_k=3, temperature=2)
    for at, row in enumerate(ROWS):
        expected = (model(torch.tensor([row])).logits[0] / 2).log_softmax(-1)
        real = batch["attention_mask"][at].bool()
        close(batch["top_logprobs"][at, real], expected.topk(3).values)
        close(expected.gather(1, batch["top_ids"][at, real]), expected.topk(3).values)


def test_the_body_runs_once_and_the_head_in_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 4 * 8)
    model, seen = MODELS["gemma2"](), []
    for name, module in {"body": model.model.norm, "head": model.lm_head}.items():
        module.register_forward_hook(
            lambda _, __, out, name=name: seen.append((name, out.shape[:2]))
        )
    encode = Encode(source=Table(**padded()), model=model, field="input_ids", output="top_logits")
    with running(encode) as batches:
        seen.clear()
        assert next(batches)["top_ids"].shape == (3, 5, 8)
    assert seen == [("body", (3, 5)), *[("head", (1, 4))] * 3, ("head", (1, 3))]


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_decoder_scores_its_target(saved, name):
    folder, model = saved(name)
    inputs, labels = padded(), torch.tensor([[2, 1], [4, -100], [5, 5]])
    expected = model(**inputs, labels=labels).logits.log_softmax(-1).topk(4).values
    options = {"output": "top_logits", "top_k": 4}
    close(encoded(folder, {**inputs, "labels": labels}, **options)["top_logprobs"], expected)
    batch = encoded(folder, {"q": TEXTS, "a": ["b a", "d", "e e"]}, ["q", "a"], **options)
    close(batch["top_logprobs"], expected)
    assert batch["labels"].equal(labels)
    assert batch["decoder_attention_mask"].tolist() == [[1, 1], [1, 0], [1, 1]]
    with pytest.raises(UsageError, match="Set mask to one of them"):
        first(Shuffle(source=[batch], flatten=True))
    rows = first(Shuffle(source=[batch], flatten=True, mask="decoder_attention_mask", batch_size=8))
    assert sorted(rows[0]["labels"].tolist()) == [1, 2, 4, 5, 5]
    hidden = encoded(folder, inputs, output="hidden")["hidden"]
    close(hidden, model.get_encoder()(**inputs).last_hidden_state)
    with pytest.raises(UsageError, match="Give it labels or decoder_input_ids"):
        encoded(folder, inputs, **options)


def test_strings_are_tokenised_and_served(saved):
    folder, model = saved("gpt2")
    batch = encoded(folder, {"text": TEXTS}, "text", output="logits")
    assert all(batch[name].equal(value) for name, value in padded().items())
    close(batch["logits"], model(**padded()).logits)
    batch = encoded(folder, {"text": TEXTS}, "text", output="hidden", max_length=3, key="gpt")
    assert list(batch) == ["text", "index", "gpt", "gpt_attention_mask"]
    cut = {name: value[:, :3] for name, value in padded().items()}
    close(batch["gpt"], model.transformer(**cut).last_hidden_state)
    assert batch["gpt_attention_mask"].equal(cut["attention_mask"])
    assert not encoded(folder, {"text": ["", ""]}, "text")["features"].any()


def test_features_and_classes_of_text(saved):
    folder, model = saved("classifier")
    batch = encoded(folder, padded(), ["input_ids", "attention_mask"], keep_field=False)
    assert list(batch) == ["attention_mask", "index", "features"]
    close(batch["features"][1], model.bert(torch.tensor([ROWS[1]]))[0][0].mean(0))
    expected = model(**padded()).logits.softmax(-1)
    close(encoded(folder, padded(), output="soft_label")["soft_label"], expected)
    top = encoded(folder, padded(), output="top_logits", top_k=2)["top_logprobs"]
    close(top, expected.log().topk(2).values)


def test_the_mask_is_found_wherever_it_is(saved):
    folder, model = saved("bert")
    ids, mask = padded().values()
    expected = model.bert(ids, mask).last_hidden_state
    prefixed = {"q_input_ids": ids, "q_attention_mask": mask}
    close(encoded(folder, prefixed, "q_input_ids", output="hidden")["hidden"], expected)
    named = {"input_ids": "x", "attention_mask": "m"}
    close(encoded(model, {"x": ids, "m": mask.bool()}, named, output="hidden")["hidden"], expected)
    for source, field in (([(ids, mask)], [0, 1]), ([(padded(), ids)], 0)):
        [batch] = first(Encode(source=source, model=folder, field=field, output="hidden"))
        close(batch[2], expected)
    assert encoded(folder, {"input_ids": ids}, output="hidden")["attention_mask"].all()


def test_layers_beside_an_output_and_alone(saved):
    folder, model = saved("gpt2")
    names = ["transformer.h.0.attn", "transformer.drop", "transformer"]
    direct = model(**padded(), output_hidden_states=True).hidden_states
    for output in ("top_logits", "hidden", None):
        batch = encoded(folder, padded(), output=output, layers=names)
        close(batch["transformer.drop"], direct[0])
        close(batch["transformer"], direct[-1])
        assert batch["transformer.h.0.attn"].shape == (3, 5, 16)
    flat = "model.decoder.layers.0.fc1"
    assert encoded(saved("opt")[0], padded(), output=None, layers=[flat])[flat].shape == (3, 5, 8)


def test_sampled_logits_follow_the_sample_and_the_epoch(saved):
    def drawn(batch_size, **options):
        source = Table(batch_size, text=TEXTS)
        encode = Encode(
            source=source, model=saved("cohere")[0], field="text", output="sampled_logits", top_k=3
        )
        rows = (
            zip(b["top_ids"], b["attention_mask"], strict=True) for b in first(encode, **options)
        )
        return [ids[mask.bool()].tolist() for batch in rows for ids, mask in batch]

    assert drawn(3) == drawn(1) == drawn(2) != drawn(3, epoch=1)


def test_a_teacher_scores_what_a_language_model_generates(saved, tmp_path):
    folder, teacher = saved("granite")

    def scored(output="top_logits"):
        source = LanguageModel(model=saved("gpt2")[0], length=6, batch_size=2, size=4)
        return Encode(source=source, model=folder, field="input_ids", output=output, top_k=2)

    check_producer(lambda: scored("sampled_logits"), tolerance=1e-4)
    for _ in range(2):
        batch = first(Cache(source=scored(), path=tmp_path))[0]
        expected = teacher(batch["input_ids"]).logits.log_softmax(-1).topk(2).values
        close(batch["top_logprobs"], expected)


@pytest.mark.parametrize("maker", ["text", "language_model", "encode"])
def test_a_model_refuses_the_ids_of_another_tokenizer(saved, tmp_path, maker):
    (tmp_path / "corpus.txt").write_text("a b c d")
    teacher, model = saved("gpt2")
    for name, order in {"same": WORDS, "other": WORDS[::-1]}.items():
        tiny_transformers.save_with_words(model, tmp_path / name, order)

    def scored(name, model):
        folder = tmp_path / name
        source = {
            "text": Text(path=tmp_path / "corpus.txt", tokenizer=folder, length=4),
            "language_model": LanguageModel(model=folder, length=4, size=1),
            "encode": Encode(source=Table(text=["a b c d"]), model=folder, field="text"),
        }[maker]
        return first(Encode(source=source, model=model, field="input_ids", output="logits"))[0]

    for given in (teacher, t.AutoModelForCausalLM.from_pretrained(teacher)):
        batch = scored("same", given)
        close(batch["logits"], model(batch["input_ids"]).logits)
        with pytest.raises(UsageError, match=r"tokenizer '.*other', and are other tokens"):
            scored("other", given)


def test_a_source_that_states_only_a_size_is_judged_by_it(saved):
    source = Table(**padded())
    source.info = lambda: {"vocab_size": 7}
    with pytest.raises(UsageError, match="vocabulary of 7 tokens"):
        first(Encode(source=source, model=saved("gpt2")[0], field="input_ids"))


def test_a_text_gets_one_start_token(tmp_path):
    tiny_transformers.words("<s> $A </s>").save_pretrained(tmp_path)
    batch = encoded(torch.neg, {"text": ["a", "<s> a b"]}, "text", tokenizer=tmp_path)
    assert batch["input_ids"].tolist() == [[8, 1, 9, 10], [8, 1, 2, 9]]
    assert batch["attention_mask"].sum(1).tolist() == [3, 4]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("own", [False, True])
def test_half_precision(saved, device, own):
    folder, model = saved("gpt2")
    options = {"output": "top_logits", "dtype": "bfloat16", "store_dtype": "float16"}
    given = MODELS["gpt2"]() if own else folder
    encode = Encode(source=Table(**padded()), model=given, field="input_ids", **options)
    top = first(encode, device=torch.device(device))[0]["top_logprobs"]
    assert (top.dtype, top.device.type) == (torch.float16, device)
    expected = model(**padded()).logits.softmax(-1).topk(8).values
    assert 0 < (top.cpu().exp() - expected).abs().max() < 0.05


def test_a_model_that_overflows_float16_is_refused(tmp_path):
    model = tiny_transformers.gpt2()
    model.transformer.wte.weight.data *= 1e6
    model.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="Set dtype=bfloat16"):
        encoded(tmp_path, padded(), output="hidden", dtype="float16")


@pytest.mark.parametrize("output", ["top_logits", "sampled_logits", "hidden"])
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "t5"])
def test_a_batch_waits_only_a_few_times(saved, name, output, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 2 * 8)
    columns = {name: one.to(DEVICE) for name, one in padded().items()}
    source = [{**columns, "labels": columns["input_ids"]}]
    options = {"field": "input_ids", "output": output, "store_dtype": "float16"}
    encode = Encode(source=source, model=saved(name)[0], **options)
    with host_syncs() as waits, running(encode, device=DEVICE) as batches:
        waits.clear()
        next(batches)
        assert waits.total() <= 4, waits


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"input_ids": torch.ones(1, 33).long()}, {}, "at most 32. Lower the source's length"),
        ({"input_ids": ["a " * 33]}, {}, "at most 32. Set max_length"),
        ({"input_ids": TEXTS}, {"max_length": 33}, "Lower max_length"),
        ({"input_ids": torch.full((1, 3), 8)}, {}, "knows 8 tokens"),
        ({"input_ids": torch.ones(1, 3, 8, 8)}, {}, "strings or rows of token ids"),
        ({"input_ids": ["a", None]}, {}, "a list of strings"),
        (padded(), {"field": ["input_ids", "index"]}, "cannot be given"),
        (padded(), {"layers": ["h.0"]}, r"no module 'h.0'.*\['transformer.h.0'"),
        (padded(), {"layers": ["transformer.h"]}, "did not run 'transformer.h'"),
        (padded(), {"output": "latent"}, "needs a VAE"),
        (padded(), {"output": None}, "null beside layers"),
        (padded(), {"top_k": 0}, "top_k"),
    ],
)
def test_bad_input(saved, columns, options, message):
    with pytest.raises(UsageError, match=message):
        encoded(saved("gpt2")[0], columns, **options)


@pytest.mark.parametrize("output", ["soft_label", "top_logits"])
@pytest.mark.parametrize(
    "head", [{"num_labels": 1}, {"problem_type": "multi_label_classification"}]
)
def test_scores_that_are_not_of_rival_classes_get_no_softmax(tmp_path, head, output):
    model = t.BertForSequenceClassification(t.BertConfig(**SIZES, **head)).eval()
    model.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="Set output=logits"):
        encoded(tmp_path, padded(), output=output)
    close(encoded(tmp_path, padded(), output="logits")["logits"], model(**padded()).logits)
