"""Text files, tokenised and packed into sequences of one length."""

import itertools
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch

from gensocket.kit import UsageError, checks
from gensocket.producer import Producer
from gensocket.producers._files.documents import Piece, corpus_files, read_pieces
from gensocket.producers._files.files import BrokenFiles, Warnings
from gensocket.producers._files.text import Unreadable, WrongField, check_encoding
from gensocket.producers._models.checkpoint import Checkpoint
from gensocket.producers._models.words import start_ids, started, vocabulary_of

__all__ = ["Text"]

log = logging.getLogger(__name__)

_TOKEN = np.dtype(np.uint32)
_GROUP = 1 << 19  # Characters given to the tokenizer at once.


class Text(Producer):
    """Batches of `input_ids` (int64, N x length) and `index`, with no padding.

    `setup` tokenises a file, or a folder of them, into a temporary file. Each document is put
    between the tokenizer's start token, if it adds one, and its end token, and the result is cut
    every `length` tokens. A document is a file, a line, or a record's `field`.
    """

    def __init__(
        self,
        *,
        path: str | os.PathLike[str],
        tokenizer: str = "distilbert/distilgpt2",
        length: int = 128,
        document: str = "file",
        field: str | None = "text",
        encoding: str = "utf-8",
        batch_size: int = 32,
        shuffle: bool = True,
        drop_last: bool = False,
        on_error: str = "raise",
    ) -> None:
        self.batch_size = checks.whole("batch_size", batch_size)
        self.shuffle = checks.flag("shuffle", shuffle)
        self.drop_last = checks.flag("drop_last", drop_last)
        self._path = checks.location("path", path)
        self._tokenizer = os.path.expanduser(str(tokenizer))
        self._length = checks.whole("length", length)
        self._encoding = check_encoding(encoding)
        self._by_line = checks.one_of("document", document, "file", "line") == "line"
        self._field = None if field is None else str(field)
        self._broken = BrokenFiles(on_error)
        self._warnings = Warnings()
        self._about: dict[str, Any] = {}
        self._tokens: IO[bytes] | None = None

    def setup(self, device: torch.device, seed: int) -> None:
        self._warnings = Warnings()
        paths = corpus_files(self._path, self._encoding, self._field, self._broken, self._warnings)
        tokenizer, end = self._load_tokenizer()
        name = self._tokenizer
        self._about = {
            "vocab_size": len(tokenizer),
            "eos_token_id": end,
            "tokenizer": os.path.abspath(name) if os.path.isdir(name) else name,
            "vocabulary": vocabulary_of(tokenizer),
        }
        log.info("Tokenising %d file(s) in %r.", len(paths), self._path)
        self._tokens = tokens = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        for path in paths:
            start = tokens.tell()
            try:
                for group in self._groups(path):
                    tokens.write(_encode(tokenizer, group, end))
            except Unreadable as error:
                self._broken.report(path, error, _fix(error.__cause__))
                tokens.seek(start)
        tokens.flush()
        count = tokens.tell() // _TOKEN.itemsize
        self.size, rest = divmod(count, self._length)
        if count == 0 and len(self._broken):
            raise UsageError(
                f"{self._path!r} has 0 tokens, since {len(self._broken)} file(s) or record(s) were "
                "skipped. Check field= and encoding=, or set on_error=raise to see the cause."
            )
        if self.size == 0:
            raise UsageError(
                f"{self._path!r} has {count} tokens, fewer than length={self._length}. "
                "Lower length, or add text."
            )
        log.info("%d sequences; the last %d tokens fill none and are left out.", self.size, rest)

    def make(self, indices: list[int], epoch: int) -> dict[str, torch.Tensor]:
        assert self._tokens is not None, "setup comes first"
        step = self._length * _TOKEN.itemsize
        data = b"".join(os.pread(self._tokens.fileno(), step, index * step) for index in indices)
        ids = np.frombuffer(data, _TOKEN).reshape(len(indices), self._length)
        return {
            "input_ids": torch.from_numpy(ids.astype(np.int64)),
            "index": torch.tensor(indices, dtype=torch.int64),
        }

    def info(self) -> dict[str, Any]:
        return {"skipped": len(self._broken), **self._about, **self._warnings.info()}

    def close(self) -> None:
        if self._tokens is not None:
            self._tokens.close()
            self._tokens = None

    def _load_tokenizer(self) -> tuple[Any, int]:
        checkpoint = Checkpoint(self._tokenizer, None, "text")
        try:
            tokenizer = checkpoint.tokenizer()
        except UsageError as error:
            raise UsageError(f"Cannot load the tokenizer. {error}") from error
        for end in (tokenizer.eos_token_id, tokenizer.sep_token_id):
            if end is not None:
                return tokenizer, end
        raise UsageError(
            f"The tokenizer {self._tokenizer!r} has no eos or sep token to put between documents. "
            "Save a copy that has one, and give its folder."
        )

    def _groups(self, path: str) -> Iterator[list[Piece]]:
        def bad_record(where: str, error: Exception) -> None:
            self._broken.report(f"{path}:{where}", error, _fix(error))

        group: list[Piece] = []
        characters = 0
        pieces = read_pieces(
            path, self._encoding, self._by_line, self._field, bad_record, self._warnings.add
        )
        for part in pieces:
            group.append(part)
            characters += len(part.text)
            if characters >= _GROUP:
                yield group
                group, characters = [], 0
        if group:
            yield group


def _fix(error: BaseException | None) -> str | None:
    is_field = isinstance(error, WrongField)
    return "Set field= to the column or key that holds the text" if is_field else None


def _encode(tokenizer: Any, parts: list[Piece], end: int) -> bytes:
    def ids(text: str | list[str]) -> Any:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return tokenizer(text, **options)["input_ids"]

    start, rows = start_ids(tokenizer), ids([part.before + part.text for part in parts])
    closing = [] if start == [end] else [end]  # OPT starts a text with its end token.
    for at, (part, row) in enumerate(zip(parts, rows, strict=True)):
        if part.before:  # Without it, many tokenizers would mark the start of a text.
            known = ids(part.before)
            row = row[len(known) :] if row[: len(known)] == known else ids(part.text)
        else:
            row = started(row, start)
        rows[at] = row + closing if part.is_last else row
    return np.fromiter(itertools.chain.from_iterable(rows), _TOKEN).tobytes()
