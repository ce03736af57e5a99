import os
import shutil
import signal
import tempfile

import pytest
import torch
from support import Processes


def pytest_configure():
    # Tests run many processes at once, whose spinning threads would starve each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not torch.cuda.device_count():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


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
