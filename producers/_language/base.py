"""The options and the model of `chat` and `language_model`."""

import os
from typing import Any

import torch

from gensocket.kit import Learner, UsageError, checks
from gensocket.producer import Producer
from gensocket.producers._diffusion.prompts import check_file
from gensocket.producers._files.text import check_encoding
from gensocket.producers._language.decoder import Decoder, Sampling, load_model
from gensocket.producers._learner import learner_of, logits_of
from gensocket.producers._models.checkpoint import DTYPES, Checkpoint, check_dtype, dtype_for
from gensocket.producers._models.words import vocabulary_of


class LanguageBase(Producer):
    """`model` gives the tokenizer. It also writes, unless there is a `learner` to do that."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        prompts: Any,
        *,
        revision: str | None = None,
        prompt_file: str | os.PathLike[str] | None = None,
        prompt_field: str | None = None,
        encoding: str = "utf-8",
        temperature: float = 1.0,
        top_k: int | None = 50,
        top_p: float = 1.0,
        dtype: str = "auto",
        follow: bool = False,
        learner: Any = None,
        max_staleness: int | None = None,
    ) -> None:
        self._file, self._field = check_file(prompts, prompt_file, prompt_field), prompt_field
        self._encoding = check_encoding(encoding)
        self._name, self._revision, self._dtype = model, revision, check_dtype(dtype)
        # One by one, since an older cache file is recognised by these names.
        self._temperature = checks.number("temperature", temperature, least=0)
        self._top_k = None if top_k is None else checks.whole("top_k", top_k)
        self._top_p = checks.number("top_p", top_p, above=0, most=1)
        self._follows = checks.flag("follow", follow) and learner is None
        self._staleness = max_staleness
        self.learner = None if self._follows else learner_of(learner, max_staleness)
        self._decoder: Any = None
        self._info: dict[str, Any] = {}

    def info(self) -> dict[str, Any]:
        return dict(self._info)

    def close(self) -> None:
        self._decoder = None

    def _open(self) -> Checkpoint:
        """Read all but the weights."""
        checkpoint = Checkpoint(self._name, self._revision, "text")
        self._config = checkpoint.load("AutoConfig").get_text_config()
        self._tokenizer = checkpoint.tokenizer()
        writer = getattr(self.learner and self.learner.module, "config", self._config)
        self._limit = max(getattr(writer, "max_position_embeddings", None) or 0, 0)
        self._sampling = Sampling(self._temperature, self._top_k, self._top_p)
        name = self._name
        self._info = {
            "revision": checkpoint.commit,
            "vocab_size": self._config.vocab_size,
            "tokenizer": os.path.abspath(name) if os.path.isdir(name) else str(name),
            "vocabulary": vocabulary_of(self._tokenizer),
        }
        return checkpoint

    def _load(self, checkpoint: Checkpoint, device: torch.device) -> None:
        if self.learner is None or self._follows:
            model = load_model(checkpoint, dtype_for(self._dtype, device), device, self._follows)
            if self._follows:
                self.learner = Learner(model, self._staleness, copy=False)
                self.learner.setup(device)
        else:
            model = self._student(self.learner, device)
        self._decoder = Decoder(model, device, self._sampling)

    def _student(self, learner: Learner, device: torch.device) -> Any:
        model: Any = learner.module
        # Not `to`, which would also round what must stay float32, such as rotary angles.
        for weight in model.parameters() if self._dtype != "auto" else ():
            weight.data = weight.data.to(DTYPES[self._dtype])
        learner.setup(device)
        width = logits_of(model, torch.zeros(1, 1, dtype=torch.int64, device=device)).shape[-1]
        size = self._config.vocab_size
        if not min(len(self._tokenizer), size) <= width <= size:  # Models round theirs up.
            raise UsageError(
                f"The learner chooses among {width} tokens, but {self._name!r} has {size}. Set "
                "model to one with the learner's tokenizer."
            )
        # peft puts its layers into the model that it wraps, whose arguments it hides.
        return model.get_base_model() if hasattr(model, "get_base_model") else model
