"""Turning a source's labels into a model's, whose classes may be in another order."""

from collections.abc import Mapping, Sequence
from typing import Any

from gensocket.kit import UsageError, checks

_AS_IS = "If the numbers mean the same in both, set labels=as_is."


def labels_of(batch: Any, count: int) -> list[int]:
    """`label`, or a tuple's second item, as numbers below `count`."""
    items = dict(enumerate(batch)) if isinstance(batch, list | tuple) else batch
    column: Any = items.get("label", items.get(1)) if isinstance(items, Mapping) else None
    labels = column.tolist() if hasattr(column, "tolist") else column
    if not isinstance(labels, Sequence) or any(type(label) is not int for label in labels):
        raise UsageError("The source needs a `label` with a class number for each sample.")
    if odd := [label for label in labels if not 0 <= label < count]:
        raise UsageError(f"The source has the label {odd[0]}, but the classes end at {count - 1}.")
    return list(labels)


class ModelLabels:
    """Classes are matched by name, unless `rule` is "as_is" or one side has no names."""

    def __init__(self, rule: str) -> None:
        self._by_name = checks.one_of("labels", rule, "by_name", "as_is") == "by_name"
        self._classes = 0
        self._numbers: list[int] = []

    def settle(self, ours: Sequence[str] | None, theirs: Sequence[str] | None) -> None:
        """`ours` are the source's classes, and `theirs` the model's."""
        if not (self._by_name and ours):
            return
        self._classes = len(ours)
        theirs = [name.removeprefix("LABEL_") for name in theirs or ()]
        # Numbers are names only beside other numbers: folders sort as 0, 1, 10, 2.
        if not theirs or ours == theirs or (_are_numbers(theirs) and not _are_numbers(ours)):
            return
        known = [{_plain(one) for one in (name, *name.split(","))} for name in theirs]
        for name in ours:
            found = [number for number, names in enumerate(known) if _plain(name) in names]
            if len(found) != 1:
                raise UsageError(
                    f"The source's class {name!r} is the name of {len(found) or 'none'} of the "
                    f"model's classes, which begin {list(theirs[:3])}. {_AS_IS}"
                )
            self._numbers += found

    def of(self, batch: Any, count: int) -> list[int]:
        """The batch's labels for a model of `count` classes."""
        if self._numbers:
            return [self._numbers[label] for label in labels_of(batch, len(self._numbers))]
        if self._classes not in (0, count):
            raise UsageError(
                f"The source has {self._classes} classes, and the model {count} with no names to "
                f"match them by. {_AS_IS}"
            )
        return labels_of(batch, count)


def _are_numbers(names: Sequence[str]) -> bool:
    return all(str(name).isdigit() for name in names)


def _plain(name: str) -> str:
    return str(name).replace("_", " ").strip().casefold()
