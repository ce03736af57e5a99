"""Writing a recording.

A shard counts as soon as it has its name, whatever the manifest says. So no crash between the two
writes can lose one.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from gensocket.kit import Samples, Splitter, UsageError, check_sendable
from gensocket.producers._recording.codec import Packer
from gensocket.producers._recording.folder import (
    FORMAT,
    MANIFEST,
    VERSION,
    read_manifest,
    shard_name,
    write_durably,
)
from gensocket.producers._recording.reader import Reader

_SHARD_SECONDS = 60  # A slow generator would take hours to fill a shard, and a kill would lose it.
_SHARD_TENSORS = 20_000  # Safetensors limits the size of a file's header.


def is_own(folder: Path, recorder: str) -> bool:
    """Whether that recorder began the folder's recording, in a process that has been replaced."""
    try:
        return read_manifest(folder).get("recorder") == recorder
    except UsageError:
        return False


def check_unused(folder: Path, recorder: str) -> None:
    if is_own(folder, recorder):
        return
    try:
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
    except OSError as error:
        raise UsageError(f"Cannot record to {str(folder)!r}: {error.strerror}.") from None
    raise _taken(folder)


def _taken(folder: Path) -> UsageError:
    return UsageError(
        f"{str(folder)!r} already holds something, and a recording never overwrites. "
        "Set path to a new folder."
    )


class Writer:
    """Owns a recording's folder, and the batches of the shard in hand."""

    def __init__(self, folder: Path, about: dict[str, Any], shard_bytes: float) -> None:
        self.samples = 0
        """Samples taken so far, in finished shards or not."""
        self._folder, self._shard_bytes = folder, shard_bytes
        self._manifest: dict[str, Any] = {"format": FORMAT, "version": VERSION}
        self._manifest.update(complete=False, shards=0, samples=0, **about)
        self.broken: UsageError | None = None
        """The failure that ended the recording, if one did."""
        self._joinable: bool
        self._example: Samples | None = None
        self._start_shard()
        self.earlier: list[torch.Tensor] = []
        """The indices in the shards that this recorder finished before a restart."""
        self.is_complete = False
        if is_own(folder, about["recorder"]):
            self._take_up()
            return
        check_unused(folder, about["recorder"])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / MANIFEST).touch(exist_ok=False)  # Of two recorders, one fails here.
        except FileExistsError:
            raise _taken(folder) from None
        except OSError as error:
            raise self._failed(error) from None
        with self._writing():
            self._write_manifest()

    def add(
        self, batch: Any, count: int, indices: Sequence[int] = (), *, cuttable: bool = True
    ) -> None:
        """Take a copy of `batch`, which holds `count` samples."""
        if self.broken:  # Going on would leave a hole in the recording.
            raise self.broken
        check_sendable(batch)
        name = str(len(self._counts))
        packer = Packer(name)
        text = json.dumps(packer.pack(batch)).encode()
        packer.tensors[f"{name}.json"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        if not self._counts:
            self._began = time.monotonic()
        self._tensors.update(packer.tensors)
        self._bytes += sum(tensor.nbytes for tensor in packer.tensors.values())
        self._joinable = self._joinable and cuttable and self._joins(batch, count)
        self._counts.append(count)
        self._indices += indices
        self.samples += count
        if (
            self._bytes >= self._shard_bytes
            or len(self._tensors) >= _SHARD_TENSORS
            or time.monotonic() - self._began >= _SHARD_SECONDS
        ):
            self._finish_shard()

    def finish(self, complete: bool, info: dict[str, Any]) -> None:
        """Write the shard in hand and the totals. A recording of nothing is removed."""
        if self.samples > self._manifest["samples"]:
            self._finish_shard()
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

    def _start_shard(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._counts: list[int] = []
        self._indices: list[int] = []
        self._bytes = 0
        self._joinable = True

    def _finish_shard(self) -> None:
        metadata = {"samples": json.dumps(self._counts), "joinable": json.dumps(self._joinable)}
        self._tensors["indices"] = torch.tensor(self._indices, dtype=torch.int64, device="cpu")
        data = safetensors.torch.save(self._tensors, metadata)
        with self._writing():
            write_durably(self._folder / shard_name(self._manifest["shards"]), data)
        self._manifest.update(shards=self._manifest["shards"] + 1, samples=self.samples)
        self._start_shard()

    def _write_manifest(self) -> None:
        text = json.dumps(self._manifest, indent=2, default=repr, skipkeys=True)
        write_durably(self._folder / MANIFEST, f"{text}\n".encode())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.broken = self._failed(error)
            self._abandon()
            raise self.broken from None

    def _abandon(self) -> None:
        """Finished shards stay. Without one, the folder is free for another try."""
        if not (self._folder / shard_name(0)).exists():
            with contextlib.suppress(OSError):
                (self._folder / MANIFEST).unlink()

    def _failed(self, error: OSError) -> UsageError:
        kept = self._manifest["samples"]
        return UsageError(
            f"Cannot record to {str(self._folder)!r}: {error.strerror}. "
            + (f"Its {kept} samples in finished shards can be played back. " if kept else "")
            + "Set path to a new folder on a writable disk with room."
        )
