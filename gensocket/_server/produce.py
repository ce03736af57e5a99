"""The thread that runs the source. All of the producer's methods are called from here."""

import logging
import queue
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from gensocket._base.errors import UsageError
from gensocket._base.signals import Terminated
from gensocket._batch import fields
from gensocket._memory import runtime
from gensocket._memory.recycle import keep_freed_batches
from gensocket._schedule.slots import Batch
from gensocket._schedule.supply import Task
from gensocket._server.source import Source
from gensocket._server.stream import Stream
from gensocket._source.learner import OUT_OF_TURN, Weights
from gensocket._source.source_copies import NoCopy
from gensocket._wire.listener import Client
from gensocket._wire.protocol import Answer, Record, Remake, Renew, StreamInfo

log = logging.getLogger(__name__)
_INFO_INTERVAL = 2.0
_QUICK = 0.00015
_OUR_FOLDER = str(Path(__file__).parent)


class ProducerLoop:
    def __init__(self, stream: Stream, source: Source) -> None:
        self.error: BaseException | None = None
        self.set_up: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stream = stream
        self._source = source
        self._described_at = 0.0
        self._is_described = True
        """Whether `info` has been asked since the latest batch."""
        self._own_slots: dict[Client, int] = {}
        """Where each publisher gets the batches that are made again for it."""
        self._callers_gpu = runtime.chosen_index()
        """Each thread has its own current GPU, and a new one starts on the first."""

    def run(self) -> None:
        """Make batches until the stream stops or the source raises."""
        try:
            self._setup()
            self.set_up.put(None)
            while not self._stream.stopping:
                if (task := self._stream.next_task()) is not None:
                    self._make(task)
                elif self._stream.questions:
                    self._answer()
                elif not (self._is_described or self._stream.stopping):
                    self._describe()
        except (KeyboardInterrupt, Terminated):
            self._stream.stop()
            raise
        except BaseException as error:
            self._fail(error)
            # The error is kept, and its frames would keep a DataLoader's workers running.
            traceback.clear_frames(error.__traceback__)
        finally:
            self.set_up.put(None)
            self._stream.timing.close()
            try:
                self._source.close()
            except Exception as error:
                if self.error is None:
                    log.exception("The producer's close() raised.")
                    self.error = error

    def _setup(self) -> None:
        stream = self._stream
        keep_freed_batches()
        self._source.setup(self._choose_device())
        stream.epoch_size = self._source.size
        self._describe()
        with stream.lock:
            stream.scheduler.ready(self._source.spec)
            stream.ring()

    def _choose_device(self) -> torch.device:
        if self._stream.gpu is not None:
            return runtime.select(self._stream.gpu)
        # Selecting makes a context, which a source on the CPU should not pay for by default.
        gpu = runtime.select(self._callers_gpu) if self._callers_gpu else torch.device("cuda")
        wants_gpu = self._stream.options.device is None
        return gpu if wants_gpu and runtime.any_gpu() else torch.device("cpu")

    def _answer(self) -> None:
        stream, source = self._stream, self._source
        client, asked, reply = stream.questions[0]
        if isinstance(asked, Renew):
            stream.weights[OUT_OF_TURN] = stream.weights.get(asked.publisher, Weights())
            value: Any = self._renew(client, asked)
            stream.weights.pop(OUT_OF_TURN, None)
        else:
            value = source.remake_first() if isinstance(asked, Remake) else source.uncut(asked)
        with stream.lock:
            stream.questions.popleft()
            stream.ring(partial(reply, Answer(value), client))

    def _renew(self, client: Client, asked: Renew) -> Record | None:
        stream, slots = self._stream, self._own_slots
        if client not in slots:
            gone = next((other for other in slots if not other.is_open), None)
            with stream.lock:
                slots[client] = slots.pop(gone) if gone else stream.scheduler.slots.take()[0]
            stream.pool.retire(slots[client])
        return self._source.renew(asked, slots[client])

    def _make(self, task: Task) -> None:
        stream, source, began = self._stream, self._source, time.monotonic()
        knew_facts = bool(source.facts)
        if task.replace:
            stream.pool.retire(task.slot)
        try:
            batch = source.make(task)
        except NoCopy as error:
            with stream.lock:
                stream.scheduler.give_up(str(error))
                stream.ring()
            return
        if source.facts and not knew_facts:
            self._describe()
        try:
            if batch is not None and batch.last and batch.payload:
                source.check_last(task, batch)
        except Exception:
            # The batch is good. At a stop it is withheld, since a trainer that had it would not
            # know that its epoch is over, and would ask the next server for a batch past the end.
            self._publish(batch, began)
            raise
        self._publish(batch, began)

    def _publish(self, batch: Batch | None, began: float) -> None:
        stream, now, self._is_described = self._stream, time.monotonic(), False
        # First, so that what the epoch's end brought reaches a trainer with its last batch.
        if (batch and batch.last) or now - self._described_at > _INFO_INTERVAL:
            self._describe()
        with stream.lock:
            stream.made.add(batch.payload[1] if batch and batch.payload else 0, now)
            stream.scheduler.made(batch)
            stream.is_quick = now - began < _QUICK
            if not (stream.is_quick and stream.will_look):
                stream.ring()

    def _describe(self) -> None:
        stream, source = self._stream, self._source
        info = fields.plain(
            {
                "classes": None,
                **source.producer.info(),
                "name": stream.options.name,
                "size": source.size,
                "batch_size": source.batch_size,
                "endless": source.spec.endless,
                "seed": stream.options.seed or 0,
                "config": stream.options.config,
            }
        )
        description = StreamInfo(
            source.spec,
            source.size,
            source.batches,
            source.batch_size,
            source.identity,
            stream.run,
            info | source.facts,
            source.first,
            bool(source.whole),
            stream.learner,
        )
        self._described_at, self._is_described = time.monotonic(), True
        old = stream.description
        if old is None or msgspec.msgpack.encode(old) != msgspec.msgpack.encode(description):
            with stream.lock:
                stream.description = description
                stream.ring()

    def _fail(self, error: BaseException) -> None:
        with self._stream.lock:
            if not self._stream.stopping:
                self.error = error
                self._stream.scheduler.fail(explain(error))
                self._stream.ended.set()
                self._stream.ring()


def explain(error: BaseException) -> str:
    """A mistake in options or files as its message, and any other error with its traceback."""
    if isinstance(error, UsageError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
