"""Calling a function on each batch."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gensocket.kit import Stage, UsageError, checks, leaves

__all__ = ["Map"]


class Map(Stage):
    """Serves `function(batch)` for each of the source's batches.

    `names` first turns a tuple or list into a dict with those keys. The function is given a copy,
    which it may change, and its torch random numbers are seeded as for `Stage.transform`.
    """

    def __init__(
        self,
        *,
        source: Any,
        function: Callable[[Any], Any] | None = None,
        names: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(source, batch_size)
        self._function = checks.function("function", function)
        self._names = None if names is None else checks.names("names", names)
        if function is None and names is None:
            raise UsageError("function must be callable. To only name a tuple's items, give names.")
        if self._names and len(set(self._names)) < len(self._names):
            raise UsageError(f"names must be different from each other, not {names!r}.")

    def transform(self, batch: Any) -> Any:
        if self._names is not None:
            batch = _named(batch, self._names)
        if self._function is None:
            return batch
        # Through deepcopy's memo: it would copy the whole storage behind a view.
        tensors = (leaf for _, leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
        return self._function(copy.deepcopy(batch, {id(one): one.clone() for one in tensors}))


def _named(batch: Any, names: list[str]) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        raise UsageError(f"names is for tuples, and the source already names {list(batch)}.")
    items = batch if isinstance(batch, list | tuple) else [batch]
    if len(items) != len(names):
        raise UsageError(f"The source's batches have {len(items)} items, but names is {names}.")
    return dict(zip(names, items, strict=True))
