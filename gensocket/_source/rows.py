"""Whether a stage's transform kept one row for each sample."""

from typing import Any

from gensocket._base.errors import UsageError
from gensocket._batch.samples import Samples
from gensocket._batch.tree import ARRAYS, key_name, leaves


def check_rows(
    stage: str, given: Samples, hint: int | None, result: Any, found: Samples | None
) -> None:
    """Raise `UsageError` if `result` lost or gained rows. It may gain whole-batch fields.

    `hint` is the count that the source states, and `found` is `result` split, if it can be.
    """
    if not given.count or (found is not None and found.count in (given.count, hint)):
        return
    if hint is not None and given.count > hint:  # Those rows were not samples.
        return
    old = {path: one for path, one in given.columns.items() if isinstance(one, ARRAYS)}
    new = {path: one for path, one in leaves(result) if isinstance(one, ARRAYS) and one.ndim}
    kept = sum(len(one) == given.count for one in new.values())
    if not kept and hint is None:  # Nothing says that the first dimension was the samples.
        return
    changed = {path: len(one) for path, one in new.items() if len(one) != given.count}
    if found is not None and not kept:
        changed = dict.fromkeys(found.columns, found.count)
    else:
        shapes = {one.shape[1:] for one in old.values() if one.ndim > 1}
        for path in list(changed):
            shape = new[path].shape[1:]
            # A name tells which field this was. Positions shift, so there the shape must help.
            is_named = path in old and any(isinstance(key, str) for key in path[-1:])
            is_alike = path in old and shape and shape == old[path].shape[1:]
            is_missing = kept < len(old) and (path in old or shape in shapes)
            if not (is_named or is_alike or is_missing):
                del changed[path]
    for path, rows in changed.items():
        raise UsageError(
            f"{stage} was given {given.count} samples, but returned {rows} rows in "
            f"{key_name(path)}. Keep one row per sample: stack several views along a later "
            "dimension, give what describes the whole batch a field of its own, and drop samples "
            "in the source."
        )
