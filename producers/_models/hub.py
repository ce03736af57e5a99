"""Reading a model from a folder, the cache or the hub, and saying briefly why it cannot be read."""

import collections
import functools
import glob
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from gensocket.kit import UsageError

log = logging.getLogger(__name__)

INDEX = "model_index.json"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)(-\d+-of-\d+)?"
    r"(\.(?!safetensors)(?P<variant>\w+))?(-\d+-of-\d+)?\.(safetensors|bin)"
)
_SECONDS = 10
_UNREADABLE = (
    *(OSError, EOFError, ValueError, TypeError, KeyError, AttributeError),
    *(SafetensorError, pickle.UnpicklingError),
)


class Repository:
    """The cache comes first, so a run starts at once offline, and keeps the commit that it had."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.path.expanduser(name), revision
        self.is_local = os.path.isdir(self.name)

    @property
    def folder(self) -> Path | None:
        """Its own, or that of whatever has been downloaded of it."""
        from huggingface_hub import snapshot_download

        if self.is_local:
            return Path(self.name)
        with suppress(OSError, ValueError):
            nothing: Any = {"local_files_only": True, "allow_patterns": []}
            return Path(snapshot_download(self.name, revision=self._revision, **nothing))
        return None

    @property
    def commit(self) -> str | None:
        return None if self.is_local else getattr(self.folder, "name", None)

    @property
    def revision(self) -> str | None:
        """What to ask the hub for: later downloads must match earlier ones."""
        return self.commit or self._revision

    @functools.cached_property
    def files(self) -> set[str]:
        """Asked before any download, since this fails at once and says why, where that retries."""
        from huggingface_hub import model_info

        if self.is_local:
            return files_in(Path(self.name))
        try:
            found = model_info(self.name, revision=self.revision, timeout=_SECONDS)
            return {file.rfilename for file in found.siblings or ()}
        except Exception as error:  # The HTTP library, and so its errors, varies with the release.
            raise UsageError(_failure(self.name, self.revision, error)) from error

    def read(self, what: str, reader: Callable[..., Any], cached: bool = True) -> Any:
        """`reader(revision=, local_files_only=)`, from the cache, and if that fails, the hub."""
        with explained(self.name, what):
            if cached and self.folder:
                with suppress(*(() if self.is_local else _UNREADABLE)):
                    return reader(revision=self.revision, local_files_only=True)
            if self.files:
                log.info("Downloading %s %s", what, self.name)
            try:
                return reader(revision=self.revision, local_files_only=False)
            except (UsageError, ImportError):
                raise
            except Exception as error:
                raise UsageError(
                    f"Cannot load {what} {self.name!r}: {first_line(error)} If a download failed, "
                    "check the network and the disk space; a gated model needs `hf auth login`."
                ) from error

    def file(self, *names: str, beside: Iterable[str] = ()) -> Path | None:
        """The first of `names` that it has. A download also gets the patterns `beside`."""
        from huggingface_hub import snapshot_download

        def find() -> Path | None:
            paths = [folder / name for name in names] if (folder := self.folder) else []
            return next(filter(Path.is_file, paths), None)

        if not find() and not self.is_local and self.files.intersection(names):
            patterns = [*map(glob.escape, names), *beside]
            download = functools.partial(snapshot_download, self.name, allow_patterns=patterns)
            self.read(f"{' or '.join(names)} of", download, cached=False)
        return find()

    def variant(self, parts: str, wanted: str | None, cached: bool) -> str | None:
        """`wanted`, or else the plain weights, or else the one variant that fills their gaps.

        Only the hub knows whether a `cached` variant is all that there is, and the samples must not
        depend on which weights another run downloaded.
        """
        if cached and not self.is_local:
            return wanted
        sets = variants_in(self.files, parts)
        known = sorted({name for names in sets for name in names if name})
        if wanted is not None and wanted not in known:
            choices = " or ".join([*known, "null"])
            raise UsageError(f"{self.name!r} has no variant {wanted!r}. Set variant to {choices}.")
        gaps = [names for names in sets if None not in names]
        if wanted is not None or not gaps:
            return wanted
        if len(fitting := set.intersection(*gaps)) != 1:
            choices = " or ".join(known)
            raise UsageError(f"{self.name!r} has no plain weights. Set variant to {choices}.")
        return fitting.pop()


def files_in(folder: Path) -> set[str]:
    return {str(file.relative_to(folder)) for file in (*folder.glob("*"), *folder.glob("*/*"))}


def variants_in(files: Iterable[str], parts: str) -> list[set[str | None]]:
    """For each folder that matches the pattern `parts`, its variants. `None` is the plain one."""
    found = collections.defaultdict(set)
    for part, name in map(os.path.split, files):
        if re.fullmatch(parts, part) and (match := _WEIGHTS.fullmatch(name)):
            found[part].add(match["variant"])
    return list(found.values())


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


@contextmanager
def explained(name: str, what: str) -> Iterator[None]:
    """Report in one line why a library cannot load `what` from `name`."""
    try:
        yield
    except UsageError:
        raise
    except ImportError as error:
        raise UsageError(
            f"{name!r} needs a library that is missing: {first_line(error)} "
            'In your gensocket checkout, run: pip install ".[models,text]"'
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
