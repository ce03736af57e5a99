"""What a function does and what it reads from outside, found without its source text."""

import contextlib
import dis
import functools
import importlib.util
from collections.abc import Iterator
from types import CodeType, MethodType, ModuleType
from typing import Any

from gensocket._source.libraries import library_name

Steps = tuple[tuple[str, Any], ...]
"""What follows a name: `args.crop["size"]` has (".", "crop") and ("[", "size")."""

_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    functools.partial | functools.partialmethod: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    staticmethod | classmethod | functools._lru_cache_wrapper: ("__wrapped__",),
}


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if one.opname not in ("EXTENDED_ARG", "NOP")]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def listing(code: CodeType) -> str:
    """The code as text, without its file, line numbers, comments and docstring."""

    def shown(one: dis.Instruction) -> str:
        if one.opcode not in dis.hasconst:
            return repr(one.argval)
        # dis leaves some constants unresolved, such as a call's keywords.
        value = code.co_consts[one.arg or 0]
        if isinstance(value, CodeType):
            return listing(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    lines = [f"{one.opname} {shown(one)}" for one in _instructions(code)]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return repr((arguments, getattr(code, "co_exceptiontable", b""), lines))


def texts(code: CodeType) -> list[str]:
    """The strings written in the code."""
    found = (one for part in _nested(code) for one in _instructions(part))
    return [one.argval for one in found if one.opname == "LOAD_CONST" and type(one.argval) is str]


def names(code: CodeType) -> set[str]:
    """The globals and attributes that the code names."""
    return {name for part in _nested(code) for name in part.co_names}


def reads(code: CodeType) -> Iterator[tuple[bool, str, Steps]]:
    """Each use of a global (true) or enclosed (false) name, with what is taken from it."""
    for part in _nested(code):
        found = _instructions(part)
        for at, one in enumerate(found):
            if one.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield True, one.argval, tuple(_steps(found, at + 1))
            elif one.opname.startswith("LOAD_") and one.opname.endswith("DEREF"):
                yield False, one.argval, tuple(_steps(found, at + 1))


def _steps(found: list[dis.Instruction], at: int) -> Iterator[tuple[str, Any]]:
    # After `(a if x else b).size`, the attribute follows only b; a is then taken whole.
    while at + 1 < len(found):
        one, after = found[at : at + 2]
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield ".", one.argval
            at += 1
        elif one.opname in _CONSTANT and (after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"):
            yield "[", one.argval
            at += 2
        else:
            return


def imports(code: CodeType, package: str | None) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The modules that the code imports when it runs, each with the names that it takes."""
    for part in _nested(code):
        found = _instructions(part)
        for at, one in enumerate(found):
            if one.opname == "IMPORT_NAME":
                name = "." * found[at - 2].argval + one.argval
                yield importlib.util.resolve_name(name, package), found[at - 1].argval or ()


def enclosed(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def wrapped(value: Any) -> dict[str, Any]:
    """What a wrapper of a function holds. It is empty for any other value."""
    names = next((names for kind, names in _WRAPPERS.items() if isinstance(value, kind)), ())
    return {name.strip("_"): getattr(value, name) for name in names}


def members(owner: Any) -> dict[str, Any]:
    """What a class or module defines, without Python's own records, such as its annotations."""
    return {
        name: member
        for name, member in list(vars(owner).items())
        if not name.startswith(("__", "_abc_")) or callable(member)
        if not name.startswith("__annotate")
    }


def narrowed(name: str, value: Any, steps: Steps) -> tuple[str, Any]:
    """The part of `value` that the steps lead to, as far as taking it runs no code of a user's."""
    for how, key in steps:
        is_config = type(value).__name__ == "DictConfig"
        if (is_config or (how == "[" and type(value) is dict)) and key in value:
            name, value = f"{name}.{key}", value[key]
        elif how == "." and not isinstance(value, type) and key in getattr(value, "__dict__", ()):
            if isinstance(value, ModuleType) and library_name(value):
                break
            name, value = f"{name}.{key}", vars(value)[key]
        else:
            break
    return name, value
