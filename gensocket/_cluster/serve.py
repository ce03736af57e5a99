"""`cluster=ray`, from the config to the end of the stream."""

import asyncio
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any

from gensocket._base.errors import GensocketError, ProducerError, UsageError
from gensocket._base.signals import first_signal_deferred, signals_raise
from gensocket._cluster import ray_setup
from gensocket._cluster.relay import MachineServer
from gensocket._cluster.replica import Recipe, check_indexed
from gensocket._cluster.settings import Settings
from gensocket._server.stream import Options
from gensocket._source.chain import chain, declare_rows
from gensocket.producer import Producer


def serve_on_ray(
    node: Any,
    options: Options,
    build: Callable[[], Any],
    follow: Callable[[Callable[[], dict[str, Any]]], None],
) -> None:
    """Serve what `build` returns, as the config `node` says. `follow` is given the status."""
    settings = Settings.read(node)
    if options.idle_exit is not None:
        raise UsageError("A shared stream cannot use a cluster. Serve it with python -m gensocket.")
    ray = ray_setup.load_ray(private=settings.address is None)
    producer = build()
    check_indexed(producer)
    declare_rows(producer, options.rows_are_samples)
    _check_replicable(producer, settings.replicas or 1)
    recipe = Recipe(
        _pickle(ray, producer), os.getcwd(), sys.path, options.seed or 0, options.config
    )
    if settings.address is not None:
        # Each machine would draw batches for its own trainers, and share none.
        options = dataclasses.replace(options, late_join=False)
    options = dataclasses.replace(options, saved_name=type(producer).__qualname__)

    with signals_raise(), contextlib.ExitStack() as stack:
        server = MachineServer(options)  # First, so that a name in use is refused at once.
        stack.callback(server.close)
        follow(server.engine.control.status)
        use_gpus = str(options.device) != "cpu"
        try:
            shares = stack.enter_context(ray_setup.connected(ray, settings, use_gpus))
            _check_replicable(producer, shares.count)
        except GensocketError as error:
            server.close(str(error))  # Waiting trainers must not take this for a clean stop.
            raise
        # These import Ray, which had to be loaded first.
        from gensocket._cluster.replica_pool import ReplicaPool
        from gensocket._cluster.supervisor import Supervisor

        supervisor = Supervisor(
            ReplicaPool(recipe, shares, settings.prefetch), settings, options, server
        )
        try:
            with first_signal_deferred(supervisor.interrupt):  # It would land inside some task.
                asyncio.run(supervisor.run())
        finally:
            server.close(supervisor.failure)
            supervisor.close()
    if supervisor.failure is not None:
        raise ProducerError(f"The source of stream {options.name!r} failed:\n{supervisor.failure}")


def _pickle(ray: Any, producer: Producer) -> bytes:
    try:
        return ray.cloudpickle.dumps(producer)
    except Exception as error:
        raise UsageError(
            f"{type(producer).__name__} cannot be sent to replicas ({error}). "
            "Open files, locks and models in its setup, not in its __init__."
        ) from None


def _check_replicable(producer: Producer, replicas: int) -> None:
    for part in chain(producer):
        if replicas > 1 and part.not_replicable:
            raise UsageError(f"{part.not_replicable} Use cluster.replicas=1.")
