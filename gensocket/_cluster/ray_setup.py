"""Starting a private Ray, or joining a running one. Nothing here imports Ray at load time."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from gensocket._base.errors import GensocketError, UsageError, require
from gensocket._base.signals import handlers_restored
from gensocket._cluster.settings import Settings
from gensocket._memory.probe import usable_gpus

log = logging.getLogger(__name__)
_CONNECT_TIMEOUT = 5.0


@dataclass(frozen=True)
class Shares:
    """How many replicas there are, and what Ray reserves for each."""

    count: int
    cpus: float
    gpus: float


def load_ray(*, private: bool) -> Any:
    """Import Ray, which reads these variables as it loads."""
    # Despite its name, this is what stops Ray from looking for the machine's address by way of
    # a public DNS server. A node that is not told its address then listens on loopback.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if private:  # Loopback is open to the machine's other users.
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    return require("ray", "ray")


@contextlib.contextmanager
def without_extras() -> Iterator[None]:
    """Start nodes without the dashboard's process, the autoscaler's, or the monitoring agents.

    The first runs even with the dashboard and usage statistics off, and asks the cloud
    providers' metadata addresses where it is. Ray has no option to leave it out.
    """
    from ray._private.node import Node

    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
        mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        yield


@contextlib.contextmanager
def connected(ray: Any, settings: Settings, use_gpus: bool) -> Iterator[Shares]:
    """Be Ray's driver. A Ray that this starts is gone afterwards, with its files."""
    # Ray puts in a handler of its own as it starts.
    with contextlib.ExitStack() as stack, handlers_restored([signal.SIGTERM]) as handlers:
        if settings.address is None:
            # Not TMPDIR: Ray's sockets go in here, and their paths must be short.
            folder = tempfile.TemporaryDirectory("", "gensocket-ray-", "/tmp", True)
            stack.enter_context(folder)
            stack.callback(ray.shutdown, wait_for_processes=True)
            shares = _start(ray, settings, use_gpus, folder.name)
        else:
            stack.callback(ray.shutdown)
            shares = _join(ray, settings, use_gpus)
        handlers.close()
        yield shares


def _start(ray: Any, settings: Settings, use_gpus: bool, folder: str) -> Shares:
    gpus = usable_gpus()
    usable = gpus if use_gpus else 0
    count, cores = settings.count(usable), len(os.sched_getaffinity(0))
    cpus = max(1, cores // count) if settings.cpus is None else settings.cpus
    shares = Shares(count, cpus, settings.gpu_share(usable))
    if count * shares.gpus > gpus:
        raise UsageError(
            f"cluster.replicas={count} with cluster.gpus={shares.gpus:g} needs more than this "
            f"machine's {gpus} GPUs. Lower either, or leave cluster.gpus null."
        )
    try:
        with without_extras():
            ray.init(
                "local",
                num_cpus=count * max(1, int(cpus)),
                num_gpus=gpus,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _temp_dir=folder,
                _system_config={"enable_metrics_collection": False},
            )
    except Exception as error:  # Ray raises this very class.
        raise GensocketError(
            f"Ray did not start: {error}\nTry again, or run `ray start --head`, which keeps its "
            "logs, and add cluster.address=auto."
        ) from error
    return shares


def _join(ray: Any, settings: Settings, use_gpus: bool) -> Shares:
    try:
        if settings.address != "auto":  # Ray would try for minutes.
            socket.create_connection(settings.host_and_port(), _CONNECT_TIMEOUT).close()
        ray.init(settings.address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise UsageError(
            f"Cannot join the Ray cluster at {settings.address}: {error.__cause__ or error}\n"
            "Make this machine part of it with `ray start`, and give this command the cluster's "
            "RAY_AUTH_MODE and token. Without cluster.address, it starts a Ray of its own."
        ) from None
    total = ray.cluster_resources()
    usable = int(total.get("GPU", 0)) if use_gpus else 0
    cpus = 1 if settings.cpus is None else settings.cpus
    shares = Shares(settings.count(usable), cpus, settings.gpu_share(usable))
    for kind, each in (("CPU", shares.cpus), ("GPU", shares.gpus)):
        if shares.count * each > total.get(kind, 0):
            log.warning(
                "%d replicas need %g %ss, and the cluster has %g. Those that do not fit wait for "
                "more machines. To run them all, lower cluster.replicas or cluster.%ss.",
                *(shares.count, shares.count * each, kind, total.get(kind, 0), kind.lower()),
            )
    return shares
