"""All that decides a source's samples: its code and settings, its files, and its models."""

import contextlib
import functools
import glob
import hashlib
import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from gensocket.kit import Description, Stage, UsageError, chain, describe
from gensocket.producer import Producer
from gensocket.producers._cache.store import SUFFIX, other_facts
from gensocket.producers._models import hub
from gensocket.producers.encode import Encode

GENERATORS = {"Diffusion", "ClassDiffusion", "TextToImage", "LanguageModel", "Shapes"}
"""Their sample i follows from the seed, the split and i, whatever their size."""
FOLDERS = {"ImageFolder", "AudioFolder", "VideoFolder"}
STEADY = GENERATORS | FOLDERS | {"Text", "Playback"}
_LIBRARIES = "gensocket torch numpy diffusers transformers timm pillow av soundfile soxr"

# Attributes of producers and DataLoaders, without any leading underscore.
_SPEED = {
    *("num_workers", "prefetch_factor", "persistent_workers", "timeout"),
    *("pin_memory", "pin_memory_device", "DataLoader__multiprocessing_context", "iterator"),
    *("compile", "graphs", "cache_gb", "cache_folder", "cache_bytes", "parallel"),
}
_ORDER = {"batch_size", "shuffle", "drop_last"}
_OWN_ORDER = {"wants_shuffle", "sampler", "batch_sampler", "generator"}
_WORDS = re.compile(r"\.(split|classes|prompts|field|key|output|pixels)$")
# Settings that change the samples, and that no source had in the time of format 1.
_NEWER = re.compile(r"\.(views=\d+|serves_noise=True)$")
_PLACES = re.compile(r"(root|dir|directory|path|folder|model)\W*$", re.IGNORECASE)


def built_in(producer: Any) -> str | None:
    """Its class's name, if that is one of ours and not a subclass, which may do anything."""
    kind = type(producer)
    return kind.__name__ if kind.__module__.startswith("gensocket.producers.") else None


def line_of(producer: Producer) -> list[Producer]:
    """The producer, and those under it whose sample i is its sample i."""
    return [producer, *(line_of(producer.source) if isinstance(producer, Stage) else ())]


class Key:
    """Made before the source's `setup`, while its attributes are still its arguments."""

    def __init__(self, source: Producer, device: torch.device, seed: int, version: Any) -> None:
        parts, line = list(chain(source)), line_of(source)
        # Under a mix, a source's order decides which of its samples is the mix's sample i.
        unordered = {id(one) for part in line for one in (part, getattr(part, "given", part))}
        models = [part._model for part in parts if isinstance(part, Encode)]
        modules = [one.modules() for one in models if isinstance(one, torch.nn.Module)]
        in_eval = {id(module) for found in modules for module in found}
        order: list[Any] = []

        def leave_out(owner: Any, attribute: str) -> bool:
            name = attribute.lstrip("_")
            if not isinstance(owner, Producer | DataLoader):
                return name == "training" and id(owner) in in_eval
            if name == "rows_are_samples":  # It changes no sample.
                return True
            is_ours = type(owner).__module__.startswith(("gensocket.", "torch."))
            is_order = name in _ORDER or (is_ours and name in _OWN_ORDER)
            is_order |= name == "size" and built_in(owner) in GENERATORS
            if is_order and id(owner) in unordered:
                value = getattr(owner, attribute)
                order.append((name, value if isinstance(value, int | None) else type(value)))
                return True
            return name in _SPEED and (is_ours or name == "num_workers")

        self._inside = found = describe(source, "source", leave_out)
        if found.unseen and version is None:
            named = ", ".join(f"{path} ({kind})" for path, kind in list(found.unseen.items())[:3])
            raise UsageError(
                f"The cache cannot look into {named}, so it would not notice a change there. Set "
                "version=1, and give it a new value whenever that changes the samples."
            )
        found.facts |= {"seed": str(seed), "device": device.type, "version": str(version)}
        self.order = describe(repr(order), "order").digest
        """Stands for the options that group and order the samples, which are not in the key."""
        self.told_epoch = next((path for path in found.facts if path.endswith(".set_epoch")), None)
        self.has_own_code = not all(map(_is_all_ours, parts))
        """Whether a user's code runs, which may read what no key can see."""
        self.stamp = ""
        """Set by `now`. It changes with releases, and when a file is replaced or only copied."""

    def now(self) -> Description:
        """The facts, with the files and revisions as they are at this moment."""
        facts = dict(self._inside.facts)
        known: dict[str, bytes] = {}
        stamp = hashlib.sha256(repr(list(map(_release, _LIBRARIES.split()))).encode())
        for path, texts in self._inside.texts.items():
            names = sorted({text for text in texts if len(text) < 4096 and text.isprintable()})
            # "." and "/" are far more often separators than folders.
            names = [name for name in names if name.strip("./~*") or _PLACES.search(path)]
            if _WORDS.search(path):  # split="train" does not mean the folder ./train.
                names = [name for name in names if not name.isidentifier()]
            known |= {name: _state(name, stamp) for name in names if name not in known}
            if states := b"".join(known[name] for name in names):
                facts[f"{path} (its files)"] = "#" + hashlib.sha256(states).hexdigest()[:32]
            revisions = self._inside.texts.get(path.rpartition(".")[0] + ".revision") or ["main"]
            if not path.endswith(".model"):  # The revision may be another's, as with a LoRA.
                revisions = [*revisions, "main"]
            for name in names if len(names) < 100 else ():
                found = (hub.cached_commits(name, revision) for revision in revisions)
                if commits := next(filter(None, found), None):
                    facts[f"{path} (revision of {name})"] = commits
        self.stamp = stamp.hexdigest()
        return Description(facts)


def file_for(facts: Description, folder: str) -> Path:
    """The source's file. One of format 1 is named by the attributes that our classes had then."""
    own = Path(folder, facts.digest + SUFFIX)
    is_newer = any(_NEWER.search(f"{path}={fact}") for path, fact in facts.facts.items())
    for file, old in ({} if own.exists() or is_newer else other_facts(own, version=1)).items():
        if _shared(old, facts.facts) == _shared(facts.facts, old):
            return file
    return own


def _shared(facts: dict[str, str], other: dict[str, str]) -> dict[str, str]:
    """`facts` without the attributes of our own objects that `other` lacks, and all under them."""
    ours = {path for path, fact in facts.items() if fact.endswith(" (gensocket)")}
    names = (path.rpartition(".") for path in facts.keys() - other.keys())
    lacking = [
        f"{owner}.{name}" for owner, _, name in names if owner in ours and name.isidentifier()
    ]
    under = tuple(path + mark for path in lacking for mark in ".[ ")
    return {path: fact for path, fact in facts.items() if not f"{path} ".startswith(under)}


def _is_all_ours(part: Producer) -> bool:
    if built_in(part) in ("Encode", "Latents"):
        return isinstance(vars(part)["_model"], str | os.PathLike)
    if built_in(part) == "Chat":  # What a server runs can change unseen.
        return vars(part)["_url"] is None
    return built_in(part) in STEADY | {"Mix", "Cache"}


@functools.cache
def _release(library: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(library)
    return None


def _state(name: str, stamp: Any) -> bytes:
    """A digest of the names, sizes and times of the files that `name` means. Empty for none."""
    digest, count = hashlib.sha256(), 0
    for file, status in files_named(name):
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
        stamp.update(b"%d %d " % (status.st_ino, status.st_ctime_ns))
        count += 1
    return digest.digest() if count else b""


def files_named(name: str) -> Iterator[tuple[str, os.stat_result]]:
    """The files of a path, a folder or a `*` pattern, without hidden ones and caches."""
    name = os.path.expanduser(name)
    is_pattern = "*" in name and "." in os.path.basename(name) and not name.startswith("/*")
    if is_pattern or os.path.exists(name):
        for top in sorted(glob.glob(name, recursive=True)) if is_pattern else [name]:
            for file in _files(top, set()):
                with contextlib.suppress(OSError):
                    yield file, os.stat(file)


def _files(path: str, above: set[str]) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in above:
        with contextlib.suppress(OSError):
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if entry.name.startswith((".", "__pycache__")) or SUFFIX in entry.name:
                    continue
                if entry.is_file(follow_symlinks=False):
                    yield entry.path
                else:
                    yield from _files(entry.path, above | {real})
