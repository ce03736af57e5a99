"""A trainer's connection to a stream's name, which may be served by one server after another."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

from gensocket._base.errors import (
    GensocketError,
    ProducerError,
    ProducerLost,
    StreamEnded,
    StreamNotFound,
    UsageError,
)
from gensocket._client.inbox import Inbox
from gensocket._client.shard import Seat
from gensocket._client.slots import Slots
from gensocket._schedule.members import Terms
from gensocket._wire import ledger, protocol
from gensocket._wire.connection import Connection

log = logging.getLogger("gensocket")
_ATTACH_TIMEOUT = 30.0
_ATTEMPT = 0.25
_SPEED_KEYS = ("num_workers", "workers", "prefetch", "prefetch_factor", "cache_gb", "compile")
"""A producer's options that leave its data as it is."""


class Link:
    inbox: Inbox
    seat: Seat
    terms: Terms
    """Those that it is attached with. After a restart they may differ until the pass ends."""

    def __init__(
        self,
        name: str,
        label: str,
        terms: Terms,
        slots: Slots,
        timeout: float,
        patience: float | None,
        revive: Callable[[], None] | None,
    ) -> None:
        self.name = name
        self.slots = slots
        self.patience = patience
        self.is_new = False
        """Whether the server has yet to learn where this trainer is."""
        self.account = ledger.Account()
        """What the last server promised this rank's job."""
        self._label = label
        self._own_terms = terms
        self._timeout = timeout
        self._revive = revive
        self._ledger: ledger.Ledger | None = None
        self._known: protocol.Description | None = None
        self._failure: GensocketError | None = None
        self._closed = False

    @property
    def usual_terms(self) -> Terms:
        job, world_size = self.seat.job, self.seat.world_size
        return dataclasses.replace(self._own_terms, job=job, world_size=world_size)

    def attach(self, seat: Seat) -> None:
        if self.patience is not None and self._own_terms.skip and seat.world_size > 1:
            raise UsageError(
                "After a restart the ranks of a job would skip different batches, so reconnect "
                "does not combine with shard and on_lag='skip'. Use on_lag='own_pace' or 'wait'."
            )
        self.seat, deadline = seat, time.monotonic() + self._timeout
        while True:
            try:
                return self._connect(self.usual_terms, self._timeout)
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

    def describe(self, *, fields: bool = False) -> protocol.Description:
        while self._failure is None:
            try:
                return self.inbox.describe(fields=fields)
            except GensocketError as error:
                if not self.can_recover(error):
                    raise
            self.reconnect(self.terms)
        raise self._failure

    def read_ledger(self) -> None:
        if self._ledger is not None and self.inbox.connection.is_lost:
            self.account = self._ledger.read()

    def reconnect(self, terms: Terms) -> None:
        """Attach anew, to this server or the next. Raises if none comes, or it has other data."""
        assert self.patience is not None
        self.read_ledger()
        self._known = self.inbox.description or self._known
        if self._known is not None and self.inbox.number:  # It has started, and waits for no mate.
            self._own_terms = dataclasses.replace(self._own_terms, cohort=None)
            terms = dataclasses.replace(terms, cohort=None)
        if is_lost := self.inbox.connection.is_lost:
            text = "Stream %r lost its server. Waiting up to %g s for the next."
            log.log(
                logging.INFO if self._revive else logging.WARNING, text, self.name, self.patience
            )
        deadline = time.monotonic() + self.patience
        while not self._closed:
            if self._revive is not None and is_lost:
                self._revive()
            try:
                self._connect(terms, _ATTEMPT)
                self.is_new = True
                self.inbox.describe()
                return self.check_data()
            except (StreamNotFound, StreamEnded, ProducerLost):
                is_lost = True
                if time.monotonic() > deadline:
                    raise self.fail(
                        ProducerLost(
                            f"Stream {self.name!r} lost its server, and no other came within "
                            f"{self.patience:g} s. Start it again sooner, or raise reconnect."
                        )
                    ) from None
        raise GensocketError(f"This Consumer of stream {self.name!r} is closed.")

    def check_data(self) -> None:
        """Raise if this server differs from the last, as far as both have described themselves."""
        if self._known is None or self.inbox.description is None:
            return
        old, new = _facts(self._known), _facts(self.inbox.description)
        # `share` starts a server only on the same data, whose first batch may have other fields.
        if self._revive is not None:
            old.pop("fields", None)
        for name in (name for name in old if name in new and old[name] != new[name]):
            raise self.fail(
                UsageError(
                    f"Stream {self.name!r} came back with other data: its {name} was "
                    f"{old[name]!r:.200}, and is {new[name]!r:.200}. Start its server as before, "
                    "or make a new Consumer."
                )
            )

    def fail(self, error: GensocketError) -> GensocketError:
        """Leave the stream for good, so as to hold no one up."""
        self._failure = error
        self._leave()
        return error

    def close(self) -> None:
        self._closed = True
        self._leave()
        self.slots.close()

    def _leave(self) -> None:
        if hasattr(self, "inbox"):
            self.inbox.connection.close()
        if self._ledger is not None:
            self._ledger.file.close()
            self._ledger = None

    def _connect(self, terms: Terms, timeout: float) -> None:
        connection, book = Connection(self.name, timeout), None
        try:
            # A failed source is reported where a DataLoader would report it: on first use.
            with contextlib.suppress(ProducerError):
                rank = self.seat.rank if terms.world_size > 1 else 0
                attach = protocol.Attach(self._label, terms, rank)
                connection.request(attach, protocol.Attached, max(self._timeout, _ATTACH_TIMEOUT))
                if self.patience is not None and terms.world_size > 1:
                    book = ledger.Ledger(connection.fetch(ledger.BLOCK, False)[1])
        except BaseException:
            connection.close()
            raise
        self._leave()
        self.inbox, self.terms, self._ledger = Inbox(connection), terms, book
        self.slots.use(connection)
        if self._closed:  # By another thread, meanwhile.
            self._leave()


def _facts(stream: protocol.Description) -> dict[str, Any]:
    """What two servers of the same data agree on."""
    info, traits = stream.info, stream.traits
    facts = {"seed": info["seed"], "classes": info["classes"]}
    if traits.size:
        facts |= {"size": traits.size, "batch size": traits.batch_size}
    if "fields" in info:
        facts["fields"] = {name: field["dtype"] for name, field in info["fields"].items()}
    if isinstance(config := info["config"], dict) and "producer" in config:
        facts |= _options(config["producer"], "producer")
    facts["source or order"] = stream.identity
    return facts | {f"trait {name}": value for name, value in dataclasses.asdict(traits).items()}


def _options(config: Any, path: str) -> dict[str, Any]:
    if not isinstance(config, dict):
        return {path: config}
    parts = (_options(v, f"{path}.{key}") for key, v in config.items() if key not in _SPEED_KEYS)
    return {name: value for part in parts for name, value in part.items()}
