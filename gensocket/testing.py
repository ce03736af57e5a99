"""The contract test that every producer should pass."""

import contextlib
import gc
import itertools
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import numpy as np
import torch

from gensocket._base.errors import UsageError
from gensocket._batch.compare import check_sendable, difference
from gensocket._batch.tree import copy_batch, key_name, leaves
from gensocket._source.chain import chain, may_cut
from gensocket._source.iterators import opened
from gensocket._source.order import epoch_batches, epoch_requests, epoch_size
from gensocket._source.stage import Stage, is_one_shot, splitter_for, stated_batch_size
from gensocket.producer import Producer

__all__ = ["check_producer"]

_READ_AHEAD_LIMIT = 2_000
_CLEANUP_SECONDS = 1.0


def check_producer(
    factory: Callable[[], Producer],
    *,
    tolerance: float = 0.0,
    batches: int = 3,
    max_samples: int = 10_000,
    device: str | torch.device = "cpu",
    seed: int = 0,
    per_batch: bool = False,
) -> None:
    """Raise `AssertionError`, naming the rule, if a producer breaks the `Producer` contract.

    It checks that batches can be sent, that the seed fixes them, that `size` and `endless` are
    true, that an index gives the same sample in any batch, that no stage changes its source's
    tensors, and that `close` leaves no thread, process or open file.

    Args:
        factory: returns a new producer, not yet set up, each time that it is called.
        tolerance: how far two floats may differ and count as the same. Models round
            differently at different batch sizes.
        batches: how many batches of an epoch to compare.
        max_samples: the longest epoch to count. Of a longer one, only the start is read, and the
            last index if there is one.
        device, seed: what `setup` is given.
        per_batch: a sample may depend on its batch, as under a stage that draws once per batch
            or mixes rows. The same indices must still give the same batch.
    """
    if isinstance(factory, Producer) or not callable(factory):
        raise UsageError("Pass a function that makes the producer: check_producer(lambda: Mine()).")
    if batches < 1:
        raise UsageError(f"batches must be at least 1, not {batches}.")
    unused, first, second = made = factory(), factory(), factory()
    for producer in made:
        _need(isinstance(producer, Producer), f"{producer!r} is not a gensocket.Producer")
    _need(first is not second, "the factory must return a new producer each time")
    try:
        unused.close()
    except Exception as error:
        raise AssertionError(
            f"close() must work when setup() did not finish, but raised {error!r}"
        ) from error

    with _running(first, device, seed), contextlib.ExitStack() as stack:
        for kind in {type(part) for part in chain(first) if isinstance(part, Stage)}:
            stack.enter_context(mock.patch.object(kind, "transform", _watched(kind.transform)))
        _check_attributes(first)
        expected = [_start(first, seed, epoch, batches) for epoch in _epochs(first)]

    # Libraries start threads and open files on first use, so only the second run is watched.
    before = _resources()
    with _running(second, device, seed):
        for epoch, old in enumerate(expected):
            new = _start(second, seed, epoch, batches)
            _need_same(old, new, tolerance, "the same seed must give the same batches")
        if second.indexed:
            _check_indices(second, seed, tolerance, per_batch)
        _check_size(second, seed, max_samples)
    deadline = time.monotonic() + _CLEANUP_SECONDS
    while (left := _resources() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    _need(not left, f"close() must free what the producer took, but left: {sorted(left)}")


@contextlib.contextmanager
def _running(producer: Producer, device: str | torch.device, seed: int) -> Iterator[None]:
    with contextlib.closing(producer):
        producer.setup(torch.device(device), seed)
        try:
            yield
        except IndexError as error:
            if not producer.indexed:
                raise
            raise AssertionError(
                f"size is {producer.size}, but an index within it raised {error!r}"
            ) from error


def _watched(transform: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def watched(stage: Stage, batch: Any) -> Any:
        held = {path: leaf for path, leaf in leaves(batch) if _is_dense(leaf)}
        before = copy_batch(held)
        result = transform(stage, batch)
        for path, leaf in held.items():
            _need(
                not difference(before[path], leaf),
                f"a stage must leave its source's tensors alone, but {type(stage).__name__} "
                f"changed {key_name(path)} in place. Write x = x * 2 for x.mul_(2), or clone it",
            )
        return result

    return watched


def _is_dense(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_nested or value.is_quantized)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _need(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _need_same(
    ours: list[Any], theirs: list[Any], tolerance: float, rule: str, fix: str = ""
) -> None:
    _need(len(ours) == len(theirs), f"{rule}, but there are {len(ours)}, then {len(theirs)}")
    for old, new in zip(ours, theirs, strict=True):
        found = difference(old, new, tolerance)
        _need(not found, f"{rule}, but {found}{fix}")


def _check_attributes(producer: Producer) -> None:
    for name in ("batch_size", "size"):
        value = getattr(producer, name)
        valid = (isinstance(value, int) and value > 0) or (name == "size" and value is None)
        _need(valid, f"{name} must be a positive int, not {value!r}")
    info = producer.info()
    _need(isinstance(info, dict), f"info() must return a dict, not {info!r}")
    try:
        msgspec.msgpack.encode(info)
    except TypeError as error:
        raise AssertionError(f"info() must hold plain data: {error}") from error


def _epochs(producer: Producer) -> range:
    endless = producer.size is None if producer.indexed else producer.endless
    return range(1 if endless or is_one_shot(producer) else 2)


def _start(producer: Producer, seed: int, epoch: int, count: int) -> list[Any]:
    """The first batches of an epoch, which is then abandoned, as a server may do."""
    if producer.indexed:
        source = producer.make_many(_guarded(epoch_requests(producer, seed, epoch)), epoch)
    else:
        source = iter(producer.batches(epoch))
    found = _take(source, count)
    _need(found, f"epoch {epoch} must have a batch, but is empty")
    if producer.endless and not producer.indexed:
        _need(len(found) == count, f"endless is set, but batches() ended after {len(found)}")
    return found


def _guarded(requests: Iterable[list[int]]) -> Iterator[list[int]]:
    for number, request in enumerate(requests):
        _need(number < _READ_AHEAD_LIMIT, "make_many must not read all of its requests first")
        yield request


def _take(source: Iterable[Any], count: int) -> list[Any]:
    """Copies of the first batches: a producer may reuse its memory."""
    with opened(source) as batches:
        return [_copy(batch) for batch in itertools.islice(batches, count)]


def _copy(batch: Any) -> Any:
    try:
        check_sendable(batch)
    except UsageError as error:
        raise AssertionError(str(error)) from None
    return copy_batch(batch)


def _check_indices(producer: Producer, seed: int, tolerance: float, per_batch: bool) -> None:
    splitter = splitter_for(producer)

    def samples(requests: list[list[int]]) -> list[Any]:
        made = _take(producer.make_many(iter(requests), 0), len(requests) + 1)
        _need(len(made) == len(requests), "make_many must yield one batch per request")
        if not splitter.rows_are_samples:
            return made
        rows = []
        for request, batch in zip(requests, made, strict=True):
            try:
                found = splitter.split(batch, len(request))
            except UsageError as error:
                raise AssertionError(f"a batch must have one row per index, but {error}") from None
            found.constants = dict.fromkeys(found.constants)  # They may depend on the batch.
            rows += [found.take([row]).batch() for row in range(found.count)]
        short = len(rows) < sum(map(len, requests)) and producer.info().get("skipped")
        _need(
            short or len(rows) == sum(map(len, requests)),
            f"a batch must have one sample per index, but {requests} gave {len(rows)}",
        )
        return rows

    indices = next(epoch_requests(producer, seed, 0))
    if producer.size is not None and producer.size - 1 not in indices:
        indices[-1] = producer.size - 1
    whole = samples([indices])
    if per_batch or not splitter.rows_are_samples:
        again = samples([indices])
        _need_same(whole, again, tolerance, "the same indices must give the same batch")
        return
    fix = ""
    if any(isinstance(part, Stage) for part in chain(producer)):
        fix = ". If a stage draws once per batch or mixes rows, pass per_batch=True"
    for how, again in {
        "in reverse order": samples([indices[::-1]])[::-1],
        "in smaller batches": samples([part for part in (indices[:1], indices[1:]) if part]),
    }.items():
        _need_same(whole, again, tolerance, f"an index must give the same sample {how}", fix)


def _check_size(producer: Producer, seed: int, max_samples: int) -> None:
    size = epoch_size(producer)
    if size is None or not may_cut(producer):
        return
    if size > max_samples:
        warnings.warn(f"size={size} was not counted: raise max_samples to do so.", stacklevel=3)
        return
    splitter, count = splitter_for(producer), 0
    for batch in epoch_batches(producer, seed, 0):
        count += splitter.count(batch, stated_batch_size(producer))
        _need(count <= size, f"size is {size}, but an epoch has more samples")
    skips = producer.info().get("skipped")
    _need(count == size or skips, f"size is {size}, but an epoch has {count} samples")


def _resources() -> set[str]:
    """The threads, child processes and open files of this process."""
    found = {f"thread {thread.name} ({thread.ident})" for thread in threading.enumerate()}
    sockets = itertools.count(1)
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            target = os.readlink(link)
            # Sockets are only counted, because HTTP clients keep one open and renew it at will.
            is_socket = target.startswith("socket:")
            found.add(f"socket {next(sockets)}" if is_socket else f"file {target} (fd {link.name})")
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent = stat.read_bytes().rpartition(b")")[2].split()[:2]
            if int(parent) == os.getpid() and state != b"Z":
                found.add(f"process {stat.parent.name}")
    return found
