"""A GPU that is full, or on which another thread is capturing a graph."""

import os
import threading

import pytest
import torch
from machines import WHOLE, Machine, serve, train

from gensocket._memory import pinning
from gensocket._memory.copy import Copier
from gensocket._memory.cuda import CudaIpc
from gensocket._memory.shm import SharedMemory


def test_a_trainer_with_no_room_on_the_servers_gpu_reads_a_host_copy(processes, simulated):
    processes.call(serve, simulated)
    trainer = processes.call(train, simulated, env={"FAKE_CUDA_FULL": "1"}, device="cuda:1")
    assert trainer.receive() == (WHOLE, 1, "host-copy")


def allocate_beside_a_full_cache(machine):
    machine.enter()
    transport, size = CudaIpc(0), 2**21
    if machine.kind == "cuda":
        size = torch.cuda.mem_get_info()[0] * 3 // 5
        torch.empty(size, dtype=torch.uint8, device="cuda")
    else:
        os.environ["FAKE_CUDA_CACHED"] = "1"
    return transport.allocate(size).size >= size


def test_a_block_takes_memory_that_torch_has_cached(processes, gpu_machine):
    assert processes.call(allocate_beside_a_full_cache, gpu_machine).receive() is True


def let_go_during_a_capture():
    Machine("cuda").enter()
    blocks = [CudaIpc(0).allocate(64), SharedMemory().allocate(64)]
    pinning.pin(blocks[1], 0)
    copier = Copier(side_streams=True)
    copier.copy(blocks[0].data[:64], blocks[1].data[:64])
    copier.wait()
    graph, values = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        values += 1
        (other := threading.Thread(target=blocks.clear)).start()
        other.join(30)
        values *= 3
    graph.replay()
    return blocks, values.tolist()


@pytest.mark.cuda
def test_letting_go_of_a_block_breaks_no_capture(processes):
    assert processes.call(let_go_during_a_capture).receive() == ([], [3] * 4)
