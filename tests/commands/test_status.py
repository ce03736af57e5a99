"""`python -m gensocket.status`."""

import io
import json
import logging
import queue
import signal
import threading

import torch
from processes import eventually
from sources import Numbers, in_thread, read_passes, read_then_wait, status, until_waiting

import gensocket
from gensocket import Consumer, Server
from gensocket import status as command
from gensocket._cli.terminal import Terminal
from gensocket._source.iterators import opened, timers

STREAM_KEYS = {
    *("name", "pid", "state", "uptime", "device", "transport", "size", "batch_size", "epoch"),
    *("samples_made", "samples_per_second", "samples_skipped", "slots", "memory_bytes"),
    *("bottleneck", "trainers", "time", "caches", "replays", "selections", "publishers", "cluster"),
}
TRAINER_KEYS = {
    *("name", "pid", "job", "rank", "state", "on_lag", "transport", "passes"),
    *("samples_per_second", "lag"),
}


def test_json_is_stable_and_names_the_slow_trainer(processes):
    with Server(Numbers(1000), slots=4, min_consumers=2):
        slow = processes.call(read_then_wait, 1)
        fast = in_thread(read_passes)
        slow.receive()
        until_waiting()
        eventually(lambda: str(slow.pid) in status()["bottleneck"])
        watch = processes.command("-m", "gensocket.status", "--json", "--watch")
        eventually(lambda: watch.output.count("\n") >= 2)
        watch.process.send_signal(signal.SIGINT)
        report = json.loads(watch.succeeds().splitlines()[0])
        text = command._text(as_json=False)
        slow.send()
        fast()
    (stream,) = report["streams"]
    assert report["version"] == 1 and set(stream) == STREAM_KEYS
    assert all(set(trainer) == TRAINER_KEYS for trainer in stream["trainers"])
    lags = {trainer["pid"] == slow.pid: trainer["lag"] for trainer in stream["trainers"]}
    assert lags == {True: 4, False: 0} and stream["memory_bytes"] == {"host": 4 * 4096, "gpu": 0}
    assert f"bottleneck: {stream['bottleneck']}" in text


def test_a_suspended_server_does_not_hide_the_others(processes, monkeypatch):
    monkeypatch.setattr("gensocket._wire.connection._GREETING_TIMEOUT", 2)
    assert "No streams" in command._text(as_json=False)
    server = processes.call(gensocket.serve, Numbers(), "asleep")
    read_passes(name="asleep")
    server.signal(signal.SIGSTOP)
    with Server(Numbers(), "awake"), Consumer("awake", shard=(0, 2), job="\x1b[31mred"):
        text = command._text(as_json=False)
    assert "asleep: The server" in text and "awake (pid" in text
    assert "\x1b" not in text and r"\x1b[31mred" in text


def test_no_text_of_a_user_starts_a_line(caplog):
    text = "a\nforged\r\u2028forged"

    class Warns(Numbers):
        def info(self):
            return {"warnings": [text]}

    caplog.set_level(logging.INFO, "gensocket")
    with Server(Warns()), Consumer(label=text, shard=(0, 2), job=text) as loader:
        len(loader)
        shown = command._render(status() | {"bottleneck": text})
    assert caplog.text.count(r"a\nforged") >= 2 and shown.count(r"a\nforged") == 3
    output = io.StringIO()
    Terminal(output).emit(logging.makeLogRecord({"msg": text, "levelno": logging.INFO}))
    lines = (shown + caplog.text + output.getvalue()).splitlines()
    assert not [line for line in lines if line.startswith("forged")]


def test_a_stream_is_not_idle_during_a_slow_batch():
    batches = queue.Queue()
    batches.put(torch.zeros(4))
    with Server(iter(batches.get, None), slots=2):
        eventually(lambda: status()["samples_made"] == 4 and status()["state"] == "serving")
        eventually(lambda: (time := status()["time"]) and time["stages"][0]["waiting"] > 0.5)
        batches.put(torch.zeros(4))
        eventually(lambda: status()["state"] == "idle")
        batches.put(None)


def test_a_stream_is_not_idle_while_its_producer_works_in_another_thread():
    held = threading.Lock()

    class ReadsAhead(Numbers):
        def setup(self, device, seed):
            threading.Thread(target=self.work, daemon=True).start()

        def work(self):
            with opened(iter(held.acquire, None), self) as batches:
                eventually(lambda: id(self) in timers)
                next(batches)

    held.acquire()
    with Server(ReadsAhead(), slots=2):
        eventually(lambda: status()["samples_made"] == 16 and status()["time"])
        eventually(lambda: status()["time"]["idle"] > 0.5)
        assert status()["state"] == "serving"
        held.release()
        eventually(lambda: status()["state"] == "idle")
