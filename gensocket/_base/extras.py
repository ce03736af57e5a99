"""Importing optional libraries."""

import importlib
from typing import Any

from gensocket._base.errors import UsageError


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs {module}, which cannot be imported ({error}). "
            f'In your gensocket checkout, run: pip install ".[{extra}]"'
        ) from error
