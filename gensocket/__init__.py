"""Make each batch once, and broadcast it to every trainer on the machine."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"gensocket shares memory in ways that only Linux has, and this is {sys.platform}. "
        "Run it under WSL 2, in a Linux container, or on a Linux machine."
    )

from gensocket._base import startup as _startup  # It must come before torch.

if _startup.command() == "gensocket.run":  # It replaces this process, so the rest would be wasted.
    from gensocket.run import _main

    _main()

from gensocket._base.errors import (
    ConsumerDropped,
    GensocketError,
    ProducerError,
    ProducerLost,
    StreamEnded,
    StreamNotFound,
)
from gensocket._batch.kinds import PerSample
from gensocket._client.peek import peek
from gensocket._share.api import share
from gensocket.consumer import Consumer
from gensocket.producer import Producer
from gensocket.server import Server, serve

__all__ = [
    "Consumer",
    "ConsumerDropped",
    "GensocketError",
    "PerSample",
    "Producer",
    "ProducerError",
    "ProducerLost",
    "Server",
    "StreamEnded",
    "StreamNotFound",
    "peek",
    "serve",
    "share",
]
