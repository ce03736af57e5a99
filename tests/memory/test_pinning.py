"""Copies between the host and a GPU: from pinned memory, with one wait a batch."""

import logging.handlers
import os

import pytest
import torch
from machines import BATCHES, WHOLE, OnDevice, serve, train
from sources import indices, read_passes, take

from gensocket import Consumer, Server
from gensocket._batch import checksum
from gensocket._client.reader import PassReader
from gensocket._memory import flat, pinning, runtime
from gensocket._memory.copy import Copier
from gensocket._memory.shm import SharedMemory


def counted(machine, **options):
    """A trainer. Returns its samples, its counts, and its warnings about pinning."""
    logging.getLogger("gensocket").addHandler(log := logging.handlers.BufferingHandler(100))
    samples, _, _ = train(machine, **options)
    said = [record.getMessage() for record in log.buffer if "pinned" in record.getMessage()]
    return samples, machine.counts, said


@pytest.mark.parametrize(("on_device", "device"), [(False, "cuda"), (True, "cpu")])
def test_a_server_waits_once_a_batch(processes, gpu_machine, on_device, device):
    server = processes.call(serve, gpu_machine, on_device, device=device, epochs=1)
    assert processes.call(read, gpu_machine).receive() == WHOLE
    server.send()
    counts = server.receive()
    assert (counts["waits"], counts["blocking"]) == (BATCHES, 0)
    assert counts["transfers"] == (1 if on_device else 2) * BATCHES
    if gpu_machine.kind == "simulated":  # A real driver may refuse to pin a slot.
        assert counts["staged"] == (0 if on_device else 2 * BATCHES)


def values_read(machine):
    """Whether each leaf that went into a checksum was on the GPU."""
    machine.enter()
    read, some_bytes = [], checksum._some_bytes

    def noted(leaf):
        read.append(torch.is_tensor(leaf) and runtime.index_of(leaf) is not None)
        return some_bytes(leaf)

    checksum._some_bytes = noted
    with Server(OnDevice(machine).make([n], 0) for n in range(10)), Consumer() as loader:
        return len(list(loader)), sum(read)


def test_only_a_generators_first_batch_is_read_for_its_checksum(processes, gpu_machine):
    assert processes.call(values_read, gpu_machine).receive() == (10, 1)


def read(machine):
    machine.enter()
    return indices(Consumer())


@pytest.mark.parametrize(
    ("options", "samples", "waits"),
    [
        ({}, WHOLE, BATCHES),
        ({"copy": False}, WHOLE, BATCHES),
        ({"batch_size": 4}, WHOLE, 2 * BATCHES),
        ({"batch_size": 24}, WHOLE, BATCHES),  # Each slot is waited for before its release.
        ({"batch_size": 4, "shard": (1, 2)}, WHOLE[1::2], BATCHES),
    ],
)
def test_a_trainer_waits_once_a_batch(processes, gpu_machine, options, samples, waits):
    processes.call(serve, gpu_machine, False)
    if "shard" in options:
        processes.call(read_passes, batch_size=4, shard=(0, 2))
    got, counts, said = processes.call(counted, gpu_machine, device="cuda", **options).receive()
    assert got == samples
    assert (counts["waits"], counts["transfers"], counts["blocking"]) == (waits, 2 * waits, 0)
    assert not said or gpu_machine.kind == "cuda"
    assert counts["staged"] == (2 * waits if said or "shard" in options else 0)


def queued_at_each_release(machine, **options):
    """How many copies were still to run, each time that a slot was given back."""
    machine.enter()
    queued, release = [], PassReader.release

    def noted(reader, mark):
        queued.append(sum(len(stream.queue) for stream in machine.simulated.streams))
        release(reader, mark)

    PassReader.release = noted
    assert indices(Consumer(device="cuda", **options))
    return set(queued)


@pytest.mark.parametrize("on_lag", ["wait", "skip"])
@pytest.mark.parametrize("batch_size", [None, 12])
def test_no_slot_is_released_under_a_queued_upload(processes, simulated, on_lag, batch_size):
    processes.call(serve, simulated, False)
    options = {"on_lag": on_lag, "batch_size": batch_size}
    assert processes.call(queued_at_each_release, simulated, **options).receive() == {0}


def test_a_pinned_upload_without_its_wait_is_torn(processes, simulated):
    def overtaken(sabotage):
        return processes.call(change_after_copy, simulated, sabotage).receive()

    assert (overtaken(False), overtaken(True)) == (False, True)


def change_after_copy(machine, sabotage):
    machine.enter()
    block, copier = SharedMemory().allocate(64), Copier(side_streams=True)
    pinning.pin(block, 0)
    copy = copier.clone(block.data, 0)
    if not sabotage:
        copier.wait()
    block.data.fill_(1)
    runtime.finish_all(0)
    return bool(copy.any())


def test_a_host_copy_is_pinned_on_both_sides(processes, simulated):
    server = processes.call(serve, simulated)
    trainer = processes.call(counted, simulated, env={"FAKE_CUDA_REFUSE": "cuMemMap"})
    samples, counts, _ = trainer.receive()
    assert samples == WHOLE
    assert +counts == {"transfers": BATCHES, "waits": BATCHES}
    server.send()
    assert set(+server.receive()) == {"transfers", "waits"}


@pytest.mark.parametrize("refused", ["cuMemHostRegister", "cuMemHostRegister cudaHostAlloc"])
@pytest.mark.parametrize("on_device", [False, True])
def test_a_refusal_to_pin_is_said_once_and_changes_no_value(
    processes, simulated, refused, on_device
):
    env = {"FAKE_CUDA_REFUSE": refused}
    processes.call(serve, simulated, on_device, env, device="cpu")
    samples, counts, said = processes.call(counted, simulated, env=env, device="cuda").receive()
    assert samples == WHOLE and len(said) == len(refused.split())
    assert counts["blocking"] == (2 * BATCHES if "cudaHostAlloc" in refused else 0)


def pins_over_time(machine):
    machine.enter()
    with Server(OnDevice(machine), device="cpu", slots=2):
        with Consumer(device="cuda") as loader:
            take(loader, 5)
            pins = [machine.driver_count("pins")]
            if (child := os.fork()) == 0:  # Its blocks are closed, and the driver is not called.
                os._exit(machine.driver_count("pins"))
            pins.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        pins.append(machine.driver_count("pins"))
    pinning.pin(SharedMemory().allocate(1), 0)  # This one is dropped, and never closed.
    return [*pins, machine.driver_count("pins")]


def test_each_slot_is_pinned_once_and_let_go_by_its_own_process(processes, simulated):
    assert processes.call(pins_over_time, simulated).receive() == [4, 4, 2, 0]


def close_after_a_fault(machine):
    machine.enter()
    block = SharedMemory().allocate(64)
    pinning.pin(block, 0)
    os.environ["FAKE_CUDA_REFUSE"] = "cuMemHostUnregister"
    block.close()
    return block.is_pinned, block.fd, len(block.data)


def test_a_pinned_block_closes_after_a_gpu_fault(processes, simulated):
    assert processes.call(close_after_a_fault, simulated).receive() == (True, None, 0)


def has_a_context(machine, **options):
    assert train(machine, **options)[:2] == (WHOLE, None)
    if machine.kind == "cuda":
        return torch.cuda.is_initialized() or "/dev/nvidia" in str(open_files())
    return machine.driver_count("contexts") > 0


def open_files():
    return [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]


@pytest.mark.parametrize(("on_device", "device"), [(False, None), (False, "cpu"), (True, "cpu")])
def test_a_cpu_trainer_gets_no_context(processes, gpu_machine, on_device, device):
    processes.call(serve, gpu_machine, on_device)
    assert processes.call(has_a_context, gpu_machine, device=device).receive() is False


def there_and_back(machine):
    machine.enter()
    wave = torch.arange(24.0).reshape(2, 3, 4) * (1 + 2j)
    originals = [wave, wave.permute(2, 0, 1), wave[:, ::2], wave.conj(), wave[:0], wave[0, 0, 1]]
    copier = Copier(side_streams=True)
    there = [copier.clone(tensor, 0) for tensor in originals]
    copier.wait()
    back = flat.unflatten(flat.flatten([*there, there[0].conj(), there[0][:, ::2]]))
    torch.testing.assert_close(back, [*originals, wave.conj(), wave[:, ::2]], rtol=0, atol=0)
    return machine.counts["waits"]


def test_any_layout_goes_there_and_back_with_one_wait_each_way(processes, gpu_machine):
    assert processes.call(there_and_back, gpu_machine).receive() == 2
