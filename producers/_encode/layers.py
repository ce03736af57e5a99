"""Keeping the outputs of a model's modules, and stopping it once nothing more is wanted."""

import collections
import contextlib
import difflib
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from gensocket.kit import UsageError
from gensocket.producers._encode.request import Fields, Request


class _Stop(BaseException):
    """Not an `Exception`, which the model might catch."""


class Layers:
    """`name` is a module's only call in a pass, and `name:2` the second of several."""

    def __init__(self, model: Any, request: Request) -> None:
        self._stops = request.output is None
        self._modules: dict[str, tuple[nn.Module, int | None]] = {}
        if request.layers and not isinstance(model, nn.Module):
            raise UsageError(
                "layers needs a torch module as the model. Let a function return a dict."
            )
        known = dict(model.named_modules(remove_duplicate=False)) if request.layers else {}
        known.pop("", None)
        # transformers wraps a timm model, whose own names are those that people know.
        known |= {name.removeprefix("timm_model."): one for name, one in known.items()}
        for name in request.layers:
            path, _, number = name.rpartition(":")
            is_numbered = name not in known and number.isdecimal() and int(number) > 0
            path = path if is_numbered else name
            if path not in known:
                raise UsageError(
                    f"{type(model).__name__} has no module {path!r}. Set layers to names such as "
                    f"{_near(path, list(known))}."
                )
            self._modules[name] = known[path], int(number) if is_numbered else None

    def run(self, call: Callable[[], Any], until: nn.Module | None = None) -> tuple[Any, Fields]:
        """What `call` returns, or else the input of `until`, and the layers' outputs.

        With no `output`, the first is `None`, and the model stops after the last layer.
        """
        found: Fields = {}
        calls: collections.Counter[str] = collections.Counter()
        thread, result = threading.get_ident(), None

        def keep(name: str, number: int | None, module: Any, given: Any, output: Any) -> None:
            if threading.get_ident() != thread:  # A trainer may be running the same module.
                return
            calls[name] += 1
            if number is None and calls[name] > 1:
                raise UsageError(
                    f"The module {name!r} runs more than once in a pass. In layers, say which "
                    f"call: '{name}:1', '{name}:2' and so on."
                )
            if calls[name] == (number or 1):
                # A copy, because a later step may change it in place.
                found[name] = _first_tensor(name, output).clone()
                if self._stops and len(found) == len(self._modules):
                    raise _Stop(None)

        def stop(module: Any, given: tuple[Any, ...]) -> None:
            if threading.get_ident() == thread:
                raise _Stop(given[0])

        with contextlib.ExitStack() as hooks:
            for name, (module, number) in self._modules.items():
                hooks.enter_context(module.register_forward_hook(partial(keep, name, number)))
            if until is not None:
                hooks.enter_context(until.register_forward_pre_hook(stop))
            try:
                result = call()
            except _Stop as stopped:
                result = stopped.args[0]
        if missing := [name for name in self._modules if name not in found]:
            raise UsageError(
                f"The model did not run {missing[0]!r} for these inputs and this output. In "
                "layers, name a module that it calls, such as an item of a list and not the list."
            )
        return result, {name: found[name] for name in self._modules}


def _first_tensor(name: str, output: Any) -> torch.Tensor:
    while isinstance(output, tuple | list | Mapping) and len(output):
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    if not isinstance(output, torch.Tensor):
        raise UsageError(
            f"The module {name!r} gives a {type(output).__name__}, not a tensor. Change layers."
        )
    return output


def _near(name: str, known: list[str]) -> list[str]:
    same_end = [one for one in known if one.endswith(f".{name}") or name.endswith(f".{one}")]
    close = difflib.get_close_matches(name, known, 5, cutoff=0.4)
    return list(dict.fromkeys([*same_end, *close]))[:6] or known[:6]
