"""One contract for every transport: shared memory, CUDA IPC simulated, and CUDA IPC on a GPU."""

import ctypes
import gc
import os
import socket
from dataclasses import dataclass

import pytest
import simulated_gpu
import torch
from sources import Numbers, indices, status, take
from support import parent

import gensocket
from gensocket import Consumer
from gensocket._memory import runtime
from gensocket._memory.copier import Copier
from gensocket._memory.cuda import CudaIpc
from gensocket._memory.shm import SharedMemory

SIZE = 96


@dataclass
class Machine:
    """What a child process runs on."""

    kind: str
    library: str | None = None

    @property
    def gpu(self):
        return None if self.kind == "shm" else 0

    @property
    def transport(self):
        return "shm" if self.kind == "shm" else "cuda-ipc"

    def enter(self, visible=("gpu-a", "gpu-b")):
        if self.kind == "simulated":
            self.simulated = simulated_gpu.install(self.library, visible)
        elif not visible:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def place(self, tensor):
        """Put a tensor on the device, late."""
        if self.kind == "simulated":
            return self.simulated.upload(tensor, 0)
        if self.kind == "cuda":
            tensor = tensor.cuda()
            target = torch.zeros_like(tensor)
            torch.cuda._sleep(20_000_000)
            return target.copy_(tensor)
        return tensor


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return simulated_gpu.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def simulated(library):
    return Machine("simulated", library)


REAL = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["shm", "simulated", REAL])
def machine(request, library):
    return Machine(request.param, library)


@pytest.fixture(params=["simulated", REAL])
def gpu_machine(request, library):
    return Machine(request.param, library)


class OnDevice(Numbers):
    """`data` is made on the device, and `index` on the host."""

    def __init__(self, machine):
        super().__init__(SIZE, shuffle=False)
        self.machine = machine

    def make(self, indices, epoch):
        batch = super().make(indices, epoch)
        return batch | {"data": self.machine.place(batch["data"])}


def serve(machine, on_device=True, env=(), sabotage=False, **options):
    os.environ.update(env)
    machine.enter()
    if sabotage:
        Copier.wait = lambda self: None
    source = OnDevice(machine) if on_device else Numbers(SIZE, shuffle=False)
    with gensocket.Server(source, slots=2, **options):
        parent().receive()
    return machine.simulated.host_copies if machine.kind == "simulated" else None


def train(machine, visible=("gpu-a", "gpu-b"), env=(), sabotage=False, **options):
    """Returns the samples, the GPU that `data` came on, and the transport."""
    os.environ.update(env)
    machine.enter(visible)
    if sabotage:
        Copier.wait = lambda self: None
    with Consumer(**options) as loader:
        batches = list(loader)
        trainers = status()["trainers"]
    (transport,) = [trainer["transport"] for trainer in trainers if trainer["pid"] == os.getpid()]
    gpu = runtime.index_of(batches[0]["data"])
    if sabotage and machine.kind == "simulated":
        runtime.finish_all(0)
    samples = indices({key: value.cpu() for key, value in batch.items()} for batch in batches)
    return samples, gpu, transport


WHOLE = list(range(SIZE))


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
    parent().send((len(view) + 1, view.sum().item() > 0))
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


def test_a_block_is_shared_and_outlives_its_maker(processes, machine, stream_dir):
    maker = processes.call(with_socket, export, machine, f"{stream_dir}/s")
    maker.receive()
    reader = processes.call(with_socket, attach, machine, f"{stream_dir}/s")
    assert reader.receive() >= (3_000_001, True)
    maker.send()
    assert maker.receive() == 77
    maker.kill()
    reader.send()
    assert reader.receive() is True


@pytest.mark.parametrize("options", [{}, {"batch_size": 12}, {"on_lag": "skip"}], ids=str)
def test_batches_arrive_where_they_were_made(processes, machine, options):
    server = processes.call(serve, machine)
    assert processes.call(train, machine, **options).receive() == (
        WHOLE,
        machine.gpu,
        machine.transport,
    )
    server.send()
    assert not server.receive(), "a batch touched the host"


def borrow(machine, sabotage=False):
    """Queue work on each borrowed batch, and look at the results only at the end."""
    machine.enter()
    if sabotage:
        runtime.finish_all = lambda index: None
    results = []
    with Consumer(copy=False) as loader:
        for batch in loader:
            if machine.kind == "cuda":
                torch.cuda._sleep(50_000_000)
            data = batch["data"]
            late = machine.simulated.upload(data, 0) if machine.kind == "simulated" else data + 0
            results.append({"index": batch["index"].clone(), "data": late})
        if machine.kind == "simulated":
            machine.simulated.finish_all(0)
        return indices({"index": r["index"], "data": r["data"].cpu()} for r in results)


def test_a_borrowed_slot_is_released_only_after_queued_work(processes, machine):
    processes.call(serve, machine)
    assert processes.call(borrow, machine).receive() == WHOLE


@pytest.mark.parametrize("side", ["producer", "trainer", "borrower"])
def test_without_any_one_wait_batches_are_torn(processes, simulated, side):
    processes.call(serve, simulated, sabotage=side == "producer")
    function = borrow if side == "borrower" else train
    with pytest.raises(AssertionError, match="torn"):
        processes.call(function, simulated, sabotage=side != "producer").receive()


def test_a_cpu_batch_is_uploaded_once_for_all_trainers(processes, gpu_machine):
    server = processes.call(serve, gpu_machine, False, device="cuda", min_consumers=3, epochs=1)
    for trainer in [processes.call(train_quietly, gpu_machine) for _ in range(3)]:
        assert trainer.receive() == (WHOLE, 0)
    server.send()
    assert server.receive() in (None, 2 * SIZE // 8)  # Two tensors in each batch.


def train_quietly(machine):
    machine.enter()
    batches = list(Consumer())
    return indices(batches), runtime.index_of(batches[0]["index"])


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
    copies = server.receive()
    assert copies is None or copies <= SIZE // 8 + 2


def test_a_host_stream_reaches_a_gpu_trainer(processes, gpu_machine):
    processes.call(serve, gpu_machine, False)
    assert processes.call(train, gpu_machine, device="cuda").receive() == (WHOLE, 0, "shm")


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


def in_one_process(machine):
    machine.enter()
    gc.disable()
    with gensocket.Server(OnDevice(machine)), Consumer() as loader:
        batches = take(loader, 5)
    samples = indices({key: value.cpu() for key, value in batch.items()} for batch in batches)
    if machine.kind != "simulated":
        return samples, [0, 0]
    counters = ("fake_mappings", "fake_handles")
    return samples, [ctypes.c_int.in_dll(machine.simulated.driver, name).value for name in counters]


def test_a_server_and_consumer_in_one_process_free_everything(processes, machine):
    assert processes.call(in_one_process, machine).receive() == (WHOLE[:40], [0, 0])


@pytest.mark.cuda
@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_any_allocator_setting(processes, setting):
    env = {"PYTORCH_CUDA_ALLOC_CONF": setting}
    script = "import test_transports as t; print(t.in_one_process(t.Machine('cuda'))[0][-1])"
    command = processes.command("-c", script, env=env, cwd=os.path.dirname(__file__))
    assert command.succeeds().split()[-1] == "39"


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_real_second_gpu(processes):
    processes.call(serve, Machine("cuda"))
    trainer = processes.call(train, Machine("cuda"), device="cuda:1")
    assert trainer.receive() == (WHOLE, 1, "cuda-ipc")
