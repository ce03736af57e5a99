"""`cluster=ray`, from the config to the end of the stream."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gensocket._base.errors import GensocketError, ProducerError, UsageError
from gensocket._base.signals import signals_raise
from gensocket._cluster import ray_setup
from gensocket._cluster.relay import Station
from gensocket._cluster.replica import Recipe, check_indexed
from gensocket._cluster.settings import Settings
from gensocket._server.stream import Options
from gensocket._source.composable import Composable, chain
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
    _check_replicable(producer, settings.replicas or 1)
    recipe = Recipe(_pickle(ray, producer), os.getcwd(), sys.path, options.seed, options.config)
    if settings.address is not None:
        # Each machine would cut the order for its own late trainers, and share no batch.
        options = dataclasses.replace(options, late_join=False)
    name = type(producer).__qualname__

    with signals_raise(), contextlib.ExitStack() as stack:
        station = Station(options, name)  # First, so that a name in use is refused at once.
        stack.callback(station.close)
        follow(station.engine.control.status)
        use_gpus = str(options.device) != "cpu"
        try:
            shares = stack.enter_context(ray_setup.connected(ray, settings, use_gpus))
            _check_replicable(producer, shares.count)
        except GensocketError as error:
            station.close(str(error))  # Waiting trainers must not take this for a clean stop.
            raise
        failure = _run(recipe, shares, settings, options, station, name)
    if failure is not None:
        raise ProducerError(f"The source of stream {options.name!r} failed:\n{failure}")


def _run(
    recipe: Recipe,
    shares: ray_setup.Shares,
    settings: Settings,
    options: Options,
    station: Station,
    name: str,
) -> str | None:
    from gensocket._cluster.replica_pool import Fleet
    from gensocket._cluster.supervisor import Overseer

    overseer = Overseer(Fleet(recipe, shares, settings.prefetch), settings, options, station, name)
    try:
        with _stopping_between_steps(overseer):
            asyncio.run(overseer.run())
    finally:
        station.close(overseer.failure)
        overseer.close()
    return overseer.failure


@contextlib.contextmanager
def _stopping_between_steps(overseer: Any) -> Iterator[None]:
    """Put off the first Ctrl-C or SIGTERM, which would land inside one of the loop's tasks."""
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    usual = {number: handler for number, handler in usual.items() if callable(handler)}
    caught: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def catch(number: int, frame: object) -> None:
        overseer.interrupted = True
        caught.append(number)
        restore()

    for number in usual:
        signal.signal(number, catch)
    try:
        yield
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])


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
        if replicas > 1 and isinstance(part, Composable) and part.not_replicable:
            raise UsageError(f"{part.not_replicable} Use cluster.replicas=1.")
