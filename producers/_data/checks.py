"""Checks of the options that several dataset producers share."""

import math
import os
from typing import Any

from gensocket._errors import UsageError


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")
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


def one_of(name: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(choices)}, not {value!r}.")
    return value


def location(name: str, value: Any) -> str:
    """`value` as an absolute path. A config reads a folder named 2024 as a number."""
    if isinstance(value, bool) or not isinstance(value, (str, int, os.PathLike)) or value == "":
        raise UsageError(f"{name} must be a path, as in producer.{name}=data, not {value!r}.")
    return os.path.abspath(os.path.expanduser(str(value)))
