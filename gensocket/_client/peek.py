"""Looking at a stream without reading it."""

import contextlib
import os
from collections import UserDict
from typing import Any

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._batch.samples import Samples
from gensocket._batch.tree import copy_batch, unmarked
from gensocket._client.passes import split
from gensocket._client.slots import Slots
from gensocket._wire import protocol
from gensocket._wire.connection import Connection

_FIRST = 32
"""Samples of a steered stream's first batch that are drawn."""


class _Drawn:
    """Lets a container show itself in a notebook."""

    _about: dict[str, Any]
    """The arguments of `to_html`."""

    def _repr_html_(self) -> str:
        from gensocket._batch.html import to_html

        return to_html(**self._about)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """Saved or copied, it is the plain container."""
        plain = type(self).__bases__[1]
        return plain, (plain(self),)


_DRAWN = {kind: type(kind.__name__, (_Drawn, kind), {}) for kind in (dict, list, tuple)}


def peek(
    name: str = "default", *, n: int = 16, connect_timeout: float = 60, tokenizer: Any = None
) -> Any:
    """Up to `n` of a stream's newest samples, as one batch of private CPU tensors.

    It takes nothing from any trainer, and waits only if no batch has been made yet. A batch that
    is a dict, list or tuple draws itself in a notebook. `tokenizer`, a transformers tokenizer or
    its name or folder, decodes the ids there in place of the one that the stream names.
    """
    if not (isinstance(tokenizer, str | os.PathLike | None) or hasattr(tokenizer, "get_vocab")):
        raise UsageError(
            f"tokenizer must be a tokenizer, or its name or folder, not {tokenizer!r}."
        )
    request = protocol.Peek(checks.whole("n", n, most=2**31))
    timeout = checks.seconds("connect_timeout", connect_timeout)
    with contextlib.closing(Connection(name, timeout)) as connection:
        peeked = connection.request(request, protocol.Peeked)
        slots = Slots(None, None)
        slots.use(connection)
        batch, count = _joined([(slots.views(record), record) for record in peeked.records], n)
        first = peeked.first and _joined([(slots.views(peeked.first), peeked.first)], _FIRST)
        info = peeked.info
    about = {"batch": batch, "info": info, "count": count, "tokenizer": tokenizer, "first": first}
    batch = unmarked(batch)
    kind = _DRAWN.get(type(batch))
    if kind is None:
        if isinstance(batch, UserDict):  # A tokenizer's batch, which keeps its own class.
            vars(batch)["_repr_html_"] = _draw(batch, about)._repr_html_
        return batch
    return _draw(batch, about, kind)


def _draw(batch: Any, about: dict[str, Any], kind: type = _DRAWN[dict]) -> Any:
    drawn = kind(batch)
    drawn._about = about
    return drawn


def _joined(newest_first: list[tuple[Any, protocol.Record]], wanted: int) -> tuple[Any, int]:
    """A copy of the `wanted` newest samples, as far as they join, or else of the newest batch."""
    parts: list[Samples] = []
    with contextlib.suppress(UsageError):
        for views, record in newest_first:
            samples = split(views, record)
            samples.check_joins(parts[0] if parts else samples)
            parts.append(samples.take(slice(-wanted, None)))
            wanted -= record.count
    if not parts:
        return copy_batch(newest_first[0][0]), newest_first[0][1].count
    joined = Samples.join(parts[::-1])
    return copy_batch(joined.batch()), joined.count
