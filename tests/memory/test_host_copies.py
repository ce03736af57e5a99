"""Copies on the host, and the pages that they land in."""

import numpy as np
import pytest
from sources import Numbers, indices, read_passes

from gensocket import Consumer, Server
from gensocket._memory.copy import move_bytes
from gensocket._memory.recycle import LARGE


@pytest.mark.parametrize("size", [0, 1, LARGE - 1, LARGE, 2 * LARGE + 1])
def test_every_byte_is_copied_and_no_other(size):
    source = np.random.default_rng(0).integers(1, 256, 3 * LARGE, np.uint8)
    target = np.zeros_like(source)
    move_bytes(target.ctypes.data + 3, source.ctypes.data + 5, size)
    assert np.array_equal(target[3 : 3 + size], source[5 : 5 + size])
    assert np.count_nonzero(target) == size


def test_large_batches_reach_other_processes_whole(processes):
    with Server(Numbers(96, width=2**18 + 3), slots=2, min_consumers=3):
        others = [
            processes.call(read_passes, copy=False),
            processes.call(read_passes, batch_size=5),
        ]
        ours = indices(Consumer())
        assert sorted(ours) == list(range(96))
        assert [other.receive() for other in others] == [[ours], [ours]]


FAULTS = """
import resource, numpy as np, gensocket

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(40):
        temporaries = [np.ones(3 * 2**20, np.uint8) for _ in range(8)]
        del temporaries
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

alone = faults()
gensocket.Server([np.zeros(1)]).close()
print("faults", alone, faults())
"""


def test_a_serving_process_reuses_the_pages_of_its_temporaries(processes):
    output = processes.command("-c", FAULTS).succeeds()  # glibc's thresholds only ever rise.
    alone, serving = map(int, output.partition("faults")[2].split()[:2])
    if not alone:
        pytest.skip("this kernel does not count page faults")
    assert serving < alone / 10
