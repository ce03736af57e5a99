import itertools
import threading

import pytest
import torch
from chat_server import BROKEN, serving
from tiny_chats import PROMPTS, save_chat
from toy_producers import first, running

from gensocket.kit import UsageError
from gensocket.producers._language import client
from gensocket.producers.cache import Cache
from gensocket.producers.chat import Chat
from gensocket.producers.record import Record
from gensocket.testing import check_producer


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, save_chat(folder)


@pytest.fixture
def chat(tiny, monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0, 0))
    usual = {"model": tiny[0], "prompts": PROMPTS, "max_new_tokens": 6, "temperature": 0}
    return lambda **options: Chat(**usual | options)


def test_contract(tiny, chat):
    with serving(tiny[1]) as server:
        check_producer(lambda: chat(url=server.url, batch_size=4, max_new_tokens=2))


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
def test_the_fields_are_those_of_a_local_run(tiny, chat, owner):
    [whole] = first(chat())
    for stop in (None, max(whole["text"], key=len).split()[2]):
        [expected] = first(chat(stop=stop))
        with serving(tiny[1], owner) as server:
            [batch] = first(chat(stop=stop, url=server.url))
        for name in ("prompt", "text"):
            assert batch.pop(name) == expected.pop(name)
        torch.testing.assert_close(batch, expected)
    assert BROKEN in whole["labels"] and not whole["labels"].equal(batch["labels"])


def test_requests_go_at_once_across_batches_each_with_its_own_seed(tiny, chat):
    together = threading.Barrier(6, timeout=20)
    with serving(tiny[1], meddle=lambda reply: (together.wait(), (200, reply))[1]) as server:
        for epoch in (0, 1):
            first(chat(url=server.url, batch_size=2, parallel=6, top_p=0.5), epoch=epoch)
    assert len({body["seed"] for body in server.bodies}) == len(server.bodies) == 12
    assert {(body["top_k"], body["top_p"]) for body in server.bodies} == {(50, 0.5)}


def test_a_busy_server_is_asked_again(tiny, chat):
    faults = [(503, {}), None, (429, {})]
    with serving(tiny[1], meddle=lambda one: faults.pop() if faults else (200, one)) as server:
        [batch] = first(chat(url=server.url, parallel=1))
    assert batch["text"] == first(chat())[0]["text"] and len(server.bodies) == 9


def changed(**changes):
    return lambda reply: (200, {"choices": [reply["choices"][0] | changes]})


@pytest.mark.parametrize(
    ("meddle", "message", "tries"),
    [
        (lambda _: None, "does not answer", 4),
        (lambda _: (503, "loading"), "503.*loading", 4),
        (lambda _: (401, "no"), "401.*GENSOCKET_API_KEY", 1),
        (lambda _: (307, ""), "307", 1),
        (changed(token_ids=None), "did not give token ids", 1),
        (changed(token_ids=[1]), "did not give token ids", 1),
        (changed(text="other words"), "another tokenizer", 1),
        (
            changed(token_ids=[1], logprobs={"token_logprobs": [-1]}, finish_reason="length"),
            "cut an answer short",
            1,
        ),
    ],
)
def test_a_fault_is_an_error_that_names_the_server(tiny, chat, meddle, message, tries):
    with serving(tiny[1], meddle=meddle) as server:
        named = f"{server.url.removesuffix('/v1')} .*{message}"
        with pytest.raises(UsageError, match=named):
            first(chat(url=server.url, prompts=PROMPTS[1]))
    assert len(server.bodies) == tries


def test_a_server_that_is_gone_is_an_error_at_the_start(tiny, chat):
    with serving(tiny[1]) as server:
        pass
    with pytest.raises(UsageError, match="Connection refused"), running(chat(url=server.url)):
        pass


def test_closing_does_not_wait_for_answers(tiny, chat):
    numbers, asked, released, waits = itertools.count(), threading.Event(), threading.Event(), []

    def stall_the_second(reply):
        if next(numbers):
            asked.set()
            waits.append(released.wait(20))
        return 200, reply

    with serving(tiny[1], meddle=stall_the_second) as server:
        with running(chat(url=server.url, batch_size=1, parallel=1)) as batches:
            next(batches)
            assert asked.wait(20)
        assert not waits and len(server.bodies) == 2
        released.set()


def test_the_key_reaches_the_server_and_nothing_else(tiny, chat, tmp_path, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setenv(client.KEY, "hush-hush\n")
    with serving(tiny[1]) as server:
        cache = Cache(source=chat(url=server.url), path=tmp_path / "cache", freeze=True)
        with running(producer := Record(source=cache, path=tmp_path / "tape")) as batches:
            list(batches)
            told = [repr(producer.info())]
        server.meddle = lambda _: (401, "hush-hush is wrong")
        with pytest.raises(UsageError, match="is wrong") as refusal:
            first(chat(url=server.url))
    with pytest.raises(UsageError, match="no password") as slip:
        chat(url=server.url.replace("//", "//me:hush-hush@"))
    told += [caplog.text, str(refusal.value), str(slip.value)]
    told += [str(file.read_bytes()) for file in tmp_path.rglob("*") if file.is_file()]
    assert server.keys == {"Bearer hush-hush"} and "hush-hush" not in "".join(told)


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "file:///tmp", "http://127.0.0.1:port", 8000])
def test_a_bad_url(chat, url):
    with pytest.raises(UsageError, match="url must be like"):
        chat(url=url)
