"""One answer as it grows, and where it ends."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Answer:
    """It keeps the token that ends it: an end token, or the one that completes a stop string."""

    tokenizer: Any
    ends: set[int]
    stop: list[str]
    most: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    def add(self, token: int, logprob: float) -> bool:
        """Returns whether it goes on."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.finished = token in self.ends or any(
            # A token is a byte or more. One more, since decoding may drop a leading space.
            stop in self.tokenizer.decode(self.tokens[-len(stop.encode()) - 1 :])
            for stop in self.stop
        )
        return not self.finished and len(self.tokens) < self.most

    @property
    def text(self) -> str:
        tokens = [token for token in self.tokens if token not in self.ends]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]
