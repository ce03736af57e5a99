"""Checking options, with errors that say what would do."""

import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

from gensocket._base.errors import UsageError


def whole(name: str, value: Any, least: int | None = 1, most: int | None = None) -> int:
    """`value`, if it is an integer from `least` to `most`. `None` is no limit."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number, limit = int(value), 2**63 - 1 if most is None else most
        if (least is None or number >= least) and abs(number) <= limit:
            return number
    bounds = "" if least is None else f" from {least} " + ("up" if most is None else f"to {most}")
    raise UsageError(f"{name} must be a whole number{bounds}, not {value!r}.")


def seconds(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0:
        return float(value)
    raise UsageError(f"{name} must be a number of seconds, 0 or more, not {value!r}.")


def one_of(name: str, value: Any, *choices: str) -> Any:
    """`value`, if it is one of these strings."""
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be {' or '.join(choices)}, not {value!r}.")
    return value


def flag(name: str, value: Any) -> bool:
    """`value`, if it is `True` or `False`."""
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return value


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
    most: float | None = None,
) -> float:
    """`value`, if it is a finite number. `least` and `most` are allowed themselves."""
    limits = [
        (f" {words} {limit}", holds, limit)
        for words, holds, limit in (
            ("above", operator.gt, above),
            ("of at least", operator.ge, least),
            ("below", operator.lt, below),
            ("at most", operator.le, most),
        )
        if limit is not None
    ]
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and abs(value) < math.inf and all(ok(value, limit) for _, ok, limit in limits):
        return value if isinstance(value, int) else float(value)
    bounds = " and".join(words for words, _, _ in limits)
    raise UsageError(f"{name} must be a number{bounds}, not {value!r}.")


def location(name: str, value: Any) -> str:
    """`value` as an absolute path. A config reads a folder named 2024 as a number."""
    if isinstance(value, bool) or not isinstance(value, (str, int, os.PathLike)) or value == "":
        raise UsageError(f"{name} must be a path, as in producer.{name}=data, not {value!r}.")
    return os.path.abspath(os.path.expanduser(str(value)))


def names(name: str, value: Any, *, least: int = 1) -> list[Any]:
    """`value` as a list of at least so many texts or whole numbers, such as a batch's fields."""
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping | set):
        items = list(value)
        are_names = (isinstance(x, str | numbers.Integral) and type(x) is not bool for x in items)
        if len(items) >= least and all(are_names):
            return items
    raise UsageError(
        f"{name} must be a list of names, as in [a,b], not {value!r}. "
        "Quote a name such as 'no' or '1.5'."
    )


def function(name: str, value: Any) -> Any:
    """`value`, if it can be called or is `None`."""
    if value is None or callable(value):
        return value
    raise UsageError(
        f"{name} must be callable, not {value!r}. In a config, name a function as "
        "{_target_: my_module.my_function, _partial_: true}."
    )


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a terminal shows it and obeys none."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def one_line(text: object) -> str:
    """`printable` for a name or a cell, which must not start a line of its own."""
    return printable(text).replace("\n", r"\n")
