"""The host copy, and its streaming loop."""

import platform
import random
import subprocess

import numpy as np
import pytest
import torch
from processes import DEADLINE, c_compiler
from sources import Numbers, indices, read_passes

from gensocket import Consumer, Server
from gensocket._memory import move

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the loop is for x86-64")


@pytest.fixture(params=["allowed", "forbidden"])
def system(request, monkeypatch):
    move._streaming_loop.cache_clear()
    if request.param == "forbidden":
        monkeypatch.setattr(move, "_protect", lambda *_: -1)
    can_run = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert (move._streaming_loop() is not None) == (can_run and request.param == "allowed")
    yield
    move._streaming_loop.cache_clear()


def test_every_byte_is_copied_and_no_other_at_any_alignment(system):
    rng, margin = random.Random(0), 2**15
    source = np.random.default_rng(0).integers(1, 256, move.STREAMED + 2 * margin, np.uint8)
    edges = [0, 1, move.LARGE - 1, move.LARGE, move.STREAMED - 1, move.STREAMED]
    for shift, size in enumerate(
        edges + [move.STREAMED + rng.randrange(margin) for _ in range(64)]
    ):
        target, start, at = np.zeros_like(source), rng.randrange(margin), 4096 + shift
        move.move_bytes(target.ctypes.data + at, source.ctypes.data + start, size)
        assert np.array_equal(target[at : at + size], source[start : start + size]), (at, size)
        assert np.count_nonzero(target) == size


@on_x86
def test_the_loop_is_what_its_listing_says(tmp_path):
    listing = "\n".join([".intel_syntax noprefix", *(line for _, line in move._LOOP), ""])
    (tmp_path / "loop.s").write_text(listing)
    command = [*c_compiler(), "-c", "loop.s", "-o", "loop.o"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=2 * DEADLINE)
    code = bytes.fromhex("".join(code for code, _ in move._LOOP))
    assert code in (tmp_path / "loop.o").read_bytes()


def test_large_batches_reach_other_processes_whole(processes):
    source = Numbers(96, width=move.STREAMED // 16 + 3)
    with Server(source, slots=2, min_consumers=3):
        others = [
            processes.call(read_passes, copy=False),
            processes.call(read_passes, batch_size=5),
        ]
        ours = indices(Consumer())
        assert sorted(ours) == list(range(96))
        assert [other.receive() for other in others] == [[ours], [ours]]
