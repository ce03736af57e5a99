"""Numbering a folder's classes, and refusing layouts whose labels would mislead."""

import operator
import os
import re
from collections import Counter
from typing import Any

from gensocket.kit import UsageError, checks
from gensocket.producers._files.files import Warn, entries, readable

_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val|valid|validation|eval|dev|holdout)(ing)?(set|[ab])?(?![a-z])"
)
_SHARD = re.compile(r"(fold|split|part|shard|batch|chunk)[\s_-]*\d+")
_PICTURES = re.compile(r"(image|img|photo|picture|frame|video|rgb|input)s?(?![a-z])|img\d+bit")
_TARGETS = re.compile(
    r"(?<![a-z])(mask|label|annotation|trimap|depth|gt|ground[ _-]?truth|target|seg|matte)s?"
    r"(?![a-z])|segmentation|gtfine|gtcoarse|disparity"
)
_MASK_ENDS = ("_mask", "_Mask", "_seg", "_segmentation", "_gt", "_label", "_depth")
_SHOWN, _LISTED = 5, 1000


def check_classes(classes: Any) -> list[str] | None:
    if classes is None:
        return None
    # A config reads a folder named 7 as a number.
    names = [readable(str(name)) for name in checks.names("classes", classes)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"classes lists {_some(repeated)} more than once. Name each class once.")
    return names


def class_of(path: str) -> str | None:
    return readable(path.partition("/")[0]) if "/" in path else None


def keep_classes(root: str, paths: list[str], classes: list[str], warn: Warn) -> list[str]:
    """The paths in the classes that the user listed."""
    listed = set(classes)
    kept = [path for path in paths if class_of(path) in listed]
    if len(kept) < len(paths):
        names = dict.fromkeys(class_of(path) or path for path in paths)
        problem = (
            f"classes does not list {_some([n for n in names if n not in listed])} in {root!r}"
        )
        if (absent := sorted(listed - _folders(root).keys())) or not kept:
            below = (re.match(f"(.*)/{re.escape(classes[0])}/", path) for path in paths)
            holders = sorted({found[1] for found in below if found}) or ["..."]
            raise UsageError(
                f"{problem}, and there are no files for {_some(absent or classes)}. Spell each "
                "name as its folder does, and quote one such as '01'. If the classes are further "
                f"down, set root={os.path.join(root, (find_splits(holders) or holders)[0])!r}."
            )
        warn(f"{problem}. What is not listed is not read.")
    return kept


def check_layout(root: str, paths: list[str], chosen: bool) -> None:
    """Refuse folders, at any depth, that keep splits apart, or pictures from their masks.

    `chosen` says that the user listed those directly under `root`.
    """
    stems = {path.rpartition(".")[0] for path in paths}
    masks = [s for s in stems if s.endswith(_MASK_ENDS) and s.rpartition("_")[0] in stems]
    if 4 * len(masks) > len(stems):
        raise UsageError(
            f"Files such as {min(masks)!r} in {root!r} look like masks, and would be served as "
            "samples. Move them out of it, or load the pairs with producer=dataset."
        )
    children: dict[str, set[str]] = {}
    for folder in {path.rpartition("/")[0] for path in paths}:
        while folder:
            folder, _, name = folder.rpartition("/")
            children.setdefault(folder, set()).add(name)
    for folder in sorted(children.keys() - {""} if chosen else children):
        names, place = sorted(children[folder]), os.path.join(root, folder).rstrip("/")
        targets = [name for name in names if _TARGETS.search(name.lower())]
        others = [name for name in names if name not in targets]
        pictures = [name for name in others if _PICTURES.search(name.lower())]
        if not pictures and re.search("masks|labels|annotations|gt|truth", str(targets).lower()):
            pictures = others[:1]  # These are nobody's classes, as "mask" may be.
        if splits := find_splits(names):
            kind, meant = "splits", splits[0]
        elif targets and pictures and 2 * len(targets + pictures) >= len(names):
            kind, meant = "parts of a dataset, such as pictures and their masks", pictures[0]
        else:
            continue
        other = "link those that are meant into a new root" if folder else "list them in classes"
        raise UsageError(
            f"{_some(names)} in {place!r} look like {kind}, and would be served as one set. "
            f"Set root={os.path.join(place, meant)!r}, or {other}."
        )


def find_splits(names: list[str]) -> list[str]:
    """The names of splits, training first. Among many, "train" and "test tube" are things."""
    splits = {name: split for name in names if (split := _split(name))}
    if len(set(splits.values())) < 2 or 2 * len(splits) < len(names):
        return []
    return sorted(splits, key=lambda name: (splits[name] != "train", splits[name]))


def find_classes(root: str, paths: list[str], warn: Warn) -> list[str]:
    """All sub-folders, so that an empty one moves no label. None, if no sample is in one."""
    if not (filled := list(filter(None, dict.fromkeys(map(class_of, paths))))):
        return []
    if loose := [path for path in paths if "/" not in path]:
        raise UsageError(
            f"{_some(loose)} in {root!r} are in no class folder. Move them into one, set "
            f"labels=false, or to leave them out, set classes={_listed(filled)}."
        )
    folders = _folders(root)
    odd = classes = list(folders)
    keys = {name: re.sub(r"[\s_]+", " ", name.casefold()).strip() for name in classes}
    counts = Counter(keys.values())
    if len(classes) == 1 and len(set(map(os.path.dirname, paths))) > 1:
        doubt = f"is the only class, and has folders. Set root={folders[odd[0]]!r} or labels=false"
    elif len(classes) == 1 and (_PICTURES.match(keys[odd[0]]) or _split(odd[0])):
        doubt = "is the only folder, and names no class. Set labels=false"
    elif others := [name for name in sorted(keys.keys() - set(filled)) if entries(folders[name])]:
        odd, doubt = others, f"hold only files that are not read. Set classes={_listed(filled)}"
    elif len(classes) > 1 and all(map(_SHARD.fullmatch, keys.values())):
        doubt = "look like folds or shards. Set labels=false"
    elif twins := [name for name in classes if counts[keys[name]] > 1]:
        odd, doubt = twins, "differ only in case or spacing. Merge the folders"
    elif all(map(str.isdecimal, classes)) and classes != (ordered := sorted(classes, key=int)):
        doubt = f"are not in the order of their numbers. Set classes={_listed(ordered)}"
    else:
        _check_against_training(root, classes)
        if len(classes) == 1:
            warn(f"The only class in {root!r} is {classes[0]!r}, so every label is 0.")
        return classes
    raise UsageError(
        f"{_some(odd)} in {root!r} {doubt}. To take the folders as they are, set "
        f"classes={_listed(classes)}."
    )


def _check_against_training(root: str, classes: list[str]) -> None:
    """Git and archives drop empty folders, so a held-out split may lack one of the classes."""
    parent, name = os.path.split(root)
    if _split(name) in (None, "train") or not os.access(parent, os.R_OK):
        return
    training = _SPLIT.sub("", name.lower())
    for sibling, path in _folders(parent).items():
        if _split(sibling) == "train" and _SPLIT.sub("", sibling.lower()) == training:
            theirs = list(_folders(path))
            if set(theirs) & set(classes) and any(map(operator.ne, theirs, classes)):
                raise UsageError(
                    f"{root!r} and {path!r} would number their classes apart, since only one has "
                    f"{_some(sorted(set(theirs) ^ set(classes)))}. Give both "
                    f"classes={_listed(list(dict.fromkeys([*theirs, *classes])))}."
                )


def _folders(root: str) -> dict[str, str]:
    """Each sub-folder's path, by its name and in order."""
    return {readable(entry.name): entry.path for entry in entries(root) if os.path.isdir(entry)}


def _split(name: str) -> str | None:
    return found[1] if (found := _SPLIT.search(name.lower())) else None


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + rest


def _listed(names: list[str]) -> str:
    return f"[{','.join(map(repr, names[:_LISTED]))}{',...' if len(names) > _LISTED else ''}]"
