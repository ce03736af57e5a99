"""Not waiting for a machine that has gone silent. Ray may take a minute to give up on it."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")
MAX_TRIES = 3


class Lost(Exception):
    """The machine that the answer was to come from is silent."""


async def unless(lost: asyncio.Event, work: Awaitable[T]) -> T:
    """The result of `work`, or `Lost` if that event comes first."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(x) for x in (work, lost.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise Lost("Its machine does not answer.")
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
            # asyncio logs an error that no one has looked at.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
