"""A pass that goes on across servers. Whoever reads its records sees no seam."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gensocket._base.errors import GensocketError, ProducerLost
from gensocket._client.inbox import PassReader
from gensocket._client.link import Link
from gensocket._client.progress import Progress
from gensocket._client.state import lineage_at
from gensocket._client.witness import Witness
from gensocket._schedule.members import Position, Resume, Terms
from gensocket._schedule.window import Mark, following
from gensocket._source.order import Lineage
from gensocket._wire.ledger import Account
from gensocket._wire.protocol import Record, Started


class RejoiningReader:
    """Stands for a `PassReader`.

    A rank finishes an interrupted pass apart from its job, since the other ranks may be waiting
    for it in a collective call, and so cannot come along.
    """

    def __init__(
        self,
        link: Link,
        resume: Resume | None,
        witness: Witness,
        passes: int,
        next_pass: Callable[[], Resume | None],
    ) -> None:
        """`next_pass` says where a new pass would begin, for a server that does not know."""
        self.progress: Progress | None = None
        self.has_rejoined = False
        self._link = link
        self._resume = resume
        self._witness = witness
        self._passes = passes
        self._next_pass = next_pass
        self._reader: PassReader | None = None
        self._views: Any = None
        self._lineages: dict[int, Lineage] = {}

    @property
    def lineages(self) -> dict[int, Lineage]:
        return self._lineages | (self._reader.lineages if self._reader else {})

    def start(self) -> Started:
        link = self._link
        link.account = Account()
        if link.terms != link.usual_terms:
            link.reconnect(link.usual_terms)
        while True:
            resume = self._resume or (self._next_pass() if link.is_new else None)
            try:
                started = self._ask(resume)
                break
            except GensocketError as error:
                number, terms = link.inbox.number, self._terms_after(error)
            link.read_ledger()
            promised = link.account.started
            if promised is not None and promised.number == number and link.account.batches:
                started, self._reader = promised, None  # Other ranks may have begun it.
                break
            link.account = Account()
            link.reconnect(terms)
            link.account = Account()
        if resume is not None and resume.rejoins:
            started = Started(started.number, resume.position, started.until, False, False)
        self._started, self._next = started, started.position[0]
        return started

    def next(self) -> Record:
        terms = self._link.terms
        while True:
            try:
                if self._reader is None or self._link.inbox.connection.is_lost:
                    self._rejoin(terms)
                record = self._read()
                break
            except GensocketError as error:
                terms = self._terms_after(error)
                self._lineages, self._reader = self.lineages, None
        self._next = following(record.mark, record.last)
        if self.progress is not None:
            self.progress.see(record)
        return record

    def views(self, record: Record) -> Any:
        """Of the latest record. They were mapped while it could still be asked for again."""
        return self._views

    def release(self, mark: Mark) -> None:
        if self._reader is not None:
            self._reader.release(mark)

    def check(self) -> None:
        try:
            if self._reader is not None:
                self._reader.check()
        except GensocketError as error:
            if not self._link.can_recover(error):
                raise

    def stop(self, position: Position | None, finished: bool, borrowed: Mark | None) -> None:
        self._views = None
        if self._reader is not None:
            self._reader.stop(position, finished, borrowed)

    def _ask(self, resume: Resume | None) -> Started:
        link = self._link
        if resume is not None and resume.rejoins:
            mark = self._witness.rewind(resume.position[0], link.describe().traits)
            if mark != resume.position[0]:
                resume = dataclasses.replace(resume, position=(mark, 0))
            if link.terms.skip and self._witness.is_checking:  # It must miss none of these.
                link.reconnect(self._at_own_pace())
        self._reader = PassReader(link.inbox, link.slots, resume, pull=link.terms.skip)
        started = self._reader.start()
        link.check_data()
        self.has_rejoined, link.is_new = self.has_rejoined or link.is_new, False
        return started

    def _read(self) -> Record:
        """The next record that the pass has not had."""
        reader, traits = self._reader, self._link.describe().traits
        assert reader is not None
        while True:
            record = reader.next()
            self._views = None if record.slot is None else reader.views(record)
            if not self._witness.see(record, self._views, traits):
                raise self._lost("its source gave other batches when it was iterated again")
            if record.mark >= self._next:
                return record
            reader.release(following(record.mark, record.last))

    def _rejoin(self, terms: Terms) -> None:
        link, mark, until = self._link, self._next, self._started.until
        self._lineages, self._reader, self._views = self.lineages, None, None
        link.reconnect(dataclasses.replace(terms, job=None, world_size=1))
        known, script = self._lineages | link.account.lineages, None
        traits = link.describe().traits
        if link.seat.world_size > 1:
            script = tuple(batch for batch in link.account.batches if batch[0] >= mark)
            self._witness.rewind(mark, traits)
            if not (traits.indexed or self._witness.is_checking or traits.repeats):
                raise self._lost("nothing shows that its source gives every rank the same batches")
        if (traits.endless or traits.one_shot) and not traits.indexed and link.terms.skip:
            raise self._lost("its source cannot seek")
        if self._resume is not None and self._started.resumed:
            known = {self._resume.position[0][0]: self._resume.lineage} | known
        resume = Resume(
            (mark, 0),
            until,
            lineage_at(mark, until, known),
            self._passes,
            self.progress.ahead() if self.progress else None,
            rejoins=True,
            later=known.get(mark[0] + 1),
            script=script,
        )
        self._ask(resume)

    def _terms_after(self, error: GensocketError) -> Terms:
        """The terms to attach with next. Raises `error` if that would not help."""
        link = self._link
        if link.can_recover(error):
            return link.terms
        if link.inbox.connection.ending == "lost" and not link.terms.own_pace:
            return self._at_own_pace()
        raise error

    def _at_own_pace(self) -> Terms:
        """For a place that the others' iterator has passed."""
        if self._link.describe().traits.no_own_pace:
            raise self._lost("its source cannot go back to where this trainer was")
        # A job's next pass attaches under its usual name before it leaves this one.
        job = self._link.terms.job and f"{self._link.terms.job} (at its own pace)"
        return dataclasses.replace(self._link.terms, own_pace=True, skip=False, job=job)

    def _lost(self, why: str) -> GensocketError:
        return self._link.fail(
            ProducerLost(
                f"Stream {self._link.name!r} came back, but this pass cannot be finished: {why}. "
                "Serve an indexed source, or derive the order from the seed and the epoch."
            )
        )
