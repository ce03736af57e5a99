"""The commands and code of docs/chat.md, with a tiny model in place of the named ones."""

import re
import shlex

import hydra
import torch
from chat_server import serving
from processes import ROOT
from tiny_chats import PROMPTS, save_chat
from toy_producers import first

import gensocket

PAGE = (ROOT / "docs" / "chat.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def build(command, *more):
    with hydra.initialize_config_module("gensocket.conf", version_base=None):
        config = hydra.compose("config", [*shlex.split(command)[3:], *more])
    return hydra.utils.instantiate(config.producer, _convert_="all")


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    teacher = save_chat(tmp_path / "tiny")
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    (local, remote), [code] = blocks("bash"), blocks("python")
    small = "producer.model=tiny", "producer.max_new_tokens=6"
    with gensocket.Server(build(local, *small)):
        exec(code.replace("HuggingFaceTB/SmolLM2-135M", "tiny"), names := {})
    assert not torch.equal(names["student"].lm_head.weight, teacher.lm_head.weight)
    with serving(teacher) as server:
        [batch] = first(build(remote.replace("http://127.0.0.1:8000/v1", server.url), *small))
    assert sorted(batch["prompt"]) == sorted(PROMPTS)
