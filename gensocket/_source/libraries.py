"""Telling installed code, which counts by its name and release, from a user's own."""

import functools
import importlib.metadata
import importlib.util
import sys
import sysconfig
import types
from typing import Any


def is_installed(function: Any) -> bool:
    # `functools.wraps` copies a function's module and name, but not its globals.
    module = function.__globals__.get("__name__") or ""
    return module.startswith("gensocket.") or is_installed_file(function.__code__.co_filename)


def library_name(value: Any) -> str | None:
    """What a library's module, class or function is called. `None` for what must be looked into."""
    if isinstance(value, types.ModuleType):
        return library_of(value.__name__)
    if isinstance(value, types.FunctionType):
        if value.__closure__ or not is_installed(value):
            return None
        line = value.__code__.co_firstlineno if value.__name__ == "<lambda>" else ""
        module = value.__globals__.get("__name__")
        return f"{module}.{value.__qualname__}{line} ({library_of(module)})"
    if isinstance(value, types.BuiltinFunctionType):
        if not isinstance(value.__self__, types.ModuleType | type | None):
            return None
    elif not (isinstance(value, type) or "_cython_" in str(type(value).__module__)):
        return None  # In Cython 3.1.0 that is a descriptor, which names its module.
    library = library_of(value.__module__)
    return library and f"{value.__module__}.{value.__qualname__} ({library})"


def is_installed_file(file: str) -> bool:
    """Whether the file is Python's or an installed package's, which no one edits."""
    inside = "/site-packages/" in file or "/dist-packages/" in file
    return inside or file.startswith((sysconfig.get_path("stdlib") + "/", "<frozen "))


def library_of(module: str | None) -> str | None:
    """The name and release of the library that has this module, or `None` for a user's own."""
    top = (module or "builtins").partition(".")[0]
    if top == "gensocket":
        return top
    if top.startswith(("_cython_", "pybind11_")):  # The base types of compiled extensions.
        return "compiled"
    if top == "__main__":
        return None
    if top in sys.modules:
        loaded = vars(sys.modules[top])
        file = loaded.get("__file__") or next(iter(loaded.get("__path__", ())), None)
    else:
        file = getattr(importlib.util.find_spec(top), "origin", None)
    if file in (None, "built-in", "frozen"):
        return "python" if top in sys.stdlib_module_names else None
    if not is_installed_file(file):
        return None
    return "python" if top in sys.stdlib_module_names else f"{top} {_release(top)}".strip()


@functools.cache
def _release(top: str) -> str:
    try:
        release = importlib.metadata.version(top)
    except importlib.metadata.PackageNotFoundError:  # It is installed under another name.
        names = _distributions().get(top, ())
        release = " ".join(sorted(map(importlib.metadata.version, names)))
    return release.partition("+")[0]


_distributions = functools.cache(importlib.metadata.packages_distributions)
