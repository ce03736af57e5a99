"""A trainer's connection to a stream's name, which may be served by one server after another."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gensocket._base.errors import (
    GensocketError,
    ProducerError,
    ProducerLost,
    StreamEnded,
    StreamNotFound,
    UsageError,
)
from gensocket._client.inbox import Inbox
from gensocket._client.publisher import Publisher
from gensocket._client.shard import Seat
from gensocket._client.slots import Slots
from gensocket._schedule.jobs import ReadOptions
from gensocket._wire import protocol
from gensocket._wire.connection import Connection

log = logging.getLogger("gensocket")
_T = TypeVar("_T")
_ATTACH_TIMEOUT = 30.0
_ATTEMPT = 0.25
_SPEED_KEYS = ("num_workers", "workers", "prefetch", "prefetch_factor", "cache_gb", "compile")
"""A producer's options that leave its data as it is."""


class Link:
    inbox: Inbox
    seat: Seat

    def __init__(
        self,
        name: str,
        label: str,
        options: ReadOptions,
        slots: Slots,
        timeout: float,
        patience: float | None,
        revive: Callable[[], object] | None,
    ) -> None:
        self.name = name
        self.slots = slots
        self.publisher = Publisher()
        self.patience = patience
        self.is_new = False
        """Whether the server has yet to learn where this trainer is."""
        self.has_started = False
        self.options = options
        self._label = label
        self._is_apart = False
        self._timeout = timeout
        self._revive = revive
        self._known: protocol.StreamInfo | None = None
        self._failure: GensocketError | None = None
        self._closed = False

    def attach(self, seat: Seat) -> None:
        if self.patience is not None and self.options.on_lag == "skip" and seat.world_size > 1:
            raise UsageError(
                "After a restart the ranks of a job would skip different batches, so reconnect "
                "does not combine with shard and on_lag='skip'. Use on_lag='own_pace' or 'wait'."
            )
        self.seat, self._is_apart, deadline = seat, False, time.monotonic() + self._timeout
        while True:
            try:
                return self._connect(self._timeout)
            except (StreamEnded, ProducerLost) as error:
                # That server was on its way out, and another may follow.
                is_final = isinstance(error, ProducerLost) and self.patience is None
                if is_final or time.monotonic() > deadline:
                    raise
                if self._revive is not None:
                    self._revive()

    def can_recover(self, error: BaseException) -> bool:
        """Whether `error` says that the server died or was stopped, and another is waited for."""
        is_loss = isinstance(error, (ProducerLost, StreamEnded)) and self.inbox.connection.is_lost
        return is_loss and self.patience is not None and self._failure is None

    def persist(self, attempt: Callable[[], _T]) -> _T:
        """Try again on the next server, each time that one is lost."""
        while self._failure is None:
            try:
                return attempt()
            except GensocketError as error:
                if not self.can_recover(error):
                    raise
            self._reconnect()
        raise self._failure

    def describe(self, *, fields: bool = False) -> protocol.StreamInfo:
        return self.persist(lambda: self.inbox.describe(fields=fields))

    def is_fixed(self) -> bool:
        """Whether this trainer's batches follow from the seed and its position alone."""
        options, stream = self.options, self.inbox.description or self._known
        assert stream is not None
        spec = stream.spec
        if options.order == "fixed" and spec.no_fixed:
            raise UsageError(f"Stream {self.name!r} refused this trainer. {spec.no_fixed}")
        # Nothing else would make a job's ranks agree on a new server.
        if self.patience is not None and self.seat.world_size > 1:
            return self._is_apart or not spec.no_fixed
        if options.order is not None:
            return options.order == "fixed"
        if options.on_lag == "own_pace":
            return not (spec.late_join or spec.endless)
        return spec.seeded and options.on_lag == "wait" and options.join == "auto"

    def has_other_data(self, first: int | None) -> bool:
        """Whether the first batch does not have that checksum, though it is no random one."""
        ours = self.inbox.describe(fields=True).first
        if first is None or ours in (None, first):
            return False
        return self.inbox.question(protocol.Remake()) == ours

    def _reconnect(self) -> None:
        """Attach to the next server. Raises if none comes, or it has other data."""
        assert self.patience is not None
        self._known = self.inbox.description or self._known
        # The other ranks may be waiting for this one in a collective call, and cannot come along.
        self._is_apart = self.has_started and self.seat.world_size > 1
        text = "Stream %r lost its server. Waiting up to %g s for the next."
        log.log(logging.INFO if self._revive else logging.WARNING, text, self.name, self.patience)
        deadline = time.monotonic() + self.patience
        while not self._closed:
            if self._revive is not None:
                self._revive()
            try:
                self._connect(_ATTEMPT)
                self.is_new = True
                self.inbox.describe()
                self.check_facts()
                if self._known and self._known.first and self.has_other_data(self._known.first):
                    raise self._came_back("its first batch has other values")
                return
            except (StreamNotFound, StreamEnded, ProducerLost):
                if time.monotonic() > deadline:
                    raise self.fail(
                        ProducerLost(
                            f"Stream {self.name!r} lost its server, and no other came within "
                            f"{self.patience:g} s. Start it again sooner, or raise reconnect."
                        )
                    ) from None
        raise GensocketError(f"This Consumer of stream {self.name!r} is closed.")

    def check_facts(self) -> None:
        """Raise if this server differs from the last, as far as both have described themselves."""
        if self._known is None or self.inbox.description is None:
            return
        old, new = _facts(self._known), _facts(self.inbox.description)
        for name in (name for name in old if name in new and old[name] != new[name]):
            raise self._came_back(f"its {name} was {old[name]!r:.200}, and is {new[name]!r:.200}")

    def fail(self, error: GensocketError) -> GensocketError:
        """Leave the stream for good, so as to hold no one up."""
        self._failure = error
        self._leave()
        return error

    def close(self) -> None:
        self._closed = True
        self._leave()
        self.slots.close()
        self.publisher.close()

    def _leave(self) -> None:
        if hasattr(self, "inbox"):
            self.inbox.connection.close()

    def _came_back(self, how: str) -> GensocketError:
        text = f"Stream {self.name!r} came back with other data: {how}."
        return self.fail(UsageError(f"{text} Start its server as before, or make a new Consumer."))

    def _connect(self, timeout: float) -> None:
        seat = Seat() if self._is_apart else self.seat
        options = dataclasses.replace(
            self.options,
            job=seat.job,
            world_size=seat.world_size,
            cohort=None if self.has_started else self.options.cohort,
            apart=self._is_apart,
        )
        connection = Connection(self.name, timeout)
        try:
            # A failed source is reported where a DataLoader would report it: on first use.
            with contextlib.suppress(ProducerError):
                attach = protocol.Attach(self._label, options, seat.rank)
                connection.request(attach, protocol.Attached, max(self._timeout, _ATTACH_TIMEOUT))
        except BaseException:
            connection.close()
            raise
        self._leave()
        self.inbox = Inbox(connection)
        self.slots.use(connection)
        if self._closed:  # By another thread, meanwhile.
            self._leave()


def _facts(stream: protocol.StreamInfo) -> dict[str, Any]:
    """What two servers of the same data agree on."""
    info, spec = stream.info, stream.spec
    facts = {"seed": info["seed"], "classes": info["classes"]}
    if spec.size:
        facts |= {"size": spec.size, "batch size": spec.batch_size}
    if "fields" in info:
        facts["fields"] = {name: field["dtype"] for name, field in info["fields"].items()}
    if isinstance(config := info["config"], dict) and "producer" in config:
        facts |= _options(config["producer"], "producer")
    facts["source or order"] = stream.identity
    return facts | dataclasses.asdict(spec)


def _options(config: Any, path: str) -> dict[str, Any]:
    if not isinstance(config, dict):
        return {path: config}
    parts = (_options(v, f"{path}.{key}") for key, v in config.items() if key not in _SPEED_KEYS)
    return {name: value for part in parts for name, value in part.items()}
