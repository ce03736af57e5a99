"""Reading a recording."""

import contextlib
import functools
import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gensocket.kit import UsageError
from gensocket.producers._recording.codec import unpack
from gensocket.producers._recording.folder import read_manifest, shard_name

_OPEN_SHARDS = 512
_DAMAGE = (
    *(SafetensorError, OSError, ValueError, LookupError),
    *(TypeError, AttributeError, RuntimeError, struct.error),
)


class Reader:
    """The batches of a recording's finished shards, numbered from 0."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        self.counts: list[int] = []
        """How many samples each batch has."""
        self.joinable = True
        """Whether samples of different batches can share a batch."""
        self._folder = folder
        self._places: list[tuple[int, int]] = []
        self._shard = functools.lru_cache(_OPEN_SHARDS)(self._open)
        names = (re.fullmatch(r"shard-(\d+)\.safetensors", file.name) for file in folder.iterdir())
        found = {int(name[1]) for name in names if name}
        for number in range(max(self.manifest["shards"], max(found, default=-1) + 1)):
            if number not in found:
                raise UsageError(
                    f"The recording at {str(folder)!r} lacks {shard_name(number)}. Copy it again."
                )
            with self._reading(number):
                metadata = self._shard(number).metadata()
                counts = json.loads(metadata["samples"])
                if not all(isinstance(count, int) and count > 0 for count in counts):
                    raise ValueError("its sample counts are not positive numbers")
                self.joinable &= json.loads(metadata["joinable"])
            self.counts += counts
            self._places += [(number, at) for at in range(len(counts))]
        if not self.counts:
            raise UsageError(f"The recording at {str(folder)!r} has no finished shard.")

    def batch(self, number: int) -> Any:
        """That batch, as views of the mapped file. Copy them before handing them on."""
        shard, at = self._places[number]
        with self._reading(shard):
            tensor = self._shard(shard).get_tensor
            return unpack(json.loads(tensor(f"{at}.json").numpy().tobytes()), tensor)

    def indices(self) -> list[torch.Tensor]:
        """For each shard, the source's indices that it covers. Only its own recorder may ask."""
        found = []
        for shard in range(self._places[-1][0] + 1):
            with self._reading(shard):
                found.append(self._shard(shard).get_tensor("indices").clone())
        return found

    def close(self) -> None:
        self._shard.cache_clear()

    def _open(self, number: int) -> Any:
        return safe_open(self._folder / shard_name(number), framework="pt")

    @contextlib.contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise UsageError(
                f"Cannot read {str(self._folder / shard_name(number))!r}: {error}. "
                "If it was copied, copy it again."
            ) from error
