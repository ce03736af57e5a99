"""What containers and sandboxes say about memory and processes."""

import os
import socket
import struct
import threading
from pathlib import Path

import pytest
from processes import DEADLINE, eventually, parent
from sources import Numbers, indices

from gensocket import Consumer, Server
from gensocket._memory.shm import available_bytes
from gensocket._wire.address import Peer

FREE = 1024 * 1024


def v1(folder, limit, usage=300):
    stat = "active_file 1\ninactive_file 2\ntotal_active_file 10\ntotal_inactive_file 20\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


def v2(folder, limit, usage=300):
    files = {"max": limit, "current": usage, "stat": "active_file 10\ninactive_file 20\n"}
    return {f"./{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "available"),
    [
        ("", {}, FREE),
        ("0::/", v2("", "max"), FREE),
        ("0::/", v2("", 1000), 730),
        ("0::/", v2("", 100), 0),
        ("0::/job/step", v2("job", 1000) | v2("job/step", "max"), 730),
        ("4:memory:/docker/abc\n0::/", v1("", 1000), 730),  # The container's own is the top.
        ("4:memory:/", v1("", 2**63 - 4096), FREE),
        ("3:cpu:/\n4:hugetlb,memory:/job/step", v1("job", 2000) | v1("job/step", 1000), 730),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 1000}, 1000),
    ],
)
def test_free_memory_is_within_every_cgroup_limit(tmp_path, groups, files, available):
    tree = {f"sys/fs/cgroup/{name}": f"{text}".strip() + "\n" for name, text in files.items()}
    tree |= {"proc/meminfo": "MemAvailable: 1024 kB\n", "proc/self/cgroup": groups}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == available


@pytest.fixture
def end_thread(monkeypatch):
    """Sockets name a thread as their peer, as in older gVisor. Call this to end that thread."""
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait, args=(DEADLINE,))
    thread.start()
    credentials = struct.pack("iII", thread.native_id, os.getuid(), os.getgid())
    monkeypatch.setattr(socket.socket, "getsockopt", lambda *_: credentials)

    def end():
        stop.set()
        eventually(lambda: not Path(f"/proc/{thread.native_id}").exists(), "the thread to end")

    yield end
    end()


def test_a_peer_outlives_the_thread_that_connected(end_thread):
    with socket.socket(socket.AF_UNIX) as door:
        peer = Peer(door)
    end_thread()
    assert (peer.pid, peer.is_dead()) == (os.getpid(), False)
    peer.close()


def serve():
    with Server(Numbers(16, shuffle=False)):
        parent().receive()


def test_a_server_outlives_the_thread_that_started_it(processes, end_thread, monkeypatch):
    processes.call(serve)
    end_thread()
    peers, answered = [], Peer.answered
    monkeypatch.setattr(Peer, "answered", lambda peer: peers.append(peer) or answered(peer))
    with Consumer() as loader:
        assert indices(loader) == list(range(16))
        assert peers and not any(peer.is_dead() for peer in peers)
