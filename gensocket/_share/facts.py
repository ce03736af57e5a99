"""Telling whether two runs hold the same data."""

import argparse
import contextlib
import itertools
import os
import random
import re
import types
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import UsageError
from gensocket._share import history
from gensocket._share.claims import Claim, is_held
from gensocket._source.describe import Description, describe
from gensocket._source.epochs import has_set_epoch, wrapped_parts
from gensocket._source.libraries import library_of

_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_ARGUMENTS = (argparse.Namespace, types.SimpleNamespace)
_READS_ALL = {"vars", "__dict__", "getattr"}
# What a DataLoader, Lightning and Hugging Face datasets note about an object.
_NOTES = ("_iterator", "_fingerprint", "__dataset", "__sampler")
_OWN_STREAM = ("batch_size", "num_workers", "drop_last")
_PLACE = re.compile(r"(root|dir|folder|path|file)[^.]*$")
_WHERE = "the place of"
_SHOWN = 4


def look(
    value: Any, name: str, *, draws: bool = False, without: Any = None, skim: bool = False
) -> Description:
    """The facts about `value`. Only with `draws` do the states of its generators count.

    Of the command-line arguments that it holds, only those that its code names count.
    """
    held: dict[int, bool] = {}
    """By such a namespace's id: whether only a user's code has it."""
    named: set[str] | None = None

    def leave_out(owner: Any, attribute: str) -> bool:
        if named is not None and held.get(id(owner)):
            return attribute not in named
        part = getattr(owner, "__dict__", {}).get(attribute)
        # A data module's method brings its trainer along, and so the model and the optimizer.
        is_trainer = type(part).__name__ == "Trainer" and library_of(type(part).__module__)
        if is_trainer or (part is without and part is not None):
            return True
        if type(part) in _ARGUMENTS:
            held[id(part)] = held.get(id(part), True) and not library_of(type(owner).__module__)
        is_epoch = attribute in _EPOCH_NAMES and has_set_epoch(owner)
        return is_epoch or attribute in _NOTES or attribute.startswith("__pl_")

    by_type = () if draws else _GENERATORS
    found = describe(value, name, leave_out, by_type=by_type, quick="skim" if skim else True)
    if any(held.values()) and not found.names & _READS_ALL:
        named = found.names.union(*found.texts.values())
        found = describe(value, name, leave_out, by_type=by_type, quick="skim" if skim else True)
    for path, texts in found.texts.items():
        for text in texts[:_SHOWN]:
            is_place = _PLACE.search(path) or ("/" in text and text.strip("./"))
            if is_place and not os.path.isabs(text) and len(text) < 4096 and os.path.exists(text):
                found.facts[f"{_WHERE} {text!r}"] = repr(os.path.realpath(text))
    return found


def epochs(value: Any) -> list[int | None]:
    """For each part of `value` that has `set_epoch`: what it was last told, if that shows."""
    found = []
    for part in filter(has_set_epoch, wrapped_parts(value, set())):
        told: list[Any] = [getattr(part, "__dict__", {}).get(name) for name in _EPOCH_NAMES]
        found.append(next((int(one) for one in told if hasattr(one, "__index__")), None))
    return found


def merged(*parts: Description) -> Description:
    whole = Description()
    for part in parts:
        whole.facts |= part.facts
        whole.texts |= part.texts
        whole.names |= part.names
        whole.by_type |= part.by_type
    return whole


def mentions_cuda(found: Description) -> bool:
    texts = itertools.chain(*found.texts.values())
    return "cuda" in found.names or any(t == "cuda" or t.startswith("cuda:") for t in texts)


def admit(name: str, rank: int, found: Description) -> contextlib.ExitStack:
    """Join the runs on `name` until the result is closed, or raise if they hold other data.

    A run that goes on to other data, as to its next fold, keeps the name under the facts that it
    came with. So the same script is let in at any stage, and an edited one is not.
    """
    ours = {path: fact for path, fact in found.facts.items() if not _may_differ(path)}
    past, present = history.of(name), f"{name}.{rank}.{Description(ours).digest[:12]}.data"
    with contextlib.ExitStack() as held:
        claim = Claim(f"{name}.{rank}.data", {"facts": past.facts or ours})
        held.enter_context(contextlib.closing(claim))
        theirs = claim.terms["facts"]
        if theirs != past.facts and not is_held(present):
            _check_same(name, ours, theirs)
        past.facts = theirs
        held.enter_context(contextlib.closing(Claim(present, {})))
        return held.pop_all()


def _check_same(name: str, ours: dict[str, str], theirs: dict[str, str]) -> None:
    # Loading may have made a folder that was not there when the first run looked.
    places = {path: fact for path, fact in (ours | theirs).items() if path.startswith(_WHERE)}
    if differences := Description(places | ours).differences(places | theirs):
        more = f"; and {len(differences) - _SHOWN} more" if len(differences) > _SHOWN else ""
        raise UsageError(
            f"Other runs share other data under the name {name!r}. In this run, "
            f"{'; '.join(differences[:_SHOWN])}{more}. Give this loader another name, or wait "
            "until those runs have ended."
        )


def _may_differ(path: str) -> bool:
    """Whether a run that differs here gets a stream of its own, rather than an error."""
    last = path.rpartition(".")[2]
    return last in _OWN_STREAM or (last == "seed" and "sampler." in path)
