"""One part of a pipeline or of another repository, fetched without the rest."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from gensocket.kit import OwnGenerators, UsageError, require
from gensocket.producers._models import hub

_TOP = (hub.INDEX, "config.json")
_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:-\d+-of-\d+)?"
    r"(?:\.(?P<variant>\w+))?(?:-\d+-of-\d+)?\.(?P<format>safetensors|bin)"
)
_SMALL = (".json", ".txt", ".model", ".jinja")


class Repository:
    """A folder or a hub name. The cache comes first, so a second run needs no network."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        self._folder: Path | None = Path(name).expanduser()
        self._is_local = self._folder.is_dir()
        if not self._is_local:
            self._folder = self._snapshot()
        files = [self._folder / one for one in _TOP] if self._folder else []
        top = next((file for file in files if file.is_file()), None)
        self.is_pipeline = top is not None and top.name == hub.INDEX
        self.config = self.read(top) if top else {}

    @property
    def commit(self) -> str | None:
        return None if self._is_local or self._folder is None else self._folder.name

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
        is_whole = self._is_local or (
            _is_whole(_weights(self._names(part)))
            and all(self._names(other) for other in beside)
            and "config.json" in self._names(part)
        )
        if not is_whole:
            files = sorted(map(Path, hub.list_files(self.name, self.commit or self._revision)))
            places = [Path(one) for one in (part, *beside)]
            wanted = [file for file in files if file.parent in places and file.suffix in _SMALL]
            names = [file.name for file in files if file.parent == places[0]]
            # The weights come last, so that they show that the rest is there.
            for file in (*wanted, *(places[0] / name for name in _weights(names))):
                self._folder = self._download(file)
        if self._folder is None or "config.json" not in self._names(part):
            choices = (
                f" Set subfolder to one of {self.parts}." if self.parts else " Check subfolder."
            )
            raise UsageError(f"{self.name!r} has no model in {part}/.{choices}")
        return self._folder

    def variant(self, part: str) -> str | None:
        """`fp16` or the like, if the part has no plain weights."""
        matches = map(_WEIGHTS.fullmatch, _weights(self._names(part)))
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

    def _names(self, part: str) -> list[str]:
        return [file.name for file in (self._folder / part).glob("*")] if self._folder else []

    def _snapshot(self) -> Path | None:
        for file in _TOP:
            try:
                if found := hub.cached(self.name, file, self._revision):
                    return found.parent
            except ValueError:  # Not a hub name, which asking the hub will report.
                break
        self._folder, files = None, hub.list_files(self.name, self._revision)
        return next((self._download(Path(file)) for file in _TOP if file in files), None)

    def _download(self, file: Path) -> Path:
        from huggingface_hub import hf_hub_download

        revision = self.commit or self._revision
        with hub.downloading(f"{self.name}/{file}"):
            path = hf_hub_download(self.name, file.as_posix(), revision=revision)
        return Path(path).parents[len(file.parts) - 1]


def _weights(names: list[str]) -> list[str]:
    """One set of weights: the plain ones before a variant, and safetensors before pickles."""
    sets: dict[tuple[str, bool], list[str]] = {}
    for match in filter(None, map(_WEIGHTS.fullmatch, sorted(names))):
        sets.setdefault((match["variant"] or "", match["format"] == "bin"), []).append(match[0])
    return sets[min(sets)] if sets else []


def _is_whole(weights: list[str]) -> bool:
    shards = re.search(r"-of-(\d+)", "".join(weights))
    return len(weights) >= (int(shards[1]) if shards else 1)
