"""The process that serves a shared stream. Its config comes on standard input."""

import contextlib
import faulthandler
import sys
from collections.abc import Iterable
from typing import Any

import torch
import yaml

from gensocket._base.errors import ProducerError, UsageError
from gensocket._cli.hydra_app import describe_mistake
from gensocket._cli.serve import serve_config
from gensocket._server.engine import Engine
from gensocket._server.stream import Options
from gensocket._share.code_files import ImportLog
from gensocket._wire.address import NameTaken
from gensocket.producer import Producer

_IDLE_EXIT = 10.0


class _Unbuilt(Producer):
    """Stands in for a producer that could not be built, so that every job is told why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def setup(self, device: torch.device, seed: int) -> None:
        raise UsageError(self._reason)

    def batches(self, epoch: int) -> Iterable[Any]:
        return ()


def main() -> None:
    faulthandler.enable()
    config = yaml.safe_load(sys.stdin.buffer)
    ImportLog(config["name"])
    try:
        serve_config(config, idle_exit=_IDLE_EXIT)
    except NameTaken:
        return
    except ProducerError as error:
        sys.exit(f"error: {error}")
    except Exception as error:
        reason = describe_mistake(error)
        print(f"error: {reason}", file=sys.stderr)
        options = Options(name=config["name"], idle_exit=_IDLE_EXIT)
        with contextlib.suppress(NameTaken, ProducerError):
            Engine(_Unbuilt(reason), options, background=False).run()
        sys.exit(1)
