import pytest
import torch
from toy_producers import first

from gensocket._errors import UsageError
from gensocket.producers.language_model import LanguageModel
from gensocket.testing import check_producer

WORDS = ["<end>", *"abcdefg"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A GPT-2 of eight words, and its folder."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=8, n_positions=32, n_embd=16, n_layer=1, n_head=1, initializer_range=0.4
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    return folder, model


def test_contract(tiny):
    options = {"prompts": ["a", "b c d", ""], "length": 8, "text": True, "batch_size": 6}
    check_producer(lambda: LanguageModel(model=tiny[0], size=15, **options))


def test_greedy_samples_match_generate_whatever_the_prompts_lengths(tiny):
    folder, model = tiny
    producer = LanguageModel(model=folder, prompts=["a", "b c d e"], length=12, temperature=0)
    prompts = {1: [1], 2: [2, 3, 4, 5]}
    rows = first(producer, 1)[0]["input_ids"].tolist()
    assert {row[0] for row in rows} == {1, 2}
    for row in rows:
        assert [row] == model.generate(torch.tensor([prompts[row[0]]]), max_length=12).tolist()


@pytest.mark.parametrize(
    "options", [{"top_k": None}, {"top_k": 3, "temperature": 2.0}, {"top_k": None, "top_p": 0.7}]
)
def test_tokens_follow_the_models_distribution(tiny, options):
    import transformers

    folder, model = tiny
    [batch] = first(LanguageModel(model=folder, length=2, batch_size=4000, **options), 1)
    logits = model(torch.tensor([[0]])).logits[:, -1] / options.get("temperature", 1)
    logits = transformers.TopKLogitsWarper(options["top_k"] or 8)(None, logits)
    expected = transformers.TopPLogitsWarper(options.get("top_p", 1))(None, logits).softmax(1)[0]
    shares = batch["input_ids"][:, 1].bincount(minlength=8) / 4000
    assert (shares - expected).abs().max() < 0.025
    assert not shares[expected == 0].any()


def test_each_token_is_fed_once(tiny, monkeypatch):
    folder, model = tiny
    fed, forward = [], type(model.transformer).forward

    def counting(self, input_ids, **options):
        fed.append(input_ids.shape[1])
        return forward(self, input_ids, **options)

    monkeypatch.setattr(type(model.transformer), "forward", counting)
    first(LanguageModel(model=folder, prompts=["a b c"], length=6), 1)
    assert fed == [3, 1, 1]


def test_seeds_and_splits_differ(tiny):
    def tokens(split, seed):
        return first(LanguageModel(model=tiny[0], length=8, split=split), 1, seed=seed)[0]

    batches = [tokens(split, seed)["input_ids"] for split in "ab" for seed in (0, 1)]
    assert len(torch.stack(batches).unique(dim=0)) == 4


def test_distilgpt2_gives_the_same_text_at_any_batch_size():
    state = torch.get_rng_state()
    producer = LanguageModel(length=10, batch_size=3, prompts=["Once upon a"], text=True)
    producer.setup(torch.device("cpu"), 0)
    texts = producer.make([0, 1, 2], 0)["text"]
    assert len(set(texts)) == 3 and all(text.startswith("Once upon a ") for text in texts)
    assert producer.make([2], 0)["text"] == texts[2:]
    assert (len(producer.info()["revision"]), producer.info()["vocab_size"]) == (40, 50257)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 33}, "at most 32 tokens"),
        ({"length": 3, "prompts": ["a b c"]}, "Raise length"),
        ({"prompts": [1]}, "list of strings"),
        ({"top_p": 0}, "top_p must be"),
        ({"temperature": -1}, "temperature must be"),
    ],
)
def test_bad_options(tiny, options, message):
    with pytest.raises(UsageError, match=message):
        first(LanguageModel(model=tiny[0], **options), 1)


def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(UsageError, match="Cannot load"):
        first(LanguageModel(model=tmp_path), 1)


@pytest.mark.cuda
def test_on_a_gpu(tiny):
    check_producer(lambda: LanguageModel(model=tiny[0], length=8, dtype="float32"), device="cuda")
    [batch] = first(LanguageModel(model=tiny[0], length=8), 1, device=torch.device("cuda"))
    assert batch["input_ids"].is_cuda
