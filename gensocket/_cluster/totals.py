"""The replicas' counts and times, as those of one producer."""

from statistics import fmean
from typing import Any

from gensocket._server.timing import KINDS

_COUNTS = ("skipped", "cache_hits", "cache_misses")


def summed(info: dict[str, Any], others: list[Any]) -> dict[str, Any]:
    """`info` with the others' counts added to its own, also for each source of a mix."""
    others = [other for other in others if isinstance(other, dict)]
    total = dict(info)
    for key in _COUNTS:
        if isinstance(info.get(key), int):
            total[key] += sum(other[key] for other in others if isinstance(other.get(key), int))
    if isinstance(sources := info.get("source_info"), dict):
        theirs = [x for other in others if isinstance(x := other.get("source_info"), dict)]
        total["source_info"] = {
            name: summed(one, [x.get(name) for x in theirs]) if isinstance(one, dict) else one
            for name, one in sources.items()
        }
    return total


def mean_time(times: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The mean of several `Timing.shares`."""

    def means(rows: Any, keys: tuple[str, ...]) -> dict[str, float]:
        return {key: round(fmean(row[key] for row in rows), 3) for key in keys}

    if not times:
        return None
    alike = zip(*(time["stages"] for time in times), strict=False)
    stages = [rows[0] | means(rows, KINDS) for rows in alike]
    return {"stages": stages} | means(times, ("server", "idle"))
