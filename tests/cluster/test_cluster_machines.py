"""Two Ray nodes on loopback, each with a stream directory of its own, as two machines have."""

import contextlib
import itertools
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from cluster_producers import Noise, assert_same, expected, noise, serve_on_ray
from processes import DEADLINE, ROOT, Processes, eventually, is_running
from sources import until_waiting

import gensocket
from gensocket.status import streams


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self.processes = Processes(folder)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }

    def add(self, name, *options):
        role = f"--port={self._port}" if name == "a" else f"--address={self.address}"
        node = self.processes.command(
            ROOT / "benchmarks" / "ray_node.py",
            *(role, *options, f"--node-name={name}", f"--temp-dir={self._folder / name}"),
            env=self.env | {"GENSOCKET_DIR": self.streams(name)},
        )
        node.wait_for("Ray runtime started")
        return node

    def streams(self, name):
        return str(self._folder / f"streams-{name}")

    def on(self, name):
        return mock.patch.dict(os.environ, GENSOCKET_DIR=self.streams(name))

    def consumer(self, name, **options):
        with self.on(name):
            return gensocket.Consumer(connect_timeout=DEADLINE, **options)

    def status(self, name="a"):
        with self.on(name):
            return next((status["cluster"] for status in streams()), None)

    def machine(self, name):
        machines = (self.status() or {"machines": []})["machines"]
        return next((machine for machine in machines if machine["name"] == name), {})

    def wait_until(self, name, state):
        eventually(lambda: self.machine(name).get("state") == state, f"{name} to be {state}")


@pytest.fixture(scope="module")
def nodes():
    folder = Path(tempfile.mkdtemp(prefix="gs-ray-", dir="/tmp"))  # Ray needs short paths.
    cluster = Cluster(folder)
    try:
        cluster.add("a", "--num-cpus=2")
        cluster.add("b", "--num-cpus=1")
        yield cluster
    finally:
        cluster.processes.close()
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cluster(nodes, monkeypatch, stream_dir):
    for key, value in (nodes.env | {"GENSOCKET_DIR": nodes.streams("a")}).items():
        monkeypatch.setenv(key, value)
    return nodes


@pytest.fixture
def threads(processes):
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def serve(processes, cluster, *arguments, timeout=60):
    """The long timeout keeps a busy test machine from passing for a silent one."""
    keys = [f"cluster.address={cluster.address}", f"cluster.timeout={timeout}"]
    return serve_on_ray(processes, *arguments, *keys)


def take(batches, count):
    return [batch["index"][0].item() // 4 for batch in itertools.islice(batches, count)]


def test_trainers_on_two_machines_get_whole_epochs_made_once(processes, cluster, threads, tmp_path):
    notes = tmp_path / "notes"
    keys = noise(tmp_path, size=242, notes=notes)
    command = serve(processes, cluster, *keys, "epochs=2", "min_consumers=4", "cluster.max_lead=2")
    loaders = [cluster.consumer(name) for name in "aabb"]
    cluster.wait_until("b", "serving")
    with cluster.on("b"):
        eventually(lambda: cluster.status("b"), "the relay to have a status")
        shown = processes.command("-m", "gensocket.status").succeeds()
    assert re.search(r"^  0 +[ab] +\d+ +running +\d+ +0$", shown, re.MULTILINE), shown
    assert re.search(r"^  b +\d+ +serving +2 ", shown, re.MULTILINE), shown
    status = cluster.status()

    def train(loader):
        with loader:
            return [list(loader), list(loader)]

    wanted = expected(Noise(size=242), epochs=2)
    for run in [threads.submit(train, loader) for loader in loaders]:
        for batches, epoch in zip(run.result(DEADLINE), wanted, strict=True):
            assert_same(batches, epoch)
    assert "Only" not in command.succeeds()  # min_consumers counted both machines' trainers.
    made = [tuple(line.split()[1:]) for line in notes.read_text().splitlines()]
    assert len(made) == len(set(made)) == 2 * 61
    pids = [actor["pid"] for actor in status["replicas"] + status["machines"]]
    eventually(lambda: not any(map(is_running, pids)), "the actors to exit")


def test_own_pace_machines_start_together_and_share_their_batches(
    processes, cluster, threads, tmp_path
):
    notes = tmp_path / "notes"
    keys = noise(tmp_path, size=82, notes=notes)
    command = serve(processes, cluster, *keys, "epochs=2", "min_consumers=2", "cluster.replicas=2")
    wanted = expected(Noise(size=82), epochs=2)
    with (
        cluster.consumer("a", on_lag="own_pace") as a,
        cluster.consumer("b", on_lag="own_pace") as b,
    ):
        first = threads.submit(list, a)
        until_waiting()
        assert not first.done()
        assert_same(list(b), wanted[0])
        assert_same(first.result(DEADLINE), wanted[0])
        assert_same(list(a), wanted[1])
        shares = eventually(lambda: streams()[0]["time"], "the replicas' times")
        assert [stage["name"] for stage in shares["stages"]] == ["Noise"]
        assert_same(list(b), wanted[1])  # The stream stays for it, though a has had all.
    assert "Only" not in command.succeeds()
    made = [tuple(line.split()[1:]) for line in notes.read_text().splitlines()]
    assert len(made) == len(set(made)) == 2 * 21


def test_own_pace_waits_for_no_machine_and_holds_none_up(processes, cluster, threads, tmp_path):
    notes = tmp_path / "notes"
    keys = ["cluster.max_lead=2", "min_consumers=2", "slots=2"]
    serve(processes, cluster, *noise(tmp_path, size=400, notes=notes), *keys)
    wanted = expected(Noise(size=400), epochs=2)

    def read(batches, count=None):
        return threads.submit(list, itertools.islice(batches, count))

    with cluster.consumer("b") as waiter:
        with cluster.consumer("a", on_lag="own_pace") as own:
            firsts = [read(own, 1), read(waiting := iter(waiter), 1)]
            _, waited = (first.result(DEADLINE) for first in firsts)
            # The trainer on b stands still, and keeps the batches that were made for it.
            assert_same(read(own).result(DEADLINE), wanted[0])
            waited += read(waiting, 5).result(DEADLINE)
            assert cluster.status()["batches_made_again"] == 0

            # Now the one at its own pace stands still inside a pass.
            read(stalled := iter(own), 1).result(DEADLINE)
            assert_same(waited + read(waiting).result(DEADLINE), wanted[0])
            stalled.close()

        # A neighbour that waits for b must not keep their server waiting.
        waited = read(waiting := iter(waiter), 1).result(DEADLINE)
        with cluster.consumer("a") as neighbour:
            beside = read(neighbour)
            eventually(lambda: cluster.machine("b")["holds_others_up"], "a to wait for b")
            with cluster.consumer("a", on_lag="own_pace") as own:
                assert_same(read(own).result(DEADLINE), wanted[0])
                assert sum(len(batch["index"]) for batch in beside.result(DEADLINE)) == 400
        assert_same(waited + read(waiting).result(DEADLINE), wanted[1])


def test_an_error_reaches_the_other_machine_after_the_batches_before_it(
    processes, cluster, tmp_path
):
    command = serve(processes, cluster, *noise(tmp_path, fail_at=121))
    with cluster.consumer("b") as loader:
        batches = iter(loader)
        assert take(batches, 30) == list(range(30))
        with pytest.raises(gensocket.ProducerError, match=r"(?s)in make.*no sample 121"):
            next(batches)
    assert command.wait() == 1
    assert "KeyError: 'no sample 121'" in command.output


def test_the_manuals_sweep_reads_one_stream_on_both_machines(processes, cluster, tmp_path):
    page = (ROOT / "docs/cluster.md").read_text()
    server, sweep = (
        shlex.split(re.search(pattern, page, re.M)[1], comments=True)
        for pattern in (r"^python -m gensocket (.*address=auto.*)", r"^python (examples/.*)")
    )
    auto = {"RAY_ADDRESS": cluster.address}
    processes.serve(*server, "cluster.cpus=0", "cluster.timeout=60", env=auto, warm=False)
    small = ("--steps", 60, "--cpus", 0.6, "--results", tmp_path / "results")
    output = processes.command(*sweep, *small, env=auto, cwd=ROOT).succeeds()
    trials = re.findall(
        r"^rate (\S+): loss (\S+), samples (\S+), node (\w+)$", output, re.MULTILINE
    )
    assert len(trials) == 4, output
    assert trials[-1][0] == "0.0003"  # The one that learns slowest is worst.
    assert {trial[2] for trial in trials} == {f"0..{60 * 64 - 1}"}
    assert len({trial[3] for trial in trials}) == 2


def test_machines_wait_for_each_other_but_not_for_a_lost_one(processes, cluster, threads, tmp_path):
    keys = ["cluster.max_lead=4", "min_consumers=2"]
    command = serve(processes, cluster, *noise(tmp_path), *keys, timeout=8)
    with contextlib.ExitStack() as stack:
        a, b = (iter(stack.enter_context(cluster.consumer(name))) for name in "ab")
        firsts = [threads.submit(take, batches, 1) for batches in (a, b)]
        assert [first.result(DEADLINE) for first in firsts] == [[0], [0]]

        # The trainer on b stands still inside its pass, so a cannot go far.
        ahead = threads.submit(take, a, 99)
        eventually(lambda: cluster.machine("b")["holds_others_up"], "a to wait for b")
        assert not ahead.done()
        assert take(b, 99) == ahead.result(DEADLINE) == list(range(1, 100))
        assert cluster.status()["batches_made_again"] == 0

        # The relay on b stops answering, as a machine does that is cut off.
        os.kill(relay := cluster.machine("b")["pid"], signal.SIGSTOP)
        assert threads.submit(take, a, 100).result(DEADLINE) == list(range(100, 200))
        command.wait_for("Lost the relay on b: it does not answer")
        with contextlib.suppress(ProcessLookupError):
            os.kill(relay, signal.SIGCONT)
        with pytest.raises(gensocket.ProducerLost):
            take(b, 100)

        # A machine that joins gets a relay, whose trainers start where the stream is now.
        node = cluster.add("c", "--num-cpus=0")
        cluster.wait_until("c", "serving")
        c = iter(stack.enter_context(cluster.consumer("c")))
        assert take(c, 1)[0] >= 190

        os.killpg(node.pid, signal.SIGKILL)
        assert threads.submit(take, a, 100).result(DEADLINE) == list(range(200, 300))
        with pytest.raises(gensocket.ProducerLost):
            take(c, 200)

        cluster.wait_until("b", "serving")  # Its relay has been replaced.
        again = iter(stack.enter_context(cluster.consumer("b")))
        take(again, 1)
        status = cluster.status()
        command.process.terminate()
        assert "Stopped." in command.succeeds()
        assert "Traceback" not in command.output
        with pytest.raises(gensocket.StreamEnded):
            take(again, 100)
    pids = [actor["pid"] for actor in status["replicas"] + status["machines"] if actor["pid"]]
    eventually(lambda: not any(map(is_running, pids)), "the actors to exit")
