"""`chat` and `language_model`, writing with the weights that a trainer publishes."""

import copy

import pytest
import torch
from steering import published
from tiny_chats import PROMPTS, save_chat
from tiny_transformers import save_with_words
from toy_producers import first

from gensocket.kit import UsageError
from gensocket.producers.chat import Chat
from gensocket.producers.encode import Encode
from gensocket.producers.language_model import LanguageModel


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, save_chat(folder, tie_word_embeddings=True)


def chat(folder, **options):
    return Chat(model=folder, prompts=PROMPTS, max_new_tokens=6, system="a b", **options)


def changed(model, part=""):
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * (part in name)
    return model.eval()


def error(batch, model):
    """How far the answers' log-probabilities are from those that `model` gives them."""
    output = model(batch["input_ids"])
    logs = getattr(output, "logits", output)[:, :-1].float().log_softmax(-1)
    theirs = logs.gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    return (theirs - batch["logprobs"][:, 1:])[batch["labels"][:, 1:] >= 0].abs().max()


@pytest.mark.parametrize("part", ["", "layers.1.mlp"])
def test_answers_come_from_the_published_weights(tiny, part):
    folder, model = tiny
    new = changed(model, part)
    weights = {name: one for name, one in new.state_dict().items() if part in name}
    before, after = published(chat(folder, follow=True, max_staleness=0), weights)
    assert error(before, model) < 1e-4 and error(after, new) < 1e-4 < 0.1 < error(after, model)


def test_a_half_precision_head_stays_tied_to_the_embeddings(tiny):
    folder, model = tiny
    new = changed(model, "embed_tokens")
    weights = {"model.embed_tokens.weight": new.model.embed_tokens.weight}
    before, after = published(chat(folder, follow=True, dtype="bfloat16"), weights)
    assert error(after, new) < 0.3 < 1 < error(after, model)
    assert error(before, model) < 0.3


def test_a_lora_is_published_without_the_model_under_it(tiny):
    import peft

    folder, model = tiny
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", task_type="CAUSAL_LM")
    student = peft.get_peft_model(copy.deepcopy(model), config)
    new = changed(student, "lora_")
    weights = {name: one for name, one in new.named_parameters() if one.requires_grad}
    before, after = published(chat(folder, learner=student), weights)
    assert error(before, model) < 1e-4 and error(after, new) < 1e-4 < 0.1 < error(after, model)


def bigrams(size=12):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(size, 4), torch.nn.Linear(4, size))


def test_a_teacher_scores_what_a_plain_student_writes(tiny):
    folder, teacher = tiny
    source, new = chat(folder, learner=bigrams()), changed(bigrams())
    scored = Encode(source=source, model=folder, field="input_ids", output="logits")
    before, after = published(scored, new)
    assert error(before, bigrams()) < 1e-4 and error(after, new) < 1e-4
    real = after["attention_mask"].bool()
    expected = teacher(after["input_ids"]).logits
    torch.testing.assert_close(after["logits"][real], expected[real], atol=1e-4, rtol=0)


def test_a_student_ends_its_answers_as_the_model_does(tiny):
    folder, model = tiny
    student = copy.deepcopy(model)
    student.generation_config.eos_token_id = list(range(12))
    assert first(chat(folder, learner=student))[0]["text"] == first(chat(folder))[0]["text"]


def test_language_model_goes_on_as_the_published_model_would(tiny, tmp_path):
    folder, model = tiny
    new = changed(model)
    before, after = published(LanguageModel(model=folder, length=8, follow=True), new)
    save_with_words(new, tmp_path)
    for batch, weights in ((before, folder), (after, tmp_path)):
        alone = LanguageModel(model=weights, length=8)
        alone.setup(torch.device("cpu"), 0)
        assert alone.make(batch["index"].tolist(), 0)["input_ids"].equal(batch["input_ids"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"follow": True, "url": "http://127.0.0.1:8000/v1"}, "Leave url null"),
        ({"learner": bigrams(), "url": "http://127.0.0.1:8000/v1"}, "Leave url null"),
        ({"max_staleness": 1}, "needs a learner"),
        ({"follow": True, "max_staleness": -1}, "max_staleness must be"),
        ({"follow": "yes"}, "true or false"),
        ({"learner": bigrams(8)}, "among 8 tokens"),
        ({"learner": bigrams(20)}, "among 20 tokens"),
    ],
)
def test_refusals(tiny, options, message):
    with pytest.raises(UsageError, match=message):
        first(chat(tiny[0], **options))
