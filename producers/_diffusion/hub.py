"""Asking the hub for files, and saying briefly why they cannot be had."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gensocket.kit import UsageError

log = logging.getLogger(__name__)

INDEX = "model_index.json"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def cached(name: str, file: str, revision: str | None = None) -> Path | None:
    """A repository's file, if it was downloaded before."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


def list_files(name: str, revision: str | None = None) -> set[str]:
    """A repository's files. Ask first: this fails at once and says why, where downloads retry."""
    from huggingface_hub import model_info

    try:
        return {file.rfilename for file in model_info(name, revision=revision).siblings or ()}
    except Exception as error:  # The HTTP library, and so its errors, varies with the release.
        raise UsageError(_failure(name, revision, error)) from error


@contextmanager
def downloading(name: str) -> Iterator[None]:
    log.info("Downloading %s", name)
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"Downloading {name!r} failed: {first_line(error)} Check the network and the free "
            "disk space; a gated model needs `hf auth login`."
        ) from error


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def _failure(name: str, revision: str | None, error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        at = f" at revision {revision!r}" if revision else ""
        return (
            f"No model {name!r}{at}: it is not a folder here, and the hub answered {status}. "
            "Check the name; a private or gated model needs `hf auth login`."
        )
    return (
        f"{name!r} is not a folder or in the cache, and the hub cannot be reached "
        f"({first_line(error)}). Connect once to download it, or use a local copy."
    )
