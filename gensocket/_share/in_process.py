"""A stream that one of its runs serves from threads, and another once that run has ended."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from gensocket._base.errors import ProducerError, StreamNotFound
from gensocket._share.fingerprint import Fingerprint
from gensocket._share.order import is_plain_shuffle
from gensocket._wire.address import NameTaken, is_live
from gensocket.consumer import Consumer
from gensocket.server import Server

_COPIED_BYTES = 2**27


class InProcess:
    """Its name holds a fingerprint, so runs with other data never meet."""

    def __init__(self, source: Any, found: Fingerprint, label: str | None, **options: Any) -> None:
        """`options` are for `Server`. Only a label can vouch for what cannot be compared."""
        digest = os.urandom(6) if found.unseen and not label else found.digest[:6]
        stem = re.sub(r"\W+", "_", label or "shared", flags=re.ASCII)
        self.name = f"{stem[:48]}-{digest.hex()}"
        self._source, self._options = source, options
        self._servers = contextlib.ExitStack()
        Finalize(self, self._servers.close, exitpriority=0)

    def start(self, deadline: float) -> bool:
        """Serve the stream, unless another run does. Says whether it did."""
        if not is_live(self.name):
            self.close()
            with contextlib.suppress(NameTaken):
                self._servers.enter_context(Server(self._source, self.name, **self._options))
                return True
        return False

    def close(self) -> None:
        self._servers.close()

    def died(self) -> ProducerError:
        return ProducerError(f"The server of stream {self.name!r} ended as it started.")

    def late(self) -> StreamNotFound:
        return StreamNotFound(f"The run that serves stream {self.name!r} does not answer.")


def _data(loader: Any) -> tuple[Any, dict[str, Any]]:
    batches = loader.batch_sampler
    options = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
    options |= {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
    return loader.dataset, options


def can_join_late(source: Any) -> bool:
    if type(source) is not DataLoader or type(source.batch_sampler) is not BatchSampler:
        return False
    is_shuffled = is_plain_shuffle(source.batch_sampler.sampler)
    return is_shuffled and not Fingerprint(_data(source)).unseen


class AnyOrder:
    """A shuffled DataLoader that is read from a stream. Each pass looks at the loader again."""

    def __init__(self, loader: Any, label: str | None, seed: int, attach: Any) -> None:
        self._loader, self._label, self._seed, self._attach = loader, label, seed, attach
        self._digest = b""
        self._run: Consumer | None = None

    def __iter__(self) -> Iterator[Any]:
        found = Fingerprint((data := _data(self._loader), self._seed))
        if self._run is None or found.digest != self._digest:
            self.close()
            # Others must not get what this run changes later, so a copy is served.
            kept = {
                key: one.copy() if type(one) in (list, dict) else one
                for key, one in found.uncopied.items()
                if getattr(one, "nbytes", _COPIED_BYTES) >= _COPIED_BYTES
            }
            dataset, options = copy.deepcopy(data, kept)
            for speed in ("num_workers", "prefetch_factor", "multiprocessing_context"):
                options[speed] = getattr(self._loader, speed)
            served = DataLoader(dataset, shuffle=True, **options)
            self._run = self._attach(InProcess(served, found, self._label, seed=self._seed))
            self._digest = found.digest
        return iter(self._run)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def close(self) -> None:
        """Leave the stream. If this run was serving it, another takes over."""
        if self._run is not None:
            self._run.close()
        self._run = None
