"""A recording's files: their names, and the manifest."""

import json
import os
from pathlib import Path
from typing import Any

from gensocket.kit import UsageError

FORMAT = "gensocket-recording"
VERSION = 1
MANIFEST = "manifest.json"


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.safetensors"


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise UsageError(
            f"No recording at {str(folder)!r}: {MANIFEST}: {error.strerror}. "
            "Set path to the folder that producer=record wrote."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{str(folder / MANIFEST)!r} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise UsageError(f"{str(folder / MANIFEST)!r} is not the manifest of a recording.")
    if manifest.get("version") != VERSION:
        raise UsageError(
            f"The recording at {str(folder)!r} has version {manifest.get('version')!r}, and this "
            f"gensocket reads version {VERSION}. Upgrade gensocket."
        )
    for key, kind in (("shards", int), ("complete", bool), ("info", dict)):
        if not isinstance(manifest.get(key), kind):
            raise UsageError(f"{str(folder / MANIFEST)!r} is damaged: it has no valid {key!r}.")
    return manifest


def write_durably(path: Path, data: bytes) -> None:
    """After a crash at any point, `path` is as it was or holds all of `data`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
