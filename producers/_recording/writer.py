"""Writing a recording.

A shard counts as soon as it has its name, whatever the manifest says. So no crash between the two
writes can lose one.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from gensocket.kit import Samples, Splitter, UsageError, check_sendable
from gensocket.producers._recording import folder as files
from gensocket.producers._recording.codec import Packer
from gensocket.producers._recording.folder import MANIFEST, shard_name, write_durably
from gensocket.producers._recording.reader import Reader

_SHARD_SECONDS = 60  # A slow generator would take hours to fill a shard, and a kill would lose it.
_SHARD_TENSORS = 20_000  # Safetensors limits the size of a file's header.


def is_own(folder: Path, recorder: str) -> bool:
    """Whether that recorder began the folder's recording, in a process that has been replaced.

    Raises `UsageError` if the folder holds anything else.
    """
    with contextlib.suppress(UsageError):
        if files.read_manifest(folder).get("recorder") == recorder:
            return True
    try:
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return False
    except OSError as error:
        raise UsageError(f"Cannot record to {str(folder)!r}: {error.strerror}.") from None
    raise _taken(folder)


def _taken(folder: Path) -> UsageError:
    return UsageError(
        f"{str(folder)!r} already holds something, and a recording never overwrites. "
        "Set path to a new folder."
    )


@dataclass
class _Shard:
    began: float = field(default_factory=time.monotonic)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    counts: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    size: int = 0
    joinable: bool = True


class Writer:
    """Owns a recording's folder, and the batches of the shard in hand."""

    def __init__(self, folder: Path, about: dict[str, Any], shard_bytes: float) -> None:
        self.samples = 0
        """Samples taken so far, in finished shards or not."""
        self.broken: UsageError | None = None
        """The failure that ended the recording, if one did."""
        self._folder, self._shard_bytes = folder, shard_bytes
        self._manifest: dict[str, Any] = {"format": files.FORMAT, "version": files.VERSION}
        self._manifest.update(complete=False, shards=0, samples=0, **about)
        self._shard: _Shard | None = None
        self._example: Samples | None = None
        self.earlier: list[torch.Tensor] = []
        """The indices in the shards that this recorder finished before a restart."""
        self.is_complete = False
        if is_own(folder, about["recorder"]):
            self._take_up()
            return
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / MANIFEST).touch(exist_ok=False)  # Of two recorders, one fails here.
            self._write_manifest()

    def add(self, batch: Any, count: int, indices: Sequence[int], cuttable: bool) -> None:
        """Take a copy of `batch`, which holds `count` samples."""
        if self.broken:  # Going on would leave a hole in the recording.
            raise self.broken
        check_sendable(batch)
        shard = self._shard or _Shard()
        packer = Packer(name := str(len(shard.counts)))
        text = json.dumps(packer.pack(batch)).encode()
        packer.tensors[f"{name}.json"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        shard.tensors |= packer.tensors
        shard.size += sum(tensor.nbytes for tensor in packer.tensors.values())
        shard.joinable = shard.joinable and cuttable and self._joins(batch, count)
        shard.counts.append(count)
        shard.indices += indices
        self._shard, self.samples = shard, self.samples + count
        is_full = shard.size >= self._shard_bytes or len(shard.tensors) >= _SHARD_TENSORS
        if is_full or time.monotonic() - shard.began >= _SHARD_SECONDS:
            self._finish_shard(shard)

    def finish(self, complete: bool, info: dict[str, Any]) -> None:
        """Write the shard in hand and the totals. A recording of nothing is removed."""
        if self._shard:
            self._finish_shard(self._shard)
        if not self._manifest["shards"]:
            return self._abandon()
        self._manifest.update(complete=complete, info=info)
        with self._writing():
            self._write_manifest()

    def _take_up(self) -> None:
        if not (self._folder / shard_name(0)).exists():
            return
        with contextlib.closing(Reader(self._folder)) as reader:
            self.earlier, self.samples = reader.indices(), sum(reader.counts)
            self.is_complete = reader.manifest["complete"]
            self._joins(reader.batch(0), reader.counts[0])
        self._manifest.update(shards=len(self.earlier), samples=self.samples)

    def _joins(self, batch: Any, count: int) -> bool:
        """Whether this batch's samples could share a batch with the recording's first."""
        try:
            samples = Splitter().split(batch, count)
            self._example = self._example or samples.take([0])
            self._example.check_joins(samples)
        except (UsageError, RuntimeError):  # Torch cannot index some rare dtypes.
            return False
        return samples.count == count

    def _finish_shard(self, shard: _Shard) -> None:
        metadata = {"samples": json.dumps(shard.counts), "joinable": json.dumps(shard.joinable)}
        shard.tensors["indices"] = torch.tensor(shard.indices, dtype=torch.int64, device="cpu")
        data = safetensors.torch.save(shard.tensors, metadata)
        with self._writing():
            write_durably(self._folder / shard_name(self._manifest["shards"]), data)
        self._manifest.update(shards=self._manifest["shards"] + 1, samples=self.samples)
        self._shard = None

    def _write_manifest(self) -> None:
        text = json.dumps(self._manifest, indent=2, default=repr, skipkeys=True)
        write_durably(self._folder / MANIFEST, f"{text}\n".encode())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise _taken(self._folder) from None
        except OSError as error:
            kept = self._manifest["samples"]
            self.broken = UsageError(
                f"Cannot record to {str(self._folder)!r}: {error.strerror}. "
                + (f"Its {kept} samples in finished shards can be played back. " if kept else "")
                + "Set path to a new folder on a writable disk with room."
            )
            self._abandon()
            raise self.broken from None

    def _abandon(self) -> None:
        """Finished shards stay. Without one, the folder is free for another try."""
        if not (self._folder / shard_name(0)).exists():
            with contextlib.suppress(OSError):
                (self._folder / MANIFEST).unlink()
