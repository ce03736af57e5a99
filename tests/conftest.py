import atexit
import contextlib
import gc
import os
import shutil
import signal
import tempfile

import pytest
import simulated_gpu
import torch
from machines import Machine
from optional import skipping_missing
from processes import Processes

from gensocket._memory import runtime

HAS_GPU = pytest.StashKey[bool]()
REAL = pytest.param("cuda", marks=pytest.mark.cuda)


def pytest_configure(config):
    config.addinivalue_line("markers", "compiles: runs torch.compile on a GPU, for a minute or so")
    config.stash[HAS_GPU] = runtime.any_gpu()
    # Tests run many processes at once, whose spinning threads would starve each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    # Or each of the hundreds of processes would compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Module(pytest.Module):
    def collect(self):
        with skipping_missing():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_missing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with skipping_missing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    marked = item.get_closest_marker("cuda")
    with contextlib.nullcontext() if marked else gpus_hidden(item.config.stash[HAS_GPU]):
        return (yield)


@contextlib.contextmanager
def gpus_hidden(has_gpu):
    """From new processes by the variable, and from this one, which reads it once, by patches."""
    with pytest.MonkeyPatch.context() as patch:
        if has_gpu:
            torch.cuda.init()  # Started under the variable, CUDA would stay blind for good.
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setattr(runtime, "uuids", lambda: ())
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


def pytest_collection_modifyitems(config, items):
    if not config.stash[HAS_GPU]:
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk every library that the tests import.
    atexit.register(gc.unfreeze)  # Or triton reports its objects as leaks.


@pytest.fixture(autouse=True)
def stream_dir(monkeypatch):
    """Each test has its own streams."""
    folder = tempfile.mkdtemp(prefix="gensocket-test-")
    monkeypatch.setenv("GENSOCKET_DIR", folder)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def processes(tmp_path):
    """Starts processes, and ends whichever outlive the test."""
    started = Processes(tmp_path)
    yield started
    started.close()


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """The simulated driver."""
    pytest.importorskip("cuda.bindings")
    return simulated_gpu.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def simulated(library):
    return Machine("simulated", library)


@pytest.fixture(params=["shm", "simulated", REAL])
def machine(request):
    simulates = request.param == "simulated"
    return request.getfixturevalue("simulated") if simulates else Machine(request.param)


@pytest.fixture(params=["simulated", REAL])
def gpu_machine(request):
    simulates = request.param == "simulated"
    return request.getfixturevalue("simulated") if simulates else Machine(request.param)
