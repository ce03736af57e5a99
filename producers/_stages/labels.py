"""Giving each class of a mix's sources a label of its own."""

import dataclasses
from typing import Any

import torch

from gensocket.kit import Samples, UsageError, checks
from gensocket.producers._tensors import upload


class Labels:
    """`rule` is a mix's `labels` option."""

    def __init__(self, rule: str | None) -> None:
        self._rule = rule if rule is None else checks.one_of("labels", rule, "by_name", "as_is")
        self.classes: list[str] = []
        self._numbers: dict[str, list[int]] = {}
        """By source, the mix's label for each of its own."""

    def settle(self, infos: dict[str, dict[str, Any]], examples: dict[str, Samples]) -> None:
        named = {name: list(info.get("classes") or ()) for name, info in infos.items()}
        longest = max(named, key=lambda name: len(named[name]))
        odd = [name for name, own in named.items() if own != named[longest][: len(own)]]
        numbered = [name for name in named if not named[name] and _path(examples[name])]
        if self._rule == "by_name":
            for name, own in named.items():
                if not (own and len(set(own)) == len(own) and _path(examples[name])):
                    raise UsageError(
                        f"labels=by_name needs {name!r} to have a tensor `label` of whole numbers, "
                        "and a different name for each in info['classes']."
                    )
            self.classes = list(dict.fromkeys(one for own in named.values() for one in own))
            number = {one: at for at, one in enumerate(self.classes)}
            self._numbers = {name: [number[one] for one in own] for name, own in named.items()}
        elif not (odd or numbered):
            self.classes = named[longest]
        elif odd and self._rule is None:
            ours, theirs = named[longest], named[odd[0]]
            label = next(at for at, one in enumerate(theirs) if one != ours[at])
            raise UsageError(
                f"Label {label} is {ours[label]!r} in {longest!r} but {theirs[label]!r} in "
                f"{odd[0]!r}. Set labels=by_name to give each class name a label of its own, or "
                "labels=as_is if these are two names for one class."
            )
        elif named[longest] and self._rule is None:
            raise UsageError(
                f"{longest!r} names its classes and {numbered[0]!r} does not, so a label may mean "
                "two classes. Set labels=as_is if the numbers agree. Otherwise give that source or "
                "its dataset a list of classes, and set labels=by_name."
            )

    def renumbered(self, name: str, samples: Samples) -> Samples:
        if not (self._numbers and (path := _path(samples))):
            return samples
        old = samples.columns[path].long()
        table = upload(self._numbers[name], old.device, torch.int64)
        new = torch.where(old < 0, old, table[old.clamp(min=0)])  # A negative one means no class.
        return dataclasses.replace(samples, columns=samples.columns | {path: new})


def _path(samples: Samples) -> tuple[str | int] | None:
    """Where the labels are, if they are class numbers."""
    for key in ("label", 1):
        column = samples.columns.get((key,))
        if isinstance(column, torch.Tensor) and "int" in str(column.dtype):
            return (key,)
    return None
