"""Two Ray nodes in network namespaces: whole epochs on both, and the bytes on the link.

    sudo python -m benchmarks.two_machines

It needs root and iproute2. The namespaces reach nothing but each other, and are removed at the
end. Afterwards it takes the link down, and times what happens on each side.
"""

import contextlib
import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gensocket
from benchmarks.cluster import ROOT, waiting
from gensocket.status import streams

_HOSTS = {"a": "10.77.0.1", "b": "10.77.0.2"}
_HEAD = f"{_HOSTS['a']}:6379"
_SIZE, _BATCH, _EPOCHS = 20_000, 64, 2
_SAMPLE_BYTES = 3 * 32 * 32 * 4 + 8
_MOST = 1.15
_DEADLINE = 300


class Machines:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self._spaces = {name: f"gensocket-{os.getpid()}-{name}" for name in _HOSTS}
        self._token = secrets.token_hex(32)
        for space in self._spaces.values():
            _ip("netns", "add", space)
            stack.callback(_ip, "netns", "delete", space)
        a, b = self._spaces.values()
        _ip("link", "add", "wire", "netns", a, "type", "veth", "peer", "wire", "netns", b)
        for name, host in _HOSTS.items():
            self.ip(name, "address", "add", f"{host}/24", "dev", "wire")
            # Without this the counters would miss the headers of all but one packet in 44.
            self.ip(name, "link", "set", "wire", "up", "gso_max_segs", "1")
            self.ip(name, "link", "set", "lo", "up")

    def ip(self, name: str, *words: str) -> str:
        return _ip("-n", self._spaces[name], *words)

    def link_bytes(self) -> int:
        """In both directions, headers included."""
        counts = json.loads(self.ip("a", "-j", "-s", "link", "show", "wire"))[0]["stats64"]
        return counts["rx"]["bytes"] + counts["tx"]["bytes"]

    def streams(self, name: str) -> str:
        return str(self.folder / f"streams-{name}")

    def start(self, name: str, *command: str) -> subprocess.Popen[bytes]:
        env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token}
        process = subprocess.Popen(
            ["ip", "netns", "exec", self._spaces[name], *command],
            cwd=ROOT,
            env=os.environ | env | {"GENSOCKET_DIR": self.streams(name)},
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._stack.callback(_end, process)
        return process

    def start_node(self, name: str, *options: str) -> None:
        node = self.start(
            *(name, sys.executable, "benchmarks/ray_node.py", *options),
            *(f"--node-ip-address={_HOSTS[name]}", f"--temp-dir={self.folder / name}"),
        )
        if not any(b"Ray runtime started" in line for line in node.stdout or ()):
            raise RuntimeError(f"Ray did not start on {name}.")

    def start_trainers(self, job: str, names: str) -> list[subprocess.Popen[bytes]]:
        return [self.start(n, sys.executable, "-m", "benchmarks.two_machines", job) for n in names]


def _ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _answers(trainers: list[subprocess.Popen[bytes]]) -> list[Any]:
    return [json.loads(trainer.communicate(timeout=_DEADLINE)[0]) for trainer in trainers]


def _read_epochs() -> bool:
    with gensocket.Consumer(connect_timeout=_DEADLINE) as loader:
        epochs = [[i for batch in loader for i in batch["index"].tolist()] for _ in range(_EPOCHS)]
    return all(sorted(indices) == list(range(_SIZE)) for indices in epochs)


def _read_until_the_end() -> dict[str, Any]:
    times: list[float] = []
    try:
        with gensocket.Consumer(connect_timeout=_DEADLINE) as loader:
            for number, batch in enumerate(loader):
                if batch["index"][0] != number * _BATCH:
                    raise RuntimeError(f"Batch {number} is not the one that was due.")
                times.append(time.time())
    except gensocket.GensocketError as error:
        return {"error": type(error).__name__, "at": time.time(), "times": times}
    raise RuntimeError("An endless stream ended.")


def _whole_epochs(machines: Machines) -> bool:
    before = machines.link_bytes()
    command = waiting(machines.folder, size=_SIZE, batch_size=_BATCH)
    keys = [f"cluster.address={_HEAD}", "cluster.replicas=2", f"epochs={_EPOCHS}"]
    server = machines.start("a", *command, *keys, "min_consumers=4", f"start_timeout={_DEADLINE}")
    whole = _answers(machines.start_trainers("epochs", "aabb"))
    code = server.wait(_DEADLINE)
    crossed, data = machines.link_bytes() - before, _EPOCHS * _SIZE * _SAMPLE_BYTES
    print(f"{sum(whole)} of 4 trainers had {_EPOCHS} whole epochs. The command's status: {code}.")
    print(f"{crossed:,} bytes on the link for {data:,} of data: {crossed / data:.3f}×.")
    return all(whole) and code == 0 and crossed <= _MOST * data


def _cut_off(machines: Machines) -> bool:
    keys = [f"cluster.address={_HEAD}", "cluster.replicas=2", "min_consumers=2"]
    server = machines.start("a", *waiting(machines.folder, wait=0.02, batch_size=_BATCH), *keys)
    trainers = machines.start_trainers("endless", "ab")
    os.environ["GENSOCKET_DIR"] = machines.streams("a")
    for status in _statuses():
        if status["samples_made"] > 200 * _BATCH and all(
            replica["batches"] for replica in status["cluster"]["replicas"]
        ):
            break
    print("Replicas are on", ", ".join(r["machine"] for r in status["cluster"]["replicas"]))
    machines.ip("b", "link", "set", "wire", "down")
    cut = time.time()
    time.sleep(30)
    stopped = time.time()
    server.terminate()
    here, there = _answers(trainers)
    times = [cut, *(at for at in here["times"] if cut < at < stopped), stopped]
    pause = max(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"Cut off, a trainer got {there['error']} after {there['at'] - cut:.1f} s.")
    print(f"The other paused for {pause:.1f} s, and read {len(times) - 2} more batches in order.")
    return (here["error"], there["error"]) == ("StreamEnded", "ProducerLost") and pause < 5


def _statuses() -> Iterator[dict[str, Any]]:
    for _ in range(_DEADLINE):
        yield from (status for status in streams() if status.get("cluster"))
        time.sleep(1)
    raise RuntimeError("The stream did not start.")


def _main() -> None:
    if jobs := sys.argv[1:]:
        print(json.dumps({"epochs": _read_epochs, "endless": _read_until_the_end}[jobs[0]]()))
        return
    if os.geteuid() != 0:
        sys.exit("This makes network namespaces, which takes root.")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory("", "gs-", "/tmp", True))
        machines = Machines(Path(folder), stack)
        # One CPU each, so that each machine has a replica and batches cross both ways.
        machines.start_node("a", "--port=6379", "--num-cpus=1")
        machines.start_node("b", f"--address={_HEAD}", "--num-cpus=1")
        met = [_whole_epochs(machines), _cut_off(machines)]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    _main()
