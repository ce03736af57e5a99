"""Asking the hub for a model's files, and saying briefly why a model cannot be had."""

import logging
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from gensocket.kit import UsageError

log = logging.getLogger(__name__)

INDEX = "model_index.json"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
WEIGHTS = re.compile(
    r"(?:(?P<part>.+)/)?(?:diffusion_pytorch_model|pytorch_model|model)(?:-\d+-of-\d+)?"
    r"(?:\.(?P<variant>\w+))?(?:-\d+-of-\d+)?\.(?P<format>safetensors|bin)"
)
SMALL = ("*.json", "*.txt", "*.model", "*.jinja")
_SECONDS = 10
_UNREADABLE = (
    *(OSError, EOFError, ValueError, TypeError, KeyError, AttributeError),
    *(SafetensorError, pickle.UnpicklingError),
)


def cached(name: str, revision: str | None) -> Path | None:
    """The folder of whatever was downloaded of a repository before."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        found = snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
        return Path(found)
    return None


def fetch(
    name: str,
    revision: str | None,
    is_whole: Callable[[Path], bool],
    choose: Callable[[set[str]], list[str]],
) -> Path:
    """A repository's folder. Unless it is whole, it gets the files or patterns that are chosen.

    The cache comes first, so a run starts at once offline, and keeps the commit that it had.
    """
    from huggingface_hub import snapshot_download

    if folder := cached(name, revision):
        if is_whole(folder):
            return folder
        revision = folder.name
    patterns = choose(list_files(name, revision))
    with downloading(name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def cached_commits(name: str, revision: str) -> str:
    """The commit that `revision` means here for a downloaded model or dataset, if `name` is one."""
    from huggingface_hub import constants

    repository = "--".join(name.split("/")[:2])  # A file's name may follow.
    found = []
    for kind in ("models", "datasets"):
        with suppress(OSError, ValueError):
            ref = Path(constants.HF_HUB_CACHE, f"{kind}--{repository}", "refs", revision)
            found.append(ref.read_text().strip())
    return " ".join(found)


def list_files(name: str, revision: str | None = None) -> set[str]:
    """A repository's files. Ask first: this fails at once and says why, where downloads retry."""
    from huggingface_hub import model_info

    try:
        found = model_info(name, revision=revision, timeout=_SECONDS)
        return {file.rfilename for file in found.siblings or ()}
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


@contextmanager
def explained(name: str, what: str, extra: str) -> Iterator[None]:
    """Report in one line why a library cannot load `what` from `name`."""
    try:
        yield
    except UsageError:
        raise
    except ImportError as error:
        raise UsageError(
            f"{name!r} needs a library that is missing: {first_line(error)} "
            f'In your gensocket checkout, run: pip install ".[{extra}]"'
        ) from error
    except _UNREADABLE as error:
        raise UsageError(f"Cannot load {what} {name!r}: {first_line(error)}") from error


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
        f"No model {name!r}: it is not a folder or wholly in the cache, and the hub cannot be "
        f"reached ({first_line(error)}). Check the name, and connect once to download it, or "
        "name a folder that holds it."
    )
