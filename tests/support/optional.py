"""A test that needs an optional package is skipped, by that name, where it is not installed."""

import contextlib
import importlib.util

import pytest

OPTIONAL = (
    *("accelerate", "av", "cv2", "datasets", "hatchling", "ipykernel", "jax", "lightning"),
    *("matplotlib", "nbclient", "nbformat", "peft", "psutil", "ray", "simplejpeg", "soundfile"),
    *("soxr", "spdl", "timm", "tokenizers", "torchvision", "transformers", "webdataset"),
)
# Found before any test can hide a package on purpose.
MISSING = {name for name in OPTIONAL if importlib.util.find_spec(name) is None}


@contextlib.contextmanager
def skipping_missing():
    try:
        yield
    except Exception as error:
        cause = error
        while cause is not None:
            name = cause.name if isinstance(cause, ModuleNotFoundError) else None
            if name and (package := name.partition(".")[0]) in MISSING:
                pytest.skip(f"needs {package}", allow_module_level=True)
            cause = cause.__cause__
        raise
