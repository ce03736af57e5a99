"""Ctrl-C and SIGTERM stop a server, wherever they land."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from processes import eventually
from sources import Numbers, in_thread, status

import gensocket
from gensocket import Consumer, Server
from gensocket._base.careful_fork import CarefulProcess
from gensocket._base.signals import Terminated, signals_raise
from gensocket._server.stream import Options, Stream
from gensocket.kit import fork_worker
from gensocket.producers.replay import Replay
from gensocket.status import streams


def serve_many_and_interrupt_each():
    """SIGTERM lands at an arbitrary point of the serving loop."""
    for count in range(60):
        in_thread(read_then_terminate, count)
        with pytest.raises(SystemExit):
            gensocket.serve(Numbers(None), f"s{count}")
    return count


def read_then_terminate(count):
    for step, _ in enumerate(Consumer(f"s{count}")):
        if step == count:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_stops_a_busy_server_wherever_it_lands(processes):
    assert processes.call(serve_many_and_interrupt_each).receive() == 59


def serve_with_a_signal_in_a_finalizer(number):
    class Doomed:
        def __del__(self):
            signal.raise_signal(number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises((SystemExit, KeyboardInterrupt)) as stopped:
        gensocket.serve(Doomed() and torch.zeros(1) for _ in range(1))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return getattr(stopped.value, "code", "interrupted")


@pytest.mark.parametrize(
    ("number", "outcome"), [(signal.SIGTERM, 128 + signal.SIGTERM), (signal.SIGINT, "interrupted")]
)
def test_a_signal_that_lands_in_a_finalizer_still_stops_it(processes, number, outcome):
    assert processes.call(serve_with_a_signal_in_a_finalizer, number).receive() == outcome


def terminate_at_each_step(work, is_near=lambda frame: True):
    """Call `work` once for each place where Python could run the handler of a signal."""

    def step(frame, event, _):
        if os.getpid() == pid and event in ("call", "c_return") and is_near(frame) and next(due):
            sys.setprofile(None)
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, frame)

    pid = os.getpid()
    for place in itertools.count():
        due = map(place.__eq__, itertools.count())
        try:
            with signals_raise():
                sys.setprofile(step)
                work()
                sys.setprofile(None)
        except Terminated:
            yield
        else:
            return


def free_after_each_interruption(make):
    condition, finished = make(), []

    def work():
        with condition:
            os.getpid()
        finished.append(True)

    free = [
        condition.acquire(False) and not condition.release() for _ in terminate_at_each_step(work)
    ]
    return free, len(finished)


def thread_condition():
    return threading.Condition(threading.Lock())


def process_condition():
    return multiprocessing.Condition(multiprocessing.Lock())


@pytest.mark.parametrize("make", [thread_condition, process_condition])
def test_a_signal_leaves_no_lock_taken(processes, make):
    free, finished = processes.call(free_after_each_interruption, make).receive()
    assert len(free) > 5 and all(free)
    assert finished == 2  # Only a signal after the last step, or none, lets the work finish.


def interrupt_each_step_of_a_fork():
    def work():
        fork_worker(signal.pause).kill()

    def is_near(frame):
        return CarefulProcess._Popen.__code__ in (frame.f_code, frame.f_back.f_code)

    work()
    return len(list(terminate_at_each_step(work, is_near)))


def test_a_signal_never_leaves_a_fork_waiting_for_its_child(processes):
    assert processes.call(interrupt_each_step_of_a_fork).receive(60) > 5


def forget_a_worker():
    ready, say = multiprocessing.Pipe(duplex=False)
    fork_worker(lambda: (say.send(None), signal.pause()))
    ready.recv()


def test_a_worker_that_no_one_got_to_stop_does_not_hold_up_the_exit(processes):
    assert processes.call(forget_a_worker).wait() == 0


class Stuck(Numbers):
    """Never finishes its set-up, or its first batch, before it is told to."""

    def __init__(self, where):
        super().__init__()
        self.where, self.stuck, self.freed = where, threading.Event(), threading.Event()

    def setup(self, device, seed):
        self._stick("setup")

    def make(self, indices, epoch):
        self._stick("make")
        return super().make(indices, epoch)

    def _stick(self, where):
        if where == self.where:
            self.stuck.set()
            self.freed.wait()


def wait_through_a_signal_that_wakes_no_one(wait):
    """A signal taken by another thread is like one that comes just before the main one sleeps."""
    source = Stuck({"set-up": "setup", "stage": "make"}.get(wait))

    def interrupt(number, frame):
        source.freed.set()
        raise KeyboardInterrupt

    def send():
        if source.where:
            source.stuck.wait()
        else:
            eventually(lambda: streams() and status()["samples_made"] == 64)
        main = f"/proc/self/task/{os.getpid()}/stat"
        eventually(lambda: Path(main).read_text().rpartition(")")[2].split()[0] == "S")
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    signal.signal(signal.SIGINT, interrupt)
    in_thread(send)
    with pytest.raises(KeyboardInterrupt):
        if wait == "idle":
            gensocket.serve(source)
        elif wait == "stage":
            gensocket.serve(Replay(source=source))
        else:
            Server(source).wait()
    return "stopped"


@pytest.mark.parametrize("wait", ["idle", "stage", "set-up", "end"])
def test_a_signal_that_does_not_wake_the_main_thread_still_stops_it(processes, wait):
    assert processes.call(wait_through_a_signal_that_wakes_no_one, wait).receive() == "stopped"


def test_a_ring_that_is_interrupted_does_not_silence_the_next(monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    stream = Stream(Options())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "eventfd_write", interrupted)
        stream.ring()
    stream.stop()
    assert os.eventfd_read(stream.fileno()) == 1
    stream.close()
