"""Where a producer's time goes, from a look at its threads' stacks twenty times a second.

Nothing is wrapped or patched, so a batch pays nothing, and a stage is seen however it is called.
"""

import gc
import inspect
import itertools
import math
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from gensocket._source.adapters import Adapter
from gensocket.producer import Producer

KINDS = ("working", "waiting", "background")
_PAUSE, _IDLE_PAUSE, _NAP = 0.045, 0.5, 0.01
_MEMORY = 5.0
"""Seconds after which a look weighs 1/e."""
_SWITCH = 2**-12
_WAITS = {"threading", "queue", "selectors", "gensocket._base.waits"}
_SERVER = -1


class Timing:
    """`follow` it from the producer's thread. Any thread may ask for `shares`."""

    def __init__(self) -> None:
        self.in_background = False
        """Whether the latest look found a stage at work in another thread."""
        self._stages: list[tuple[str, int]] = []
        """The name and depth of each, every stage before its sources. Numbers index this."""
        self._by_code: dict[int, set[int]] = {}
        """By `id`, since hashing code is slow."""
        self._by_id: dict[int, int] = {}
        self._helpers: set[int] = set()
        """Other threads that have been seen in this producer, and not just in one of its class."""
        self._shares: dict[tuple[int, str], float] = {}
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._run, name="gensocket-timing", daemon=True)

    def follow(self, producer: Producer) -> None:
        """Watch a producer that is set up. Any after the first are copies of it."""
        parts = list(_walk(producer, "", 0))
        for number, (part, _, _) in enumerate(parts[: len(self._stages) or None]):
            self._by_id |= {id(owner): number for owner in _owners(part)}
        if self._stages:
            return
        for number, (part, _, _) in enumerate(parts):
            for code in _codes(part):
                self._by_code.setdefault(id(code), set()).add(number)
        self._stages = [(name, depth) for _, name, depth in parts]
        self._thread = threading.get_ident()
        self._watcher.start()

    def close(self) -> None:
        self._done.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def shares(self) -> dict[str, Any] | None:
        """What `status` has under `time`, or `None` before the first look."""
        if not (shares := self._shares):
            return None

        def share(number: int, kind: str) -> float:
            return round(shares.get((number, kind), 0.0), 3)

        stages = [
            {"name": name, "depth": depth} | {kind: share(number, kind) for kind in KINDS}
            for number, (name, depth) in enumerate(self._stages)
        ]
        server, idle = share(_SERVER, "working"), share(_SERVER, "waiting")
        return {"stages": stages, "server": server, "idle": idle}

    def _run(self) -> None:
        rng, total = random.Random(0), 0.0
        then = busy_at = time.monotonic()
        # Looks thin out while the producer idles, or they would be most of an idle server's cost.
        while not self._done.wait(min(max((then - busy_at) / 2, _PAUSE), _IDLE_PAUSE)):
            seen, now = self._look(_stacks(rng.uniform(0, _NAP))), time.monotonic()
            kept = math.exp((then - now) / _MEMORY)
            total = total * kept + 1 - kept
            weight = (1 - kept) / total
            shares = defaultdict(float, {key: x * (1 - weight) for key, x in self._shares.items()})
            for key in seen:
                shares[key] += weight
            self._shares, then = shares, now
            self.in_background = any(kind == "background" for _, kind in seen)
            busy_at = busy_at if seen == [(_SERVER, "waiting")] else now

    def _look(self, stacks: dict[int, list[FrameType]]) -> list[tuple[int, str]]:
        self._helpers &= stacks.keys()
        seen = []
        for thread, stack in stacks.items():
            waits = _module(stack[0]) in _WAITS
            if thread == self._thread:
                seen.append((self._stage_of(stack, is_ours=True), KINDS[waits]))
            elif not waits and (number := self._stage_of(stack, thread in self._helpers)) >= 0:
                self._helpers.add(thread)
                seen.append((number, "background"))
        return seen

    def _stage_of(self, stack: list[FrameType], is_ours: bool) -> int:
        """The innermost stage on a stack."""
        pulls = False
        for frame, caller in itertools.pairwise(stack):
            if (number := self._owner(frame, is_ours)) is not None:
                return self._only_source(number) if pulls else number
            pulls |= _is_foreign_iterator(frame) and _module(caller).startswith("gensocket.")
        # A producer may hand over an iterator, in which none of its own code runs.
        is_served = any(_module(frame) == "gensocket._server.runs" for frame in stack)
        pulls |= _module(stack[0]) in _WAITS  # As in `iter(queue.get, None)`.
        return 0 if pulls and is_ours and is_served else _SERVER

    def _owner(self, frame: FrameType, is_ours: bool) -> int | None:
        code = frame.f_code
        if (numbers := self._by_code.get(id(code))) is None:
            return None
        if is_ours and len(numbers) == 1:
            return next(iter(numbers))
        if id(frame) in self._by_id:
            return self._by_id[id(frame)]
        # Only if need be: before Python 3.13, this keeps the locals alive until the next look.
        name = "self" if "self" in code.co_freevars else next(iter(code.co_varnames), "")
        return self._by_id.get(id(frame.f_locals.get(name)))

    def _only_source(self, number: int) -> int:
        """The source of a stage that has just one, or else the stage."""
        depth, sources = self._stages[number][1], []
        for later, (_, below) in enumerate(self._stages[number + 1 :], number + 1):
            if below <= depth:
                break
            sources += [later] * (below == depth + 1)
        return sources[0] if len(sources) == 1 else number


def _stacks(nap: float) -> dict[int, list[FrameType]]:
    """Each thread's frames from the innermost, as they are after `nap` seconds."""
    # Python would let us in only after 5 ms or when the GIL is released, so a stage's few
    # milliseconds of pure Python would all be charged to the next one that calls torch. A stage
    # that took 61% of the time was given 20% without this, and 56% with it.
    usual = sys.getswitchinterval()
    if usual > _SWITCH:
        sys.setswitchinterval(_SWITCH)
    ours = sys.getswitchinterval()
    time.sleep(nap)
    # Before Python 3.12, a collection inside `_current_frames` can deadlock the process.
    if collects := sys.version_info < (3, 12) and gc.isenabled():
        gc.disable()
    tops = sys._current_frames()
    if collects:
        gc.enable()
    if usual > _SWITCH and sys.getswitchinterval() == ours:
        sys.setswitchinterval(usual + 5e-7)  # It is rounded down to microseconds.
    del tops[threading.get_ident()]
    return {thread: list(_outwards(top)) for thread, top in tops.items()}


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_foreign_iterator(frame: FrameType) -> bool:
    code = frame.f_code
    iterates = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"
    return bool(iterates) and not _module(frame).startswith("gensocket.")


def _walk(producer: Producer, key: str, depth: int) -> Iterator[tuple[Producer, str, int]]:
    """Like `chain`, with each part's name and depth."""
    name = type(producer.given if isinstance(producer, Adapter) else producer).__name__
    yield producer, key + name, depth
    named = vars(producer).get("sources")
    keys = {id(one): f"{key}: " for key, one in named.items()} if isinstance(named, dict) else {}
    for source in type(producer).wrapped(producer):
        yield from _walk(source, keys.get(id(source), ""), depth + 1)


def _owners(part: Producer) -> list[Any]:
    """What a frame that works for it has as `self`. For a generator, that frame itself."""
    if not isinstance(part, Adapter):
        return [part]
    frame = part.given.gi_frame if inspect.isgenerator(part.given) else None
    return [part, frame or part.given]


def _codes(part: Producer) -> Iterator[CodeType]:
    """Its methods, and the functions defined inside them."""
    bases = (cls for cls in type(part).__mro__ if cls not in Producer.__mro__)
    methods = [method for cls in bases for method in vars(cls).values()]
    codes = []
    if isinstance(part, Adapter):
        methods += [getattr(type(part.given), name, None) for name in ("__iter__", "__next__")]
        codes += [part.given.gi_code] if inspect.isgenerator(part.given) else []
    # A decorator's own code, such as that of `torch.no_grad`, is shared with other functions.
    plain = [inspect.unwrap(method) for method in methods if isinstance(method, FunctionType)]
    codes += [method.__code__ for method in plain if isinstance(method, FunctionType)]
    while codes:
        yield (code := codes.pop())
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
