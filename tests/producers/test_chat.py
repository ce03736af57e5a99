import json

import pytest
import torch
from tiny_chats import PROMPTS, TEMPLATE, parts, said, save_chat
from toy_producers import column, first, running

from gensocket.kit import UsageError
from gensocket.producers.cache import Cache
from gensocket.producers.chat import Chat
from gensocket.producers.encode import Encode
from gensocket.producers.mix import Mix
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.select import Select
from gensocket.testing import check_producer


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, save_chat(folder)


@pytest.fixture
def chat(tiny):
    usual = {"model": tiny[0], "prompts": PROMPTS, "max_new_tokens": 10}
    return lambda **options: Chat(**usual | options)


def in_order(producer, epoch=0, seed=0):
    with running(producer, seed=seed):
        return producer.make(list(range(producer.size)), epoch)


def test_contract(chat):
    check_producer(lambda: chat(answers=2, batch_size=5, stop="a b"), tolerance=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 4}),
        ("bloom", {}),
    ],
)
def test_greedy_answers_are_those_of_generate_on_each_prompt_alone(tmp_path, chat, family, options):
    model = save_chat(tmp_path, family, **options)
    batch = in_order(chat(model=tmp_path, temperature=0, system="a b"))
    for row, (prompt, _) in enumerate(parts(batch)):
        assert prompt == f"system a b user {PROMPTS[row]} assistant"
        start = batch["input_ids"][row : row + 1, : len(prompt.split())]
        alone = model.generate(
            start, max_new_tokens=10, output_logits=True, return_dict_in_generate=True
        )
        is_answer = batch["labels"][row] >= 0
        assert batch["input_ids"][row, batch["attention_mask"][row] == 1].equal(alone.sequences[0])
        logprobs = torch.cat(alone.logits).log_softmax(1).amax(1)
        torch.testing.assert_close(batch["logprobs"][row, is_answer], logprobs, atol=1e-4, rtol=0)
        assert batch["finished"][row] == (alone.sequences[0, -1] == 0)


def test_logprobs_are_the_models_own_and_the_fields_fit_its_loss(tiny, chat):
    batch = in_order(chat(temperature=2, top_k=5, answers=3))
    given = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    assert set(batch["finished"].tolist()) == {True, False}
    expected = -batch["logprobs"].sum() / (batch["labels"] >= 0).sum()
    torch.testing.assert_close(tiny[1](**given).loss, expected)
    assert batch["text"] == [one.removesuffix("<end>").strip() for _, one in parts(batch)]


def test_an_epoch_has_each_prompt_as_often_as_asked_and_new_answers(chat):
    batches = first(chat(answers=3, batch_size=4))
    assert sorted(one for batch in batches for one in batch["prompt"]) == sorted(3 * PROMPTS)
    assert {batch["input_ids"].shape[1] for batch in batches} == {20}
    runs = [in_order(chat(answers=3), *run)["text"] for run in ((0, 0), (1, 0), (0, 1))]
    assert len(set(map(tuple, runs))) == 3 and len(set(runs[0])) > len(PROMPTS)


def test_an_opening_is_read_once_and_a_finished_answer_leaves(tiny, chat, monkeypatch):
    shapes, forward = [], type(tiny[1].model).forward

    def counting(self, input_ids, **options):
        shapes.append(tuple(input_ids.shape))
        return forward(self, input_ids, **options)

    monkeypatch.setattr(type(tiny[1].model), "forward", counting)
    lengths = (in_order(chat(system="a b c", answers=2))["labels"] >= 0).sum(1)
    assert len(lengths.unique()) > 2
    assert shapes == [(1, 5), (12, 9), *[((lengths > n).sum(), 1) for n in range(1, lengths.max())]]


def test_a_stop_string_ends_the_tokens_and_is_cut_from_the_text(chat):
    whole = in_order(chat(answers=4))
    stop = " ".join(max(whole["text"], key=len).split()[2:4])
    cut = in_order(chat(answers=4, stop=["never", stop]))
    for row, ((_, before), (_, after)) in enumerate(zip(parts(whole), parts(cut), strict=True)):
        head, found, _ = before.partition(stop)
        assert after == head + found
        assert cut["text"][row] == (head if found else whole["text"][row])
        assert cut["finished"][row] == (bool(found) or whole["finished"][row])


def test_messages(chat):
    own, old = {"role": "system", "content": "b"}, {"role": "assistant", "content": "g"}
    prompts = [[own, user("c")], [user("d"), old, user("e")], [user("f"), old]]
    batch = in_order(chat(prompts=prompts, system="a"))
    assert batch["prompt"] == ["c", "e", "f"]
    assert [prompt for prompt, _ in parts(batch)] == [
        "system b user c assistant",
        "system a user d assistant g user e assistant",
        "system a user f assistant",
    ]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "pretty.json", "a.parquet"])
def test_a_file_of_chats(chat, tmp_path, name, count):
    turns = [user("a"), {"role": "assistant", "content": "b"}, user("c")]
    rows = count * [{"id": 1, "prompt": "g", "messages": turns}]
    if name == "a.parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name)
    else:
        lines = [json.dumps(row, indent=2 if "pretty" in name else None) for row in rows]
        text = json.dumps(rows) if name == "a.json" else "\n".join(lines)
        (tmp_path / name).write_text("\ufeff" + text, "utf-8", newline="\r\n")
    batch = in_order(chat(prompts=None, prompt_file=tmp_path / name))
    assert [one for one, _ in parts(batch)] == count * ["user a assistant b user c assistant"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["a", "b " * 29]}, "Prompt 2 has 31 tokens.*needs 41.*at most 40"),
        ({"length": 19}, "needs 20. Raise length"),
        ({"prompts": None}, "one source of prompts"),
        ({"prompts": ["a", " "]}, "Prompt 2 has nothing to answer"),
        ({"prompts": [[{"from": "human", "value": "a"}]]}, "Prompt 1 is.*'content'"),
        ({"prompts": [user("a")]}, "Prompt 1 is.*list of messages"),
        ({"prompts": [str([user("a")])]}, "inside a string"),
        ({"prompts": [json.dumps({"messages": [user("a")]})]}, "inside a string"),
        ({"stop": [""]}, "stop must be"),
        ({"system": 1}, "system must be"),
    ],
)
def test_bad_options(chat, options, message):
    with pytest.raises(UsageError, match=message), running(chat(**options)):
        pass


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('no users') }}", "Prompt 1.*no users")],
)
def test_bad_templates(chat, tmp_path, template, message):
    save_chat(tmp_path, template=template)
    with pytest.raises(UsageError, match=message), running(chat(model=tmp_path)):
        pass


def test_a_template_does_not_see_todays_date(chat, tmp_path):
    save_chat(tmp_path, template="{{ 'b' if strftime_now('%Y') == '2025' else 'c' }} " + TEMPLATE)
    assert said(in_order(chat(model=tmp_path))["input_ids"][0, :2]) == "b user"


def test_a_model_that_gives_nan(chat, tmp_path):
    model = save_chat(tmp_path)
    model.model.norm.weight.fill_(torch.nan)
    model.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="gave NaN"):
        first(chat(model=tmp_path))


def test_a_teacher_gives_the_answers_the_same_logprobs(tiny, chat):
    batch = in_order(Encode(source=chat(), model=tiny[0], field="input_ids", output="logits"))
    scores = batch["logits"][:, :-1].log_softmax(2).gather(2, batch["input_ids"][:, 1:, None])
    is_answer = batch["labels"][:, 1:] >= 0
    torch.testing.assert_close(scores[is_answer][:, 0], batch["logprobs"][:, 1:][is_answer])


def test_it_is_cached_recorded_and_mixed(chat, tmp_path):
    expected = first(chat(batch_size=4))
    with pytest.raises(UsageError, match=r"differs by epoch.*freeze=true"):
        first(Cache(source=chat(), path=tmp_path / "cache"))
    for stage in (
        Cache(source=chat(batch_size=4), path=tmp_path / "cache", freeze=True),
        last := Cache(source=chat(batch_size=4), path=tmp_path / "cache", freeze=True),
        Record(source=chat(batch_size=4), path=tmp_path / "tape"),
        Playback(path=tmp_path / "tape"),
    ):
        assert column(first(stage), "labels") == column(expected, "labels")
    assert last.source.size is None  # Its model was not loaded.
    sources = {"long": chat(length=24), "short": chat(length=24, prompts=["a"])}
    [batch] = first(Mix(sources=sources, batch_size=8), 1)
    assert batch["labels"].shape == (8, 24) and batch["source"].sum() == 4


def test_select_keeps_the_finished_answers(chat):
    def is_finished(batch):
        return batch["finished"].float()

    made = first(chat(answers=4, batch_size=4))
    kept = first(Select(source=chat(answers=4, batch_size=4), score=is_finished, threshold=0.5))
    answers = [answer for batch in made for _, answer in parts(batch) if answer.endswith("<end>")]
    assert 4 < len(answers) < 24
    assert [answer for batch in kept for _, answer in parts(batch)] == answers


@pytest.mark.cuda
def test_on_a_gpu(chat):
    check_producer(lambda: chat(dtype="float32", batch_size=4), device="cuda", tolerance=1e-3)
    [ours] = first(chat(dtype="float32"), device=torch.device("cuda"))
    [expected] = first(chat())
    assert ours["labels"].is_cuda and ours["labels"].cpu().equal(expected["labels"])
    torch.testing.assert_close(ours["logprobs"].cpu(), expected["logprobs"], atol=1e-3, rtol=0)
    [half] = first(chat(), device=torch.device("cuda"))
    assert half["logprobs"].dtype == torch.float32 and (half["logprobs"].sum(1) < 0).all()
