"""One part of a pipeline or of another repository, fetched without the rest."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from gensocket.kit import OwnGenerators, UsageError, require
from gensocket.producers._models import hub

_TOP = [hub.INDEX, "config.json"]


class Repository:
    """A folder or a hub name."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._folder = name, Path(name).expanduser()
        self.commit: str | None = None
        if not self._folder.is_dir():
            self._folder = hub.fetch(name, revision, lambda at: bool(_top(at)), lambda _: _TOP)
            self.commit = self._folder.name
        top = _top(self._folder)
        self.is_pipeline = top is not None and top.name == hub.INDEX
        self.config = self.read(top) if top else {}

    @property
    def parts(self) -> list[str]:
        """A pipeline's components."""
        items = self.config.items() if self.is_pipeline else ()
        return [name for name, kind in items if isinstance(kind, list) and any(kind)]

    def read(self, file: Path) -> dict[str, Any]:
        with hub.explained(self.name, f"the {file.name} of", "text"):
            return dict(json.loads(file.read_bytes()))

    def folder(self, part: str, *beside: str) -> Path:
        """The repository's folder, with the model in `part` and the small files of `beside`."""

        def is_whole(folder: Path) -> bool:
            weights = _weights(self._files(part), part)
            shards = re.search(r"-of-(\d+)", "".join(weights))
            has_weights = len(weights) >= (int(shards[1]) if shards else 1)
            has_rest = config.is_file() and all(map(self._files, beside))
            # Only the hub knows whether a cached variant is all that there is.
            return has_weights and has_rest and not self.variant(part)

        config = self._folder / part / "config.json"
        if self.commit:
            small = [Path(one, kind).as_posix() for one in (part, *beside) for kind in hub.SMALL]
            hub.fetch(self.name, self.commit, is_whole, lambda _: small)
            # The weights come last, so that they show that the rest is there.
            hub.fetch(self.name, self.commit, is_whole, lambda files: _weights(files, part))
        if not config.is_file():
            choices = (
                f" Set subfolder to one of {self.parts}." if self.parts else " Check subfolder."
            )
            raise UsageError(f"{self.name!r} has no model in {part}/.{choices}")
        return self._folder

    def variant(self, part: str) -> str | None:
        """`fp16` or the like, if the part has no plain weights."""
        matches = map(hub.WEIGHTS.fullmatch, _weights(self._files(part), part))
        return next((match["variant"] for match in matches if match), None)

    def diffusers_model(self, part: str, kind: str, dtype: torch.dtype) -> Any:
        diffusers = require("diffusers", "text")
        with hub.explained(self.name, f"the {kind} of", "text"), OwnGenerators(0):
            model, report = getattr(diffusers, kind).from_pretrained(
                self.folder(part) / part,
                torch_dtype=dtype,
                variant=self.variant(part),
                low_cpu_mem_usage=diffusers.utils.is_accelerate_available(),
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise UsageError(
                f"{self.name!r} has no weights for {missing[:3]}. Copy it again, whole."
            )
        return model

    def _files(self, part: str) -> list[str]:
        return [Path(part, file.name).as_posix() for file in (self._folder / part).glob("*")]


def _top(folder: Path) -> Path | None:
    return next((folder / name for name in _TOP if (folder / name).is_file()), None)


def _weights(files: Iterable[str], part: str) -> list[str]:
    """One set of weights: the plain ones before a variant, and safetensors before pickles."""
    sets: dict[tuple[str, bool], list[str]] = {}
    for match in map(hub.WEIGHTS.fullmatch, sorted(files)):
        if match and Path(match["part"] or "") == Path(part):
            sets.setdefault((match["variant"] or "", match["format"] == "bin"), []).append(match[0])
    return sets[min(sets)] if sets else []
