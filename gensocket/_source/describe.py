"""An object's code and settings as plain facts, which are the same in any process."""

import contextlib
import copyreg
import hashlib
import importlib
import itertools
import logging
import os
import random
import threading
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gensocket._batch.tree import bytes_of
from gensocket._source import bytecode, libraries

_SCALARS = {type(None), bool, int, float, complex, str, bytes, range}
_SILENT = (logging.Logger, type(threading.Lock()), type(threading.RLock()), threading.local)
# `from random import randint` names a method of one of these, whose state is each process's own.
_GLOBAL_GENERATORS = {id(random._inst), id(np.random.mtrand._rand), id(torch.default_generator)}
_LONGEST, _MOST_ITEMS = 60, 32


@dataclass
class Description:
    """Each mapping is by a readable path, such as `dataset.transform.size`."""

    facts: dict[str, str] = field(default_factory=dict)
    """A short value, or a digest that starts with `#`."""
    unseen: dict[str, str] = field(default_factory=dict)
    """What could not be looked into, such as an open file. Only its type is among the facts."""
    texts: dict[str, list[str]] = field(default_factory=dict)
    """The strings and paths that were met, in full. No file that they name has been read."""
    by_type: dict[int, Any] = field(default_factory=dict)
    """The instances of `by_type` that were met, by their id."""

    @property
    def digest(self) -> str:
        return _digest(repr(sorted(self.facts.items())))[1:]

    def differences(self, other: Mapping[str, str]) -> list[str]:
        """A phrase for each fact that `other` has otherwise: `crop.size is 32, not 24`."""
        found = []
        for path in {**self.facts, **other}:
            ours, theirs = self.facts.get(path, "absent"), other.get(path, "absent")
            if ours != theirs:
                is_digest = ours.startswith("#") or theirs.startswith("#")
                found.append(f"{path} differs" if is_digest else f"{path} is {ours}, not {theirs}")
        return found


def describe(
    value: Any,
    name: str,
    leave_out: Callable[[Any, str], bool] = lambda owner, attribute: False,
    *,
    by_type: tuple[type, ...] = (),
) -> Description:
    """What `value` is: its class, its attributes at any depth, and the contents of its arrays.

    A user's functions and classes count by their bytecode and by the globals and enclosed values
    that they read: of `args`, only `args.size` if that is all they take. Installed ones count by
    their name and release. `name` starts each path, and `leave_out` drops an object's attribute.
    Instances of `by_type` count by their type alone.
    """
    walk = _Walk(leave_out, by_type, {})
    walk.add(value, name)
    return walk.found


def _digest(data: Any) -> str:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return "#" + hashlib.sha256(data).hexdigest()[:32]


def _plain_texts(value: Any) -> list[str] | None:
    """The strings in nested lists of scalars, or `None` for other things. Quick on millions."""
    level, found = [value], []
    for _ in range(8):
        kinds = set(map(type, level))
        if not kinds <= _SCALARS | {list, tuple, dict}:
            return None
        found += [item for item in level if type(item) is str]
        if kinds <= _SCALARS:
            return found
        inner = (item for item in level if type(item) not in _SCALARS)
        parts = ((*item, *item.values()) if type(item) is dict else item for item in inner)
        level = list(itertools.chain.from_iterable(parts))
    return None


class _Walk:
    def __init__(self, leave_out: Any, by_type: tuple[type, ...], met: dict[int, Any]) -> None:
        self.found = Description()
        self._leave_out, self._by_type, self._met = leave_out, by_type, met

    def add(self, value: Any, path: str) -> None:
        while path in self.found.facts:
            path += "'"
        try:
            self._add(value, path)
        except Exception:  # An object may refuse to show its state with any error.
            self.found.facts[path] = self.found.unseen[path] = type(value).__qualname__

    def _add(self, value: Any, path: str) -> None:
        facts, kind = self.found.facts, type(value)
        if isinstance(value, os.PathLike) and kind.__module__.startswith("pathlib"):
            value, kind = os.fspath(value), str
        if (kind is not dict or len(value) > _MOST_ITEMS) and (
            texts := _plain_texts(value)
        ) is not None:
            text = repr(value)
            facts[path] = text if len(text) <= _LONGEST else _digest(text)
            self.found.texts[path] = texts
        elif isinstance(value, _SILENT + self._by_type) or id(value) in _GLOBAL_GENERATORS:
            facts[path] = kind.__name__
            if isinstance(value, self._by_type) and id(value) not in _GLOBAL_GENERATORS:
                self.found.by_type[id(value)] = value
        elif isinstance(value, np.generic | np.dtype | torch.dtype):
            facts[path] = repr(value)
        elif kind in (set, frozenset):
            folded = (self._fold(item, path, dict(self._met)) for item in value)
            facts[path] = _digest(repr(sorted(folded)))
        elif kind is tuple:
            self._items(list(enumerate(value)), "tuple", path)
        elif library := libraries.library_name(value):
            facts[path] = library
        elif id(value) in self._met:
            facts[path] = f"the same as {self._met[id(value)][0]}"
        else:
            self._met[id(value)] = path, value  # Held, so that its id is not used again.
            self._inside(value, path)

    def _inside(self, value: Any, path: str) -> None:
        facts, kind = self.found.facts, type(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            self._array(value, path)
        elif kind is list or kind.__name__ == "ListConfig":
            self._items(list(enumerate(value)), "list", path)
        elif kind in (dict, types.MappingProxyType) or kind.__name__ == "DictConfig":
            self._items(list(value.items()), "dict", path)
        elif kind is types.FunctionType:
            self._function(value, path)
        elif isinstance(value, type | types.ModuleType):
            facts[path] = getattr(value, "__qualname__", "module")
            for name, member in bytecode.members(value).items():
                if not isinstance(member, types.MemberDescriptorType):
                    self.add(member, f"{path}.{name}")
            for base in getattr(value, "__bases__", ()):
                self.add(base, f"{path}.{base.__name__}")
        elif parts := bytecode.wrapped(value):
            facts[path] = kind.__name__
            for name, part in parts.items():
                self.add(part, f"{path}.{name}")
        else:
            self._object(value, path)

    def _items(self, items: list[tuple[Any, Any]], kind: str, path: str) -> None:
        if len(items) > _MOST_ITEMS:
            parts = (self._fold(list(item), path, self._met) for item in items)
            self.found.facts[path] = _digest(kind + "".join(parts))
            return
        self.found.facts[path] = f"{kind} of {len(items)}"
        for number, (key, item) in enumerate(items):
            if type(key) not in _SCALARS:
                self.add(key, f"{path}.keys[{number}]")
            self.add(item, f"{path}[{key if type(key) in _SCALARS else number!r}]")

    def _fold(self, value: Any, path: str, met: dict[int, Any]) -> str:
        """One digest for `value`, whose parts get no path of their own."""
        walk = _Walk(self._leave_out, self._by_type, met)
        walk.add(value, path)
        self.found.unseen.update(walk.found.unseen)
        self.found.by_type |= walk.found.by_type
        self.found.texts.setdefault(path, []).extend(itertools.chain(*walk.found.texts.values()))
        return walk.found.digest

    def _array(self, value: Any, path: str) -> None:
        about = f"{value.dtype} {tuple(value.shape)}"
        whole = value
        while isinstance(getattr(whole, "base", None), np.ndarray):
            whole = whole.base
        if isinstance(whole, np.memmap) and whole.filename:  # It may be far larger than memory.
            start = whole.offset + value.ctypes.data - whole.ctypes.data
            self._add([os.fspath(whole.filename), about, start, value.strides], path)
        elif isinstance(value, torch.Tensor):
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            self.found.facts[path] = f"{_digest(bytes_of(dense))} {about}"
        elif value.dtype.hasobject or value.dtype.kind == "U":
            self._add([about, value.tolist()], path)
        else:
            self.found.facts[path] = f"{_digest(bytes_of(value))} {about}"

    def _function(self, function: Any, path: str) -> None:
        code, enclosed = function.__code__, bytecode.enclosed(function)
        if libraries.is_installed(function):  # A decorator, which may enclose a user's function.
            self.found.facts[path] = function.__qualname__
            for name, value in enclosed.items():
                self.add(value, f"{path}.{name}")
            return
        self.found.facts[path] = _digest(bytecode.listing(code))
        self.found.texts[path] = texts = bytecode.texts(code)
        if "__file__" in code.co_names:  # It may name files that lie beside its own.
            folder = os.path.dirname(function.__globals__.get("__file__", ""))
            texts += [os.path.join(folder, text) for text in texts if text.strip("./")]
        used = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
        used = {f"<{name}>": value for name, value in used.items() if value}
        for is_global, name, steps in bytecode.reads(code):
            scope = function.__globals__ if is_global else enclosed
            if name in scope and name not in ("__name__", "__file__"):
                used.update([bytecode.narrowed(name, scope[name], steps)])
        for name, taken in bytecode.imports(code, function.__globals__.get("__package__")):
            top = name.partition(".")[0]
            if library := libraries.library_of(name):
                self.found.facts[f"{path}.{top}"] = library
            else:
                with contextlib.suppress(ModuleNotFoundError):  # The function may allow for that.
                    module = importlib.__import__(name, fromlist=taken or ("__name__",))
                    parts = {f"{name}.{one}": getattr(module, one) for one in taken}
                    used.update(parts or {name: module})
        for name, value in used.items():
            self.add(value, f"{path}.{name}")

    def _object(self, value: Any, path: str) -> None:
        """By what it would give `copy` or `pickle`, which also reaches the state of C types."""
        self.add(type(value), path)
        registered = copyreg.dispatch_table.get(type(value))
        reduced: Any = registered(value) if registered else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # A global's name.
            self.add(reduced, f"{path}.name")
            return
        padded: Any = (*reduced, None, None, None)
        _, arguments, state, items, pairs = padded[:5]
        if arguments := tuple(one for one in arguments if one is not type(value)):
            self.add(arguments, f"{path}.arguments")
        if items := list(items or ()) or dict(pairs or ()):
            self.add(items, f"{path}.items")
        has_slots = type(state) is tuple and len(state) == 2 and hasattr(value, "__slots__")
        for part in state if has_slots else [state]:
            if type(part) is dict and all(type(name) is str for name in part):
                for name in sorted(part):
                    if not self._leave_out(value, name):
                        self.add(part[name], f"{path}.{name.lstrip('_')}")
            elif part is not None:
                self.add(part, f"{path}.state")
