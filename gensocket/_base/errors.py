"""The errors that gensocket raises, and that for a missing optional library."""

import importlib
from typing import Any


class GensocketError(Exception):
    """Base of every gensocket error. Its message names the cause and the fix."""


class StreamNotFound(GensocketError):
    """No server answered under that name in time."""


class StreamEnded(GensocketError):
    """The stream was stopped, or has no pass left for this trainer."""


class ProducerError(GensocketError):
    """The source raised. The message carries the producer's traceback."""


class ProducerLost(GensocketError):
    """The server's process died."""


class ConsumerDropped(GensocketError):
    """The stream went on without this trainer: it stalled, or its job lost a rank."""


class UsageError(GensocketError, ValueError):
    """A bad option, file or batch. Commands print it without a traceback."""


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs {module}, which cannot be imported ({error}). "
            f'In your gensocket checkout, run: pip install ".[{extra}]"'
        ) from error
