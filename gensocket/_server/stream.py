"""What the server's two threads share."""

import os
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gensocket._base import checks
from gensocket._base.limits import MAX_SLOTS, MAX_TRAINERS
from gensocket._memory.devices import gpu_index
from gensocket._memory.pool import Pool, Stored
from gensocket._schedule.scheduler import Rules, Scheduler
from gensocket._schedule.supply import Task
from gensocket._server.timing import Timing
from gensocket._source.learner import LearnerSpec, Weights
from gensocket._wire.address import check_name
from gensocket._wire.protocol import StreamInfo

_WINDOW = 3.0
_SPACING = 0.25
_REST = 0.25


class Meter:
    """Counts, and knows the rate over the last few seconds or the last two events if longer."""

    def __init__(self, now: float) -> None:
        self.total = 0
        self._points = deque([(now, 0)])

    def add(self, amount: int, now: float) -> None:
        self.total += amount
        if now - self._points[-1][0] >= _SPACING:
            self._points.append((now, self.total))
            while len(self._points) > 3 and now - self._points[1][0] > _WINDOW:
                self._points.popleft()

    def rate(self, now: float) -> float:
        then, total = self._points[0]
        for point in list(self._points)[1:-2]:
            if now - point[0] > _WINDOW:
                then, total = point
        if len(self._points) > 1:
            gap = self._points[-1][0] - self._points[-2][0]
            if now - self._points[-1][0] > max(_WINDOW, 3 * gap):
                return 0.0
        return (self.total - total) / (now - then) if now > then else 0.0


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `serve`, and a few that only our own commands use."""

    name: str = "default"
    epochs: int | None = None
    min_consumers: int = 1
    start_timeout: float = 60
    device: Any = None
    seed: int | None = None
    slots: int = 8
    late_join: bool = True
    max_stall: float | None = None
    rows_are_samples: bool | None = None
    config: dict[str, Any] | None = field(default=None, repr=False)
    """The resolved Hydra config, for `info`."""
    idle_exit: float | None = None
    """Exit after this many seconds without a trainer."""
    saved_name: str | None = None
    """The class that saved states name, if the source only stands in for it."""

    def rules(self) -> Rules:
        """Check every option, and return the scheduler's."""
        check_name(self.name)
        checks.whole("seed", 0 if self.seed is None else self.seed, least=None)
        checks.flag("late_join", self.late_join)
        return Rules(
            slots=checks.whole("slots", self.slots, most=MAX_SLOTS),
            epochs=None if self.epochs is None else checks.whole("epochs", self.epochs),
            min_consumers=checks.whole("min_consumers", self.min_consumers, most=MAX_TRAINERS),
            start_timeout=checks.seconds("start_timeout", self.start_timeout),
            max_stall=(
                None if self.max_stall is None else checks.seconds("max_stall", self.max_stall)
            ),
        )


class Stream:
    """Hold `lock` to touch the scheduler."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.scheduler = Scheduler(options.rules())
        self.gpu = None if options.device is None else gpu_index(options.device)
        self.pool = Pool(options.slots, self.gpu, keep_devices=options.device is None)
        self.run = secrets.token_hex(8)
        # Ctrl-C can land between a Condition's taking of its lock and the `with` block, and leave
        # it taken. It cannot with a bare lock and a SimpleQueue, which are written in C.
        self.lock = threading.Lock()
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.ended = threading.Event()
        """Set once the stream has stopped or its source has failed."""
        self.description: StreamInfo | None = None
        self.made = Meter(time.monotonic())
        self.timing = Timing()
        self.questions: deque[tuple[Any, Any, Callable[..., None]]] = deque()
        """What only the producer's thread can answer, who asked, and how to reply."""
        self.errands: deque[Callable[[], None]] = deque()
        """What other threads have left for the control thread to do."""
        self.first: Stored | None = None
        """With a learner: the first batch, for `peek` to show beside the newest."""
        self.learner: LearnerSpec | None = None
        self.weights: dict[int, Weights] = {}
        """Each publisher's newest."""
        self.epoch_size: int | None = None
        """Samples in the latest whole epoch."""
        self.cluster: dict[str, Any] | None = None
        """The replicas and machines, for the status of a stream on a cluster."""
        self.stopping = False
        self._bell = open(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "r+b", 0)  # noqa: SIM115
        self.is_quick = self.will_look = False
        """Whether the last batch took next to no time, and the control thread will look for more
        in a moment. A run of such batches is then announced at once, for the cost of one."""
        self.is_rung = False
        """The control thread clears this, under `lock`, when it takes the news."""

    def fileno(self) -> int:
        """Written to when the control thread has news."""
        return self._bell.fileno()

    def ring(self, errand: Callable[[], None] | None = None) -> None:
        """Wake the control thread. Hold `lock`."""
        if errand is not None:
            self.errands.append(errand)
        if not self.is_rung and not self._bell.closed:
            os.eventfd_write(self.fileno(), 1)
            self.is_rung = True  # Last, or a Ctrl-C between the two would silence the next ring.

    def next_task(self) -> Task | None:
        """The producer's next. `None` is a question, the stream's stop, or a while with no task."""
        while True:
            with self.lock:
                if self.stopping or self.questions:
                    return None
                if (task := self.scheduler.take_task()) is not None:
                    return task
                if self.will_look:
                    self.ring()
            try:
                self._nudges.get(timeout=_REST)
            except queue.Empty:
                return None

    def nudge(self) -> None:
        """Wake the producer's thread."""
        if self._nudges.empty():
            self._nudges.put(None)

    def interrupt(self) -> None:
        """As much of `stop` as a signal handler can do, whose thread may hold `lock`."""
        self.stopping = True
        self.nudge()

    def stop(self) -> None:
        with self.lock:
            self.stopping = True
            self.nudge()
            self.ring()
        self.ended.set()

    def close(self) -> None:
        with self.lock:
            self._bell.close()
            self.errands.clear()
            self.first = None
        self.pool.close()
