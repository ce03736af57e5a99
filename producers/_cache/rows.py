"""Each sample of a batch as bytes, and any of them as a batch again."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch

from gensocket.kit import Samples, Splitter, Unjoinable, bytes_of, leaves, map_leaves
from gensocket.producers._recording.codec import Packer, column_lists, unpack
from gensocket.producers._tensors import upload


def dumps(value: Any) -> bytes:
    """A line of JSON, and then any tensors as a safetensors file."""
    packer = Packer("")
    line = json.dumps(packer.pack(value), separators=(",", ":")).encode() + b"\n"
    return line + (safetensors.torch.save(packer.tensors) if packer.tensors else b"")


def loads(data: bytes) -> Any:
    line, _, rest = data.partition(b"\n")
    return unpack(json.loads(line), (safetensors.torch.load(rest) if rest else {}).__getitem__)


def form_of(samples: Samples) -> bytes:
    """What a `Form` is made from: one sample, and which fields were on the GPU."""
    one = samples.take([0])
    fields = {**one.columns, **one.constants}
    on_gpu = [path for path, field in fields.items() if _is_on_gpu(field)]
    return dumps([one.batch(), on_gpu])


class Form:
    """What all the samples of a source have in common: containers, types, dtypes and shapes."""

    def __init__(self, data: bytes, device: torch.device) -> None:
        batch, self._on_gpu = loads(data)
        self.lists = column_lists(batch, 1)
        """How the source's lists were read when the file was begun. They may not be marked."""
        self._example, self._device = Splitter().split(batch, 1, lists=self.lists), device
        columns = self._example.columns
        self._widths = {path: one.nbytes for path, one in columns.items() if _is_fixed(one)}
        self._loose = [path for path in columns if path not in self._widths]

    def cut(self, samples: Samples) -> list[bytes]:
        """Each sample's bytes: its rows of the tensors and arrays, and then the rest."""
        try:
            self._example.check_joins(samples)
        except Unjoinable as error:
            raise Unjoinable(
                f"A cache puts samples of different batches together, but {error}. Pad to a fixed "
                "length, or keep samples loose in a gensocket.PerSample list, and pad or add what "
                "describes a whole batch in a map stage around the cache."
            ) from error
        tables = [(bytes_of(samples.columns[path]).data, n) for path, n in self._widths.items()]
        loose = [samples.columns[path] for path in self._loose]
        rows = []
        for row in range(samples.count):
            rest = dumps([column[row] for column in loose]) if loose else b""
            fixed = [table[row * width : (row + 1) * width] for table, width in tables]
            rows.append(b"".join([*fixed, rest]))
        return rows

    def join(self, rows: Sequence[bytes]) -> Samples:
        """These samples, in new memory, and on the device where the source made them."""
        columns, start = dict(self._example.columns), 0
        views = [memoryview(row) for row in rows]
        for path, width in self._widths.items():
            like = columns[path]
            empty: Any = torch.empty if isinstance(like, torch.Tensor) else np.empty
            columns[path] = empty((len(rows), *like.shape[1:]), dtype=like.dtype)
            table = bytes_of(columns[path]).data
            for at, row in enumerate(views):
                table[at * width : (at + 1) * width] = row[start : start + width]
            start += width
        rests = [loads(bytes(row[start:])) for row in views] if self._loose else []
        for number, path in enumerate(self._loose):
            like, items = columns[path], [rest[number] for rest in rests]
            if isinstance(like, np.ndarray):
                columns[path] = np.stack(items) if items else like[:0]
            else:
                columns[path] = type(like)(items)
        constants = dict(self._example.constants)
        for path in self._on_gpu:
            fields = columns if path in columns else constants
            fields[path] = map_leaves(self._upload, fields[path])
        changes: Any = {"count": len(rows), "columns": columns, "constants": constants}
        return dataclasses.replace(self._example, **changes)

    def _upload(self, value: Any) -> Any:
        return upload(value, self._device) if isinstance(value, torch.Tensor) else value


def _is_on_gpu(field: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for _, leaf in leaves(field))


def _is_fixed(column: Any) -> bool:
    """Whether each row has as many bytes in any batch. An array of text is as wide as it needs."""
    is_numbers = isinstance(column, np.ndarray) and column.dtype.kind not in "SU"
    return is_numbers or isinstance(column, torch.Tensor)
