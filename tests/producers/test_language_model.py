import huggingface_hub
import pytest
import torch
import transformers
from tiny_transformers import gpt2, llama, save_with_words, words
from toy_producers import first

from gensocket._base.errors import UsageError
from gensocket.producers._models.checkpoint import Checkpoint, run_in_float32
from gensocket.producers.language_model import LanguageModel
from gensocket.testing import check_producer

DISTILGPT2 = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A GPT-2 of eight words, and its folder."""
    folder = tmp_path_factory.mktemp("gpt2")
    return folder, save_with_words(gpt2(), folder)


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


def test_each_prompt_is_used_before_any_is_used_twice(tiny):
    producer = LanguageModel(model=tiny[0], prompts=list("abcdefg"), length=2, batch_size=7)
    for batch in first(producer, 2):
        assert sorted(batch["input_ids"][:, 0].tolist()) == list(range(1, 8))


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_a_prompt_has_one_start_token_and_is_not_closed(tmp_path, template):
    model = llama()
    model.resize_token_embeddings(11, mean_resizing=False)
    for part in (model, words(template)):
        part.save_pretrained(tmp_path)
    producer = LanguageModel(model=tmp_path, prompts=["a b", "<s> a b"], length=4, temperature=0)
    following = model(torch.tensor([[8, 1, 2]])).logits[0, -1].argmax().item()
    assert first(producer, 1)[0]["input_ids"].unique(dim=0).tolist() == [[8, 1, 2, following]]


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
        ({"length": 3, "prompts": ["a b c", "a", "d a b c"]}, "2 of 3.*'d a b c'.*at least 5"),
        ({"length": 3, "prompts": ["a " * 32]}, "Shorten them.*at most 32"),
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


def test_a_folder_without_a_tokenizer(tmp_path):
    gpt2().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"no vocabulary.*save_pretrained"):
        first(LanguageModel(model=tmp_path, length=8, prompts=["a"]), 1)


def test_a_cache_that_holds_only_the_model_gets_its_tokenizer_once(tmp_path, monkeypatch):
    asked = []

    def unreachable(name, **_):
        asked.append(name)
        raise ConnectionError("no network")

    def tokens(online):
        with monkeypatch.context() as patch:
            if not online:
                patch.setattr(huggingface_hub, "model_info", unreachable)
            return Checkpoint(DISTILGPT2, None, "text").tokenizer()("Hello world")["input_ids"]

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    huggingface_hub.hf_hub_download(DISTILGPT2, "config.json")
    with pytest.raises(UsageError, match=r"wholly in the cache.*no network"):
        tokens(online=False)
    assert tokens(online=True) == tokens(online=False) == [15496, 995]
    assert len(asked) == 1


def test_half_precision_keeps_the_rotary_frequencies(tmp_path):
    exact = save_with_words(llama(), tmp_path).model.rotary_emb.inv_freq
    producer = LanguageModel(model=tmp_path, length=4, dtype="bfloat16")
    producer.setup(torch.device("cpu"), 0)
    body = producer._decoder.model.model
    assert body.embed_tokens.weight.dtype == torch.bfloat16
    assert body.rotary_emb.inv_freq.equal(exact) and not exact.bfloat16().float().equal(exact)
    assert producer.make([0], 0)["input_ids"].min() >= 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_tells_close_logits_apart(tmp_path, dtype, device):
    model = gpt2().requires_grad_(False)
    # Every logit is -128, but that of token 5 is 1/64 higher, which neither dtype can hold.
    model.transformer.ln_f.weight.zero_()
    model.transformer.ln_f.bias.copy_(torch.tensor([128, 1] + [0] * 14))
    model.lm_head.weight[:, :2] = torch.tensor([-1, 0])
    model.lm_head.weight[5, 1] = 1 / 64
    save_with_words(model, tmp_path)
    producer = LanguageModel(model=tmp_path, length=3, temperature=0, dtype=dtype)
    [batch] = first(producer, 1, device=torch.device(device))
    assert batch["input_ids"].unique(dim=0).tolist() == [[0, 5, 5]]


@pytest.mark.cuda
def test_on_a_gpu(tiny):
    check_producer(lambda: LanguageModel(model=tiny[0], length=8, dtype="float32"), device="cuda")
    [batch] = first(LanguageModel(model=tiny[0], length=8), 1, device=torch.device("cuda"))
    assert batch["input_ids"].is_cuda
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gpus_head_keeps_its_weights_and_does_not_round_its_sums(dtype):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("an older GPU runs a float32 copy")
    torch.manual_seed(0)
    head = torch.nn.Linear(64, 1001).to("cuda", dtype).requires_grad_(False)
    states, weight = (100 * torch.randn(2, 5, 64)).to("cuda", dtype)[:, 1:], head.weight
    exact = states.double() @ weight.double().T + head.bias.double()
    run_in_float32(head, torch.device("cuda"))
    assert head.weight is weight
    torch.testing.assert_close(head(states), exact.float(), atol=1e-3, rtol=0)
