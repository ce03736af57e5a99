"""One contract for every transport: shared memory, CUDA IPC simulated, and CUDA IPC on a GPU."""

import os
import socket

import pytest
import torch
from machines import BATCHES, READER_DELAY, WHOLE, Machine, in_one_process, on_host, serve, train
from processes import ROOT, eventually, parent
from sources import indices

import gensocket
from gensocket import Consumer
from gensocket._memory import runtime
from gensocket._memory.cuda import CudaIpc
from gensocket._memory.shm import SharedMemory


def transport_of(machine):
    machine.enter()
    return SharedMemory() if machine.gpu is None else CudaIpc(0)


def export(machine, channel):
    block = transport_of(machine).allocate(3_000_001)
    block.data.copy_(torch.arange(block.size) % 251)
    assert block.data[-1].item() == (block.size - 1) % 251 and not os.get_inheritable(block.fd)
    socket.send_fds(channel, [b"%d" % block.size], [block.fd])
    parent().receive()
    parent().send(block.data[0].item())
    parent().receive()


def attach(machine, channel):
    size, (fd,), _, _ = socket.recv_fds(channel, 64, 1)
    view = transport_of(machine).attach(fd, int(size)).data[1:]
    os.close(fd)
    view.as_strided((1,), (1,), 0).fill_(77)
    parent().send((len(view) + 1, view.as_strided((1,), (1,), 0).item()))
    parent().receive()
    return torch.equal(view.cpu(), (torch.arange(1, int(size)) % 251).byte())


def with_socket(function, machine, path):
    with socket.socket(socket.AF_UNIX) as channel:
        if function is attach:
            channel.connect(path)
            return attach(machine, channel)
        channel.bind(path)
        channel.listen()
        parent().send()
        return export(machine, channel.accept()[0])


@pytest.mark.first
def test_a_block_is_shared_and_outlives_its_maker(processes, machine, stream_dir):
    maker = processes.call(with_socket, export, machine, f"{stream_dir}/s")
    maker.receive()
    reader = processes.call(with_socket, attach, machine, f"{stream_dir}/s")
    size, written = reader.receive()
    assert size >= 3_000_001 and written == 77
    maker.send()
    assert maker.receive() == 77
    maker.kill()
    reader.send()
    assert reader.receive() is True


def outlive(machine):
    """Returns a batch read after its server's death, and how much memory closing then frees."""
    machine.enter()
    with Consumer(copy=False) as loader:
        batches = iter(loader)
        batch = next(batches)
        parent().send(batch["data"].nbytes)
        parent().receive()
        samples = indices([on_host(batch)])
        held = machine.shared_bytes()
        del batch, batches
    eventually(lambda: machine.shared_bytes() < held, "the memory to return", 20)
    return samples, held - machine.shared_bytes()


@pytest.mark.first
def test_a_killed_servers_memory_is_readable_until_the_trainer_closes(processes, machine):
    server = processes.call(serve, machine, width=machine.wide)
    trainer = processes.call(outlive, machine)
    size = trainer.receive()
    server.kill()
    trainer.send()
    samples, freed = trainer.receive()
    assert samples == WHOLE[:8] and freed >= size


@pytest.mark.first
@pytest.mark.parametrize("options", [{}, {"batch_size": 12}, {"on_lag": "skip"}], ids=str)
def test_batches_arrive_where_they_were_made(processes, machine, options):
    server = processes.call(serve, machine)
    assert processes.call(train, machine, **options).receive() == (
        WHOLE,
        machine.gpu,
        machine.transport,
    )
    server.send()
    assert not server.receive()["transfers"], "a batch touched the host"


def borrow(machine, sabotage=False):
    """Queue work on each borrowed batch, and look at the results only at the end."""
    machine.enter()
    if sabotage:
        runtime.finish_all = lambda index: None
    results = []
    with Consumer(copy=False) as loader:
        for batch in loader:
            if machine.kind == "cuda":
                torch.cuda._sleep(READER_DELAY)
            data = batch["data"]
            late = machine.simulated.upload(data, 0) if machine.kind == "simulated" else data + 0
            results.append({"index": batch["index"].clone(), "data": late})
        if machine.kind == "simulated":
            machine.simulated.finish_all(0)
        return indices({"index": r["index"], "data": r["data"].cpu()} for r in results)


@pytest.mark.first
def test_a_borrowed_slot_is_released_only_after_queued_work(processes, machine):
    processes.call(serve, machine)
    assert processes.call(borrow, machine).receive() == WHOLE


@pytest.mark.first
@pytest.mark.parametrize("on_device", [True, False])
def test_a_slot_is_released_only_after_a_late_copy(processes, gpu_machine, on_device):
    processes.call(serve, gpu_machine, on_device)
    trainer = processes.call(train, gpu_machine, late=True, device="cuda")
    assert trainer.receive() == (WHOLE, 0, "cuda-ipc" if on_device else "shm")


@pytest.mark.first
@pytest.mark.parametrize("side", ["producer", "trainer", "borrower"])
def test_without_any_one_wait_batches_are_torn(processes, gpu_machine, side):
    processes.call(serve, gpu_machine, sabotage=side == "producer")
    if side == "borrower":
        trainer = processes.call(borrow, gpu_machine, sabotage=True)
    else:
        careless = side == "trainer"
        trainer = processes.call(train, gpu_machine, sabotage=careless, late=careless)
    with pytest.raises(AssertionError, match="torn"):
        trainer.receive()


def test_a_cpu_batch_is_uploaded_once_for_all_trainers(processes, gpu_machine):
    server = processes.call(serve, gpu_machine, False, device="cuda", min_consumers=3, epochs=1)
    for trainer in [processes.call(train_quietly, gpu_machine) for _ in range(3)]:
        assert trainer.receive() == (WHOLE, 0)
    server.send()
    assert server.receive()["transfers"] == 2 * BATCHES  # Two tensors in each batch.


def train_quietly(machine):
    machine.enter()
    batches = list(Consumer())
    return indices(batches), runtime.index_of(batches[0]["index"])


@pytest.mark.first
def test_trainers_that_cannot_map_the_gpu_share_one_host_copy(processes, gpu_machine):
    server = processes.call(serve, gpu_machine, min_consumers=3)
    trainers = [
        processes.call(train, gpu_machine),
        processes.call(train, gpu_machine, visible=()),
        processes.call(train, gpu_machine, device="cpu", batch_size=5),
    ]
    assert [trainer.receive() for trainer in trainers] == [
        (WHOLE, 0, "cuda-ipc"),
        *[(WHOLE, None, "host-copy")] * 2,
    ]
    assert indices([gensocket.peek(n=3)])
    server.send()
    assert BATCHES <= server.receive()["transfers"] <= BATCHES + 2


@pytest.mark.parametrize(
    ("visible", "device", "gpu", "transport"),
    [
        (("gpu-b", "gpu-a"), None, 1, "cuda-ipc"),
        (("gpu-a", "gpu-b"), "cuda:1", 1, "cuda-ipc"),
        (("gpu-b",), "cuda", 0, "host-copy"),
        (("gpu-b",), None, None, "host-copy"),
    ],
)
def test_gpus_are_matched_by_uuid(processes, simulated, visible, device, gpu, transport):
    processes.call(serve, simulated)
    trainer = processes.call(train, simulated, visible, device=device)
    assert trainer.receive() == (WHOLE, gpu, transport)


@pytest.mark.parametrize(
    ("server", "trainer", "transport"),
    [
        ("cuMemExportToShareableHandle", "", "shm"),
        ("cuDeviceGetAttribute", "", "shm"),
        ("", "cuMemImportFromShareableHandle", "host-copy"),
        ("", "cuMemMap", "host-copy"),
    ],
)
def test_a_refusing_driver_means_a_host_copy(processes, simulated, server, trainer, transport):
    processes.call(serve, simulated, env={"FAKE_CUDA_REFUSE": server})
    trainer = processes.call(train, simulated, env={"FAKE_CUDA_REFUSE": trainer})
    assert trainer.receive() == (WHOLE, 0, transport)


@pytest.mark.first
def test_a_server_and_consumer_in_one_process_free_everything(processes, machine):
    assert processes.call(in_one_process, machine).receive() == (WHOLE[:40], 0)


@pytest.mark.first
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("setting", "backend"),
    [("expandable_segments:True", "native"), ("backend:cudaMallocAsync", "cudaMallocAsync")],
)
def test_any_allocator_setting(processes, setting, backend):
    # Torch picks its allocator as it loads, so this takes a new interpreter.
    script = (
        "import machines as m, torch\n"
        "assert m.in_one_process(m.Machine('cuda')) == (m.WHOLE[:40], 0)\n"
        "print('memory', 'returned', flush=True)\n"
        "assert m.train(m.Machine('cuda'), name='other') == (m.WHOLE, 0, 'cuda-ipc')\n"
        "print(torch.cuda.get_allocator_backend())"
    )
    env = {"PYTORCH_CUDA_ALLOC_CONF": setting}
    command = processes.command("-c", script, env=env, cwd=ROOT / "tests/support")
    command.wait_for("memory returned")  # It is measured for the whole GPU, so the server waits.
    processes.call(serve, Machine("cuda"), name="other")
    assert backend in command.succeeds().split()


@pytest.mark.parametrize("side", ["trainer", "server"])
def test_strided_rows_reach_a_second_gpu(processes, gpu_machine, side):
    if gpu_machine.kind == "cuda" and len(runtime.uuids()) < 2:
        pytest.skip("needs two GPUs")
    processes.call(serve, gpu_machine, device="cuda:1" if side == "server" else None)
    options = {"device": "cuda:1", "batch_size": 3}
    ranks = [processes.call(train, gpu_machine, shard=(rank, 2), **options) for rank in (0, 1)]
    for rank, trainer in enumerate(ranks):
        assert trainer.receive() == (WHOLE[rank::2], 1, "cuda-ipc")
