"""`chat` beside transformers' `generate`, and with `url=` beside a bare client of that server.

The second needs `GENSOCKET_CHAT_URL` to name a llama.cpp server that runs the default model.
"""

import contextlib
import json
import os
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import Row, alternate
from gensocket.kit import derive_seed, epoch_batches
from gensocket.producers._models.checkpoint import dtype_for
from gensocket.producers.chat import Chat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, STOCK, BARE = "gensocket", "`generate`", "bare client"
CPU = torch.device("cpu")
_PLACES = ("France", "Japan", "Brazil", "Kenya", "Canada", "India", "Norway", "Egypt")
_QUESTIONS = (
    "What is the capital of {}?",
    "Is {} in Europe? Answer yes or no.",
    "Which language do people speak in {}?",
    "Describe {} in one sentence.",
    "Translate into French: I would like to visit {} next year.",
    "Write a two-line poem about {}.",
    "Name three dishes from {}.",
    "Explain how the climate of {} shapes its farming.",
)
PROMPTS = [question.format(place) for place in _PLACES for question in _QUESTIONS]


def _rate(count_tokens: Callable[[], int]) -> Callable[[], float]:
    def measure() -> float:
        began = time.perf_counter()
        return count_tokens() / (time.perf_counter() - began)

    return measure


def _epoch(producer: Chat) -> int:
    return sum(int((batch["labels"] >= 0).sum()) for batch in epoch_batches(producer, 0, 0))


def _chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def local(device: torch.device, repeats: int, **options: Any) -> Row:
    """Greedy, so that both write the same answers. `options` are `Chat`'s."""
    producer = Chat(temperature=0, **options)
    producer.setup(device, 0)
    name, prompts, step = options["model"], options["prompts"], producer.batch_size
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype_for("auto", device)).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, lengths = tokenizer.eos_token, []
    ends = torch.tensor(model.generation_config.eos_token_id, device=device)

    def generate() -> int:
        lengths.clear()
        for at in range(0, len(prompts), step):
            chats = list(map(_chat, prompts[at : at + step]))
            given = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            ).to(device)
            made = model.generate(**given, max_new_tokens=options["max_new_tokens"])
            is_end = torch.isin(made[:, given["input_ids"].shape[1] :], ends)
            lengths.extend((is_end.cumsum(1) <= is_end.long()).sum(1).tolist())
        return sum(lengths)

    rates = alternate({OURS: _rate(lambda: _epoch(producer)), STOCK: _rate(generate)}, repeats)
    note = f"Answers of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all"
    work = f"`chat` on {len(prompts)} prompts, in batches of {step}"
    return Row(work, "answer tokens/s", rates, STOCK, note=note)


def served(url: str | None, repeats: int, parallel: int = 16, most: int = 64) -> Row:
    work = f"`chat` with `url=`, {parallel} requests at once"
    if url is None:
        return Row(work, "answer tokens/s", at_least=0.9)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = tokenizer.apply_chat_template(
        list(map(_chat, PROMPTS)), add_generation_prompt=True, tokenize=False
    )
    usual = {"max_tokens": most, "temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0}

    def bare(**more: Any) -> int:
        def ask(index: int) -> int:
            body = {"prompt": texts[index], "seed": derive_seed(0, "answer", 0, index) % 2**31}
            data = json.dumps(usual | body | more).encode()
            with urllib.request.urlopen(f"{url.rstrip('/')}/completions", data, 600) as reply:
                return json.load(reply)["usage"]["completion_tokens"]

        with ThreadPoolExecutor(parallel) as threads:
            return sum(threads.map(ask, range(len(texts))))

    producer = Chat(prompts=PROMPTS, max_new_tokens=most, url=url, parallel=parallel)
    with contextlib.closing(producer):
        producer.setup(CPU, 0)
        contenders = {
            OURS: _rate(lambda: _epoch(producer)),
            BARE: _rate(lambda: bare(logprobs=1)),
            f"{BARE}, no log-probabilities": _rate(bare),
        }
        return Row(work, "answer tokens/s", alternate(contenders, repeats), BARE, at_least=0.9)


def run(repeats: int) -> list[Row]:
    options = {"model": MODEL, "prompts": PROMPTS, "max_new_tokens": 128}
    rows = [local(CPU, repeats, batch_size=size, **options) for size in (32, 64)]
    for row in rows:
        row.at_least = 1.5
    return [*rows, served(os.environ.get("GENSOCKET_CHAT_URL"), repeats)]
