"""Numbering a folder's classes, and noticing layouts whose labels would mislead."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gensocket.kit import UsageError
from gensocket.producers._files.files import entries, readable

_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val|valid|validation|eval|dev)(ing)?(set|[ab])?(?![a-z])"
)
_SHARD = re.compile(r"(fold|split|part|shard|batch|chunk)[\s_-]*\d+")
_ROLE = re.compile(
    r"(image|img|jpegimage|video|audio|wav|mask|label|annotation|trimap|depth|rgb|gt|ground_?truth"
    r"|segmentation(class|object)?(aug)?|(left|right)img(8|16)bit|gt(fine|coarse)|disparity)s?"
)
_SHOWN = 5


@dataclass
class Labelled:
    paths: list[str]
    labels: list[int]
    classes: list[str]
    """Empty, like `labels`, if the files have no labels."""


def check_classes(classes: Any, labels: bool) -> list[str] | None:
    if classes is None:
        return None
    if not labels:
        raise UsageError("classes numbers the labels, but labels is false. Leave one of them out.")
    is_list = isinstance(classes, Iterable) and not isinstance(classes, (str, Mapping, set))
    names = list(classes) if is_list else []
    # A config reads a folder named 7 as a number.
    if not names or not all(isinstance(name, str) or type(name) is int for name in names):
        raise UsageError(
            f"classes must be a list of folder names, as in [cat,dog], not {classes!r}. "
            "Quote a name such as 'no' or '1.5'."
        )
    names = [readable(str(name)) for name in names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"classes lists {_some(repeated)} more than once. Name each class once.")
    return names


def label_by_folder(
    root: str, paths: list[str], classes: list[str] | None, warn: Callable[[str], None]
) -> Labelled:
    """Give each file the class of the sub-folder of `root` that it is in, if there are any."""
    inside = [path for path in paths if "/" in path]
    if not inside and classes is None:
        return Labelled(paths, [], [])
    if loose := len(paths) - len(inside):
        example = next(path for path in paths if "/" not in path)
        problem = f"{loose} file(s) in {root!r}, such as {example!r}, are in no class sub-folder"
        if loose >= len(inside):
            raise UsageError(f"{problem}. Move them into one, or set labels=false.")
        warn(f"{problem}, and are not read. Move them into one, or set labels=false.")
    folders = [path.partition("/")[0] for path in inside]
    names = {folder: readable(folder) for folder in dict.fromkeys(folders)}
    if classes is None:
        classes = list(names.values())
        numbers = {folder: number for number, folder in enumerate(names)}
        for doubt in _doubts(root, classes):
            warn(doubt)
    else:
        places = {name: number for number, name in enumerate(classes)}
        numbers = {folder: places[name] for folder, name in names.items() if name in places}
        if unlisted := [name for name in names.values() if name not in places]:
            problem = f"classes does not list {_some(unlisted)} in {root!r}"
            if absent := sorted(places.keys() - names.values()):
                problem += f", and there are no files for {_some(absent)}"
            fix = "Spell each name as its folder does, and quote one such as '01'."
            if nested := _holder(inside, places.keys() - names.values()):
                fix = f"If the classes are further down, set root={os.path.join(root, nested)!r}."
            if not numbers:
                raise UsageError(f"{problem}. {fix}")
            warn(f"{problem}. A folder that is not listed is not read. {fix}")
    kept = [path for path, folder in zip(inside, folders, strict=True) if folder in numbers]
    return Labelled(kept, [numbers[folder] for folder in folders if folder in numbers], classes)


def _holder(paths: list[str], classes: set[str]) -> str | None:
    """A deeper folder that has one of `classes` in it: the training split's, if there is one."""
    holders = {
        "/".join(parts[:depth])
        for parts in (folder.split("/") for folder in set(map(os.path.dirname, paths)))
        for depth in range(1, len(parts))
        if readable(parts[depth]) in classes
    }
    return min(holders, key=lambda name: ("train" not in name.lower(), name), default=None)


def _doubts(root: str, classes: list[str]) -> Iterator[str]:
    """What suggests that these sub-folders are not the classes that the user has in mind."""
    folders = [readable(entry.name) for entry in entries(root) if os.path.isdir(entry)]
    if empty := sorted(set(folders) - set(classes)):
        yield (
            f"No file is read from {_some(empty)} in {root!r}. Such a folder gets no label, so "
            "the classes after it move down. To fix the numbering, list the classes in order: "
            f"classes={_listed(folders)}."
        )
    if len(classes) == 1:
        yield (
            f"The only class in {root!r} is {classes[0]!r}, so every label is 0. If the classes "
            f"are inside it, set root={os.path.join(root, classes[0])!r}. If there are none, set "
            f"labels=false. If it is the one class, set classes={_listed(classes)}."
        )
    elif splits := _splits(classes):
        split = min(splits, key=lambda name: splits[name] != "train")
        yield (
            f"{_some(list(splits))} in {root!r} look like splits, but are read as classes. Set "
            f"root={os.path.join(root, split)!r}, or if they are classes, list them in classes."
        )
    elif all(_SHARD.fullmatch(name.lower()) for name in classes):
        yield (
            f"{_some(classes)} in {root!r} look like folds or shards, but are read as classes. "
            "Set labels=false, or if they are classes, list them in classes."
        )
    elif 2 * sum(bool(_ROLE.fullmatch(name.lower())) for name in classes) > len(classes):
        yield (
            f"{_some(classes)} in {root!r} look like parts of a dataset, but are read as classes. "
            "Set root to one of them, or if they are classes, list them in classes."
        )
    keys = [re.sub(r"[\s_]+", " ", name.casefold()).strip() for name in classes]
    counts = Counter(keys)
    if twins := [name for name, key in zip(classes, keys, strict=True) if counts[key] > 1]:
        yield (
            f"{_some(twins)} in {root!r} differ only in case or spacing, but get a label each. "
            "Merge the folders, or if they are different classes, list them in classes."
        )
    if all(name.isdecimal() for name in classes) and classes != sorted(classes, key=int):
        yield (
            f"The classes in {root!r} are numbered in the order of their names as text: "
            f"{_some(classes)}. For the order of the numbers, set "
            f"classes={_listed(sorted(classes, key=int))}."
        )


def mixed_splits(root: str, paths: list[str]) -> str | None:
    """A warning, if files that are read with no labels lie in the folders of several splits."""
    folders = dict.fromkeys(path.partition("/")[0] for path in paths if "/" in path)
    if not (splits := _splits([readable(folder) for folder in folders])):
        return None
    split = min(splits, key=lambda name: splits[name] != "train")
    return (
        f"{_some(list(splits))} in {root!r} look like splits, but are served as one set. To keep "
        f"held-out samples out of training, set root={os.path.join(root, split)!r}."
    )


def _splits(names: list[str]) -> dict[str, str]:
    """Each folder's split, if the folders look like splits."""
    splits = {name: found[1] for name in names if (found := _SPLIT.search(name.lower()))}
    # Among many classes, "train" and "test tube" are things.
    return splits if len(set(splits.values())) > 1 and 2 * len(splits) >= len(names) else {}


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + rest


def _listed(names: list[str]) -> str:
    return f"[{','.join(map(repr, names[:12]))}{',...' if len(names) > 12 else ''}]"
