"""All that a dataset is at this moment, as one digest: its state, its code, and what that reads.

`describe` gives readable facts for a stored key. This is taken around every fetch, so it streams
through the C pickler, which also reaches the state of any object that can be copied.
"""

import contextlib
import copy
import copyreg
import functools
import hashlib
import io
import itertools
import math
import mmap
import multiprocessing.sharedctypes
import multiprocessing.synchronize
import os
import pickle
import sys
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gensocket._batch.tree import bytes_of
from gensocket._share.opened import stamp
from gensocket._source import bytecode, libraries
from gensocket._source.draws import GENERATORS, GLOBAL

_BULK_ITEMS, _BULK_BYTES, _CHUNK = 256, 2**16, 2**24
_LOCKS = (type(threading.Lock()), type(threading.RLock()), multiprocessing.synchronize.SemLock)
_NUMBERS = {type(None), bool, int, float}
_is_installed = functools.cache(libraries.is_installed_file)


class Fingerprint:
    """Long collections and large arrays are *bulk*. Unless `deep`, they keep the digests that
    `earlier` found while their length stays. With `seconds=0` they count by their length alone.

    Raises `TimeoutError` once it has taken `seconds`.
    """

    def __init__(
        self,
        value: Any,
        seconds: float = math.inf,
        earlier: "Fingerprint | None" = None,
        deep: bool = False,
    ) -> None:
        self.generators: dict[int, Any] = {id(one): one for one in GLOBAL}
        """Their states are left out."""
        self.unseen: list[str] = []
        """The types of what could not be looked into."""
        self.words: set[str] = set()
        """Its strings, and the names in its code."""
        self.volatile: list[Any] = []
        """Its values in memory that another process may write."""
        self.uncopied: dict[int, Any] = {}
        """Its bulk, and the objects that only stand for something outside."""
        self._bulk: dict[int, tuple[Any, bytes, list[Any]]] = {}
        self.is_edited: bool = bool(earlier and earlier.is_edited)
        """Whether bulk has been seen to change in place. From then on it is always digested."""
        self._known, self._deep = earlier._bulk if earlier else {}, deep or self.is_edited
        self._contents: list[tuple[Any, Any]] = []
        """Each container with a copy of it, or a long dict with its length."""
        self._deadline = time.thread_time() + seconds if seconds else None
        digest = _Digest(self._deadline)
        try:
            _Walker(digest, self).dump(value)
        except RecursionError:
            self.unseen.append("deeply nested object")
        digest.write(repr(_surroundings(self.words)).encode(errors="backslashreplace"))
        self.digest = digest.hash.digest()

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Meanwhile, what was looked at has the contents that it had then, apart from bulk."""
        now = [(live, copy.copy(live)) for live, _ in self._contents]
        self.undo()
        try:
            yield
        finally:
            _fill(now)

    def changes(self) -> bytes:
        """What has been put in its dicts and attributes since."""
        found: dict[int, Any] = {}
        for place, (live, then) in enumerate(self._contents):
            if type(then) is int:
                new = [*itertools.islice(reversed(live.items()), max(0, len(live) - then))][::-1]
            else:
                items = live.items() if type(live) is dict else ()
                new = [(key, one) for key, one in items if then.get(key, then) is not one]
            found |= {place: new} if new else {}
        return pickle.dumps(found, 5)

    def apply(self, changes: bytes) -> None:
        """Make the `changes` of an equal fingerprint."""
        for place, new in pickle.loads(changes).items():
            self._contents[place][0].update(new)

    def undo(self) -> None:
        _fill(self._contents)

    def _of_bulk(self, value: Any, size: int) -> Any:
        self.uncopied[id(value)] = value
        if self._deadline is None:
            return size
        known = self._bulk.get(id(value)) or self._known.get(id(value))
        is_as_long = known is not None and known[0][0] == size
        if not (known and is_as_long) or (self._deep and id(value) not in self._bulk):
            count, digest = len(self.generators), self._digest_whole(value)
            self.is_edited |= bool(known and is_as_long and known[1] != digest)
            known = (size, value), digest, list(self.generators.values())[count:]
        self._bulk[id(value)] = known
        self.generators |= {id(one): one for one in known[2]}
        return known[1]

    def _digest_whole(self, value: Any) -> bytes:
        digest = _Digest(self._deadline)
        if isinstance(value, torch.Tensor | np.ndarray) and value.dtype != object:
            digest.write(bytes_of(value))
            return digest.hash.digest()
        try:
            _PlainPickler(digest).dump(value)
        except (pickle.PicklingError, ValueError, RecursionError):
            _Reducer(digest := _Digest(self._deadline), self).dump(value)
        return digest.hash.digest()


class _Digest:
    def __init__(self, deadline: float | None) -> None:
        self.hash, self._deadline = hashlib.sha256(), deadline or math.inf

    def write(self, data: Any) -> None:
        for start in range(0, len(view := memoryview(data).cast("B")), _CHUNK):
            self.hash.update(view[start : start + _CHUNK])
            if time.thread_time() > self._deadline:
                raise TimeoutError


class _PlainPickler(pickle.Pickler):
    """For built-in types alone. With no memo it is several times as fast."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, 5)
        self.fast = True

    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError


class _Reducer(pickle.Pickler):
    """Pickles each object as the parts that count, which nothing could load."""

    def __init__(self, digest: _Digest, found: Fingerprint) -> None:
        super().__init__(digest, 5)
        self._found = found

    def _keep(self, live: Any) -> None:
        """Nothing inside bulk is kept."""

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        try:
            parts = self._parts(value)
        except TimeoutError:
            raise
        except Exception:  # An object may refuse to show its state with any error.
            self._found.unseen.append(type(value).__qualname__)
            parts = ()
        return str, (), (type(value).__qualname__, parts)  # As a state, they may lead back to it.

    def _parts(self, value: Any) -> Any:
        found = self._found
        if isinstance(value, GENERATORS):
            found.generators[id(value)] = value
            return list(found.generators).index(id(value))
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._array(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type | types.ModuleType):
            return _members(value)
        if isinstance(value, functools._lru_cache_wrapper):
            function = value.__wrapped__
            return function, _library(function.__module__) or value.cache_info().currsize
        if held := bytecode.wrapped(value):
            return [*held.values(), isinstance(value, functools.partial) and vars(value)]
        if isinstance(value, types.MappingProxyType | threading.local):
            return dict(getattr(value, "__dict__", value))
        if isinstance(value, (*_LOCKS, io.TextIOWrapper, io.BufferedReader, io.BufferedWriter)):
            found.uncopied[id(value)] = value
            file: Any = value
            reads = isinstance(value, io.IOBase) and not value.closed and value.readable()
            return (file.name, file.tell(), stamp(file.name)) if reads else ()
        if isinstance(value, multiprocessing.sharedctypes.SynchronizedBase):
            found.uncopied[id(value)] = value
            return value.get_obj()
        if hasattr(type(value), "from_buffer") and hasattr(value, "_b_base_"):  # Of ctypes.
            found.volatile.append(value)
            return bytes(value)
        if type(value).__name__ == "Pattern" and hasattr(value, "named_lists"):
            return value.pattern, value.flags, value.named_lists  # `regex` compiles in hash order.
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(parts, str):
            return parts, _library(getattr(value, "__module__", None))
        self._keep(getattr(value, "__dict__", {}))
        return [list(part) if isinstance(part, Iterator) else part for part in parts]

    def _array(self, value: Any) -> Any:
        found, owner = self._found, value
        while isinstance(getattr(owner, "base", None), np.ndarray | torch.Tensor):
            owner = owner.base
        is_tensor = isinstance(value, torch.Tensor)
        layout = value.stride() if is_tensor else value.strides
        about: Any = type(value), str(value.dtype), str((tuple(value.shape), layout))
        if isinstance(owner, np.memmap) and owner.filename and owner.mode != "c":
            found.uncopied[id(value)] = value  # It is a file, and may be far larger than memory.
            start = owner.offset + value.ctypes.data - owner.ctypes.data
            return about, str(owner.filename), stamp(owner.filename), start
        if not is_tensor and value.dtype.hasobject:
            return about, value.tolist()
        about += (getattr(value, "__dict__", None), str(getattr(value, "device", "")))
        is_shared = isinstance(getattr(owner, "base", None), memoryview | mmap.mmap)
        if is_shared or (isinstance(owner, torch.Tensor) and owner.is_cpu and owner.is_shared()):
            found.volatile.append(value)
            return about, found._deadline and found._digest_whole(value)
        if value.nbytes > _BULK_BYTES:
            return about, found._of_bulk(value, value.nbytes)
        data = bytes_of(value)
        self._keep(data if data.flags.writeable else [])
        return about, bytes(data)

    def _function(self, function: Any) -> Any:
        code, enclosed = function.__code__, bytecode.enclosed(function)
        module = function.__globals__.get("__name__")
        if str(module).startswith("gensocket.") or _is_installed(code.co_filename):
            # It may enclose a user's function.
            return module, _library(module), function.__qualname__, code.co_firstlineno, enclosed
        digest, words, reads, imports = _read(code, function.__globals__.get("__package__"))
        self._found.words |= words
        used = [function.__defaults__, function.__kwdefaults__, vars(function)]
        for is_global, name, steps in reads:
            scope = function.__globals__ if is_global else enclosed
            if name in scope and name != "__name__":
                used += bytecode.narrowed(name, scope[name], steps)[1], _set_in(scope[name], steps)
        self._keep(function.__globals__)
        for name, taken in imports:
            if not _library(name) and (imported := sys.modules.get(name)):
                used += [getattr(imported, one, None) for one in taken] or [imported]
        return digest, used


class _Walker(_Reducer):
    """Also sees built-in values, which it keeps from depending on their identity or hash."""

    def _keep(self, live: Any, length: int | None = None) -> None:
        if id(live) not in (kept := vars(self).setdefault("kept", set())):
            kept.add(id(live))
            self._found._contents.append((live, length or copy.copy(live)))

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _NUMBERS:
            return None
        if kind is str:
            if len(value) > _BULK_BYTES:
                return self._found._of_bulk(value, len(value))
            self._found.words.add(value)
            return value.encode(errors="surrogatepass") + b"."
        if kind in (set, frozenset):
            is_plain = all(type(item) is str or type(item) in _NUMBERS for item in value)
            return ["set", sorted(value, key=repr) if is_plain else list(value)]
        if kind in (list, tuple, dict, bytes, bytearray) and len(value) > _BULK_ITEMS:
            if kind is dict:
                self._keep(value, len(value))
            # The first items show where relative paths lead.
            count = 0 if id(value) in self._found.uncopied else 2
            some = list(itertools.islice(value.values() if kind is dict else value, count))
            return [self._found._of_bulk(value, len(value)), some]
        is_column = str(kind.__module__).startswith(("pandas", "pyarrow"))
        if is_column or (kind is np.ndarray and value.dtype == object):  # Pickling copies them.
            size = getattr(value, "nbytes", 0)
            return self._found._of_bulk(value, size) if size > _BULK_BYTES else None
        if kind in (list, dict):
            self._keep(value)
        return None


def _set_in(value: Any, steps: bytecode.Steps) -> Any:
    """The setting or function that code takes from a library, which a script may have replaced."""
    for _, key in steps:
        if isinstance(value, types.ModuleType):
            value = vars(value).get(key)
            if type(value) in (*_NUMBERS, str, list, tuple, type, types.FunctionType):
                return value
    return None


def _members(value: Any) -> Any:
    is_class = isinstance(value, type)
    module = value.__module__ if is_class else value.__name__
    name = value.__qualname__ if is_class else module
    if library := _library(module):
        return module, name, library
    return name, getattr(value, "__bases__", ()), bytecode.members(value)


@functools.cache
def _read(code: types.CodeType, package: str | None) -> tuple[bytes, set[str], Any, Any]:
    digest = hashlib.sha256(bytecode.listing(code).encode(errors="backslashreplace")).digest()
    words = bytecode.names(code).union(bytecode.texts(code))
    reads = list(dict.fromkeys(bytecode.reads(code)))
    return digest, words, reads, list(bytecode.imports(code, package))


@functools.cache
def _library(module: str | None) -> str | None:
    """Where and when its package was installed, which is quicker to find than its release."""
    top = (module or "builtins").partition(".")[0]
    if top in sys.builtin_module_names or top.startswith(("gensocket", "_cython_", "pybind11_")):
        return sys.version
    loaded = vars(sys.modules[top]) if top in sys.modules else {}
    file = loaded.get("__file__") or next(iter(loaded.get("__path__", ())), "")
    return f"{file} {os.path.getmtime(file)}" if _is_installed(file) else None


def _surroundings(words: set[str]) -> list[Any]:
    """The environment that it names, where its relative paths lead, and what decoders obey."""
    from PIL import Image, ImageFile

    named = sorted(words.intersection(os.environ) - {"_"})  # The shell sets that to each command.
    variables = {name: os.environ[name] for name in named}
    tops = {word.partition("/")[0] for word in words if len(word) < 4096}
    here = sorted(os.path.realpath(top) for top in tops if os.path.lexists(top))
    images = [ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS]
    numbers = [np.geterr(), str(torch.get_default_dtype()), str(torch.get_default_device())]
    return [variables, here, images, numbers, "argv" in words and sys.argv]


def _fill(contents: list[tuple[Any, Any]]) -> None:
    for live, then in contents:
        if type(then) is int:
            while len(live) > then:
                live.popitem()
        elif isinstance(live, dict):
            for key in live.keys() - then.keys():
                del live[key]
            live.update(then)
        else:
            live[:] = then
