"""Checking options, with errors that say what would do."""

import math
import numbers
import os
from typing import Any

from gensocket._base.errors import UsageError


def whole(name: str, value: Any, least: int | None = 1, most: int | None = None) -> int:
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
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be {' or '.join(choices)}, not {value!r}.")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return value


def positive(name: str, value: Any, most: float = math.inf) -> float:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and 0 < value <= most):
        limit = "" if most == math.inf else f" and at most {most}"
        raise UsageError(f"{name} must be a number above 0{limit}, not {value!r}.")
    return value


def location(name: str, value: Any) -> str:
    """`value` as an absolute path. A config reads a folder named 2024 as a number."""
    if isinstance(value, bool) or not isinstance(value, (str, int, os.PathLike)) or value == "":
        raise UsageError(f"{name} must be a path, as in producer.{name}=data, not {value!r}.")
    return os.path.abspath(os.path.expanduser(str(value)))


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a terminal shows it and obeys none."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))
