"""Whether the configs of two sources are known to give some of the same samples."""

import filecmp
import os
import re
from pathlib import Path
from typing import Any

from hydra.utils import to_absolute_path

from gensocket._train.settings import Config
from gensocket.producers._cache.key import files_named
from gensocket.producers._diffusion.prompts import read_prompts
from gensocket.producers._language.chats import messages_of

PROMPTS = ("prompts", "prompt_file")
_Files = dict[str, os.stat_result]

_PLACE = re.compile(r"(root|dir|directory|folder|path|file)s?$")
NEUTRAL = re.compile(
    r"batch|shuffle|drop_last|workers|pin_memory|prefetch|endless|on_error|cache|download|augment"
    r"|transform|collate|resolution|min_area|pixels|dtype|size$|length$"
)
"""Options that change how samples are served, or how many from the first on, and not which."""
_SLICE = re.compile(r"(.*)\[(-?\d+%?)?:(-?\d+%?)?\]")
_ROWS = 10**12
_MOST_COMPARED = 500


def is_ours(config: Config) -> bool:
    return config.get("_target_", "").startswith("gensocket.producers.")


def shared(one: Config, other: Config, by_place: bool = False) -> str | None:
    """What both would serve, in words. With `by_place`, only paths and splits set them apart."""
    if all(config.get("_target_", "").endswith(".chat.Chat") for config in (one, other)):
        both = sorted(_prompts(one) & _prompts(other))
        return f"{len(both):,} of the held-out prompts, such as {both[0]!r:.80}" if both else None
    ours, theirs = _choices(one, by_place), _choices(other, by_place)
    split = ours.pop("split")
    if not _splits_meet(split, theirs.pop("split")) or ours.keys() != theirs.keys():
        return None
    found = f"split={split}" if "split" in one else "the very data that it would be scored on"
    for key, value in ours.items():
        if value != theirs[key]:
            if not _PLACE.search(key):
                return None
            if not (both := _in_both(_files(value), _files(theirs[key]))):
                return None
            found = f"at least {len(both):,} of the held-out files, such as {both[0]!r}"
    return found


def _prompts(chat: Config) -> set[str]:
    """What users ask, whatever its case and spacing, and whatever system message comes first."""
    given = [chat["prompts"]] if isinstance(chat.get("prompts"), str) else chat.get("prompts") or []
    if (file := chat.get("prompt_file")) is not None:
        path = Path(to_absolute_path(os.path.expanduser(str(file))))
        rows = read_prompts(path, chat.get("prompt_field"), chat.get("encoding", "utf-8"), True)
        given = [prompt for _, prompt, _ in rows]
    chats = (messages_of(prompt, None, "A prompt") for prompt in given)
    asked = (" ".join(one["content"] for one in said if one["role"] == "user") for said in chats)
    return {" ".join(text.casefold().split()) for text in asked}


def _choices(config: Config, by_place: bool) -> Config:
    """The options that say which samples these are."""
    choices = {"split": "train", **config}
    if isinstance(config.get("dataset"), dict):
        choices |= {f"dataset.{key}": value for key, value in choices.pop("dataset").items()}
        if (is_train := choices.pop("dataset.train", None)) is not None:
            choices["split"] = "train" if is_train else "test"
        choices["split"] = choices.pop("dataset.split", choices["split"])
    elif is_ours(config):
        if not (place := config.get("root") or config.get("path")):
            return {"_target_": config["_target_"], "split": choices["split"]}
        folders = config.get("classes") or [""]
        return {"paths": [os.path.join(str(place), str(one)) for one in folders], "split": ""}
    keys = [key for key in choices if not by_place or key == "split" or _PLACE.search(key)]
    return {key: choices[key] for key in keys if not NEUTRAL.search(key)}


def _in_both(ours: _Files, theirs: _Files) -> list[str]:
    """Our files that are also theirs, through a link or as copies under the same name."""
    inodes, others = ({(s.st_dev, s.st_ino): f for f, s in one.items()} for one in (ours, theirs))
    if same := [inodes[inode] for inode in others if inode in inodes]:
        return same
    alike: dict[tuple[str, int], list[str]] = {}
    for file, status in theirs.items():
        alike.setdefault((os.path.basename(file), status.st_size), []).append(file)
    tried = {file: ours[file].st_size for file in list(ours)[:: 1 + len(ours) // _MOST_COMPARED]}
    copies = {
        file: size
        for file, size in tried.items()
        for other in alike.get((os.path.basename(file), size), ())
        if filecmp.cmp(file, other, shallow=False)
    }
    # Published splits share a licence, and a few duplicates.
    is_leak = 100 * sum(copies.values()) > sum(tried.values())
    return sorted(copies, key=copies.__getitem__, reverse=True) if is_leak else []


def _files(names: Any) -> _Files:
    names = names.values() if isinstance(names, dict) else names
    paths = [names] if isinstance(names, str | int | None) else names
    found = (files_named(to_absolute_path(os.path.expanduser(str(path)))) for path in paths)
    return {file: status for files in found for file, status in files}


def _splits_meet(one: Any, other: Any) -> bool:
    """They may be sums of slices, as Hugging Face's `train[:90%]+validation` is."""
    ours, theirs = ([_rows(part.strip()) for part in str(it).split("+")] for it in (one, other))
    return any(
        name == other_name and max(rows.start, other_rows.start) < min(rows.stop, other_rows.stop)
        for name, rows in ours
        for other_name, other_rows in theirs
    )


def _rows(split: str) -> tuple[str, range]:
    if not (found := _SLICE.match(split)):
        return split, range(_ROWS)
    name, *ends = found.groups()
    rows: Any = (end and int(end.rstrip("%")) * (_ROWS // 100 if "%" in end else 1) for end in ends)
    return name, range(_ROWS)[slice(*rows)]
