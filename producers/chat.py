"""A chat model's answers to prompts, ready for a transformers loss."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
import torch

from gensocket.kit import UsageError, checks, derive_seed, opened, read_ahead, wait
from gensocket.producers._diffusion.prompts import read_prompts
from gensocket.producers._language.answer import Answer
from gensocket.producers._language.base import LanguageBase
from gensocket.producers._language.chats import messages_of, tokens_of
from gensocket.producers._language.client import Client, check_url
from gensocket.producers._language.decoder import FREE
from gensocket.producers._language.remote import Remote
from gensocket.producers._learner import steered
from gensocket.producers._models.checkpoint import Checkpoint
from gensocket.producers._tensors import upload

__all__ = ["Chat"]


class Chat(LanguageBase):
    """Sample i answers prompt i // `answers`, by the seed, the epoch and i alone.

    `input_ids`, `attention_mask`, `labels` and `logprobs` are padded on the right, to one length
    in all batches. `conf/producer/chat.yaml` has the arguments. `common` are `LanguageBase`'s.
    """

    shuffle = True

    def __init__(
        self,
        *,
        model: str | os.PathLike[str] = "HuggingFaceTB/SmolLM2-135M-Instruct",
        batch_size: int = 32,
        prompts: Sequence[Any] | None = None,
        system: str | None = None,
        answers: int = 1,
        max_new_tokens: int = 256,
        length: int | None = None,
        stop: str | Sequence[str] | None = None,
        url: str | None = None,
        parallel: int = 32,
        **common: Any,
    ) -> None:
        super().__init__(model, prompts, **common)
        if url is not None and (self._follows or self.learner):
            raise UsageError(
                "A server at url cannot be sent the trainers' weights. Leave url null to use "
                "follow or learner."
            )
        self._prompts = [prompts] if isinstance(prompts, str) else prompts or []
        if bool(prompts) == (self._file is not None) or not isinstance(self._prompts, Sequence):
            raise UsageError("Give one source of prompts: prompts=[...] or prompt_file=FILE.")
        if not isinstance(system, str | None):
            raise UsageError(f"system must be a text, not {system!r}. Quote it.")
        stop = [stop] if isinstance(stop, str) else [] if stop is None else stop
        if not isinstance(stop, Sequence) or not all(one and isinstance(one, str) for one in stop):
            raise UsageError(f"stop must be a list of strings, none empty, not {stop!r}.")
        self._system, self._stop = system, list(stop)
        self.batch_size = checks.whole("batch_size", batch_size)
        self._answers = checks.whole("answers", answers)
        self._most = checks.whole("max_new_tokens", max_new_tokens)
        self._length = None if length is None else checks.whole("length", length)
        self._url = None if url is None else check_url(url)
        self._parallel = checks.whole("parallel", parallel)
        self._client: Any = None

    def setup(self, device: torch.device, seed: int) -> None:
        given = [(f"Prompt {n}", one) for n, one in enumerate(self._prompts, 1)]
        if self._file is not None:  # First, so that a bad file does not wait for a download.
            rows = read_prompts(self._file, self._field, self._encoding, chats=True)
            given = [(f"{self._file}, {where},", one) for where, one, _ in rows]
        chats = {where: messages_of(one, self._system, where) for where, one in given}
        checkpoint, config = self._open(), self._config
        if not self._tokenizer.chat_template:
            raise UsageError(
                f"{self._name!r} has no chat template. Choose an instruction-tuned model, or have "
                "this one continue the prompts with producer=language_model."
            )
        self._questions = [chat[-1]["content"] for chat in chats.values()]
        self._starts = [tokens_of(chat, self._tokenizer, where) for where, chat in chats.items()]
        self._width = self._check_room(list(chats))
        self.size, self._device, self._seed = len(chats) * self._answers, device, seed
        if self._url is None:
            self._load(checkpoint, device)
            ends = self._ends(checkpoint)
        else:
            self._client, ends = Client(self._url, self._parallel), config.eos_token_id
            self._remote = Remote(self._client, str(self._name), self._sampling, config.vocab_size)
        ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._answer = partial(Answer, self._tokenizer, ends - {None}, self._stop, self._most)

    def _ends(self, checkpoint: Checkpoint) -> Any:
        if self.learner is None or self._follows:
            return self._decoder.model.generation_config.eos_token_id
        try:  # Not a student's own, which may be the defaults of another tokenizer.
            return checkpoint.load("GenerationConfig").eos_token_id
        except UsageError:  # Not every model has that file.
            return self._config.eos_token_id

    def _check_room(self, places: list[str]) -> int:
        """The length of a row."""
        longest, where = max(zip(map(len, self._starts), places, strict=True))
        needed = longest + self._most
        facts = f"{where} has {longest} tokens, and with max_new_tokens={self._most} needs {needed}"
        if 0 < self._limit < needed:
            raise UsageError(
                f"{facts}, but {self._name!r} reads at most {self._limit}. Shorten the prompt, or "
                "lower max_new_tokens."
            )
        if self._length and self._length < needed:
            raise UsageError(f"{facts}. Raise length to that.")
        return self._length or needed

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[dict[str, Any]]:
        if self._url is None:
            yield from (self._decode(indices, epoch) for indices in requests)
            return

        def ask(indices: list[int]) -> tuple[list[int], list[Future[Answer]]]:
            submit = partial(self._client.threads.submit, self._remote.answer)
            return indices, [submit(*self._task(i, epoch), self._answer()) for i in indices]

        # Deep enough that one long answer leaves the server no less to do.
        depth = 2 + 2 * self._parallel // self.batch_size
        begun = read_ahead(ask, requests, depth, lambda asked: [one.cancel() for one in asked[1]])
        with opened(begun):
            for indices, futures in begun:
                yield self._batch(indices, list(map(wait, futures)))

    def _task(self, index: int, epoch: int) -> tuple[list[int], int]:
        """A sample's prompt and seed."""
        seed = derive_seed(self._seed, "answer", epoch, index)
        return self._starts[index // self._answers].tolist(), seed

    @steered
    def _decode(self, indices: list[int], epoch: int) -> dict[str, Any]:
        prompts, seeds = zip(*(self._task(index, epoch) for index in indices), strict=True)
        given, shared = self._decoder.lay_out(prompts, self._most)
        draws, answers = np.zeros(given.shape), [self._answer() for _ in indices]
        for row, start, seed in zip(draws, (given != FREE).sum(1), seeds, strict=True):
            row[start : start + self._most] = np.random.default_rng(seed).random(self._most)
        self._decoder.fill(given, draws, shared, lambda row, *new: answers[row].add(*new))
        return self._batch(indices, answers)

    def _batch(self, indices: list[int], answers: list[Answer]) -> dict[str, Any]:
        shape, numbers = (len(indices), self._width), [index // self._answers for index in indices]
        ids = np.full(shape, self._tokenizer.pad_token_id or 0, np.int64)
        mask, labels = np.zeros(shape, np.int64), np.full(shape, -100, np.int64)
        logprobs = np.zeros(shape, np.float32)
        for row, (number, answer) in enumerate(zip(numbers, answers, strict=True)):
            start = len(self._starts[number])
            end = start + len(answer.tokens)
            ids[row, :start], mask[row, :end] = self._starts[number], 1
            ids[row, start:end] = labels[row, start:end] = answer.tokens
            logprobs[row, start:end] = answer.logprobs
        return {
            "input_ids": upload(ids, self._device),
            "attention_mask": upload(mask, self._device),
            "labels": upload(labels, self._device),
            "logprobs": upload(logprobs, self._device),
            "prompt": [self._questions[number] for number in numbers],
            "text": [answer.text for answer in answers],
            "finished": upload([answer.finished for answer in answers], self._device),
            "index": upload(indices, self._device, torch.int64),
        }

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
        self._decoder = self._client = None
