"""Attaching to a stream together with the jobs that should start on the same sample."""

import time
from typing import Any

from gensocket._base import checks
from gensocket._base.errors import ProducerLost, StreamEnded, StreamNotFound
from gensocket._base.limits import MAX_TRAINERS
from gensocket._schedule.members import Cohort
from gensocket._share import hydra_job
from gensocket._share.launch import Recipe
from gensocket.consumer import Consumer

_MAX_STARTS = 3


def attach(
    stream: Recipe | str,
    *,
    min_consumers: int | None,
    start_timeout: float,
    connect_timeout: float,
    **options: Any,
) -> Consumer:
    """A consumer of a running stream, or of a recipe's, once the producer is set up."""
    start_timeout = checks.seconds("start_timeout", start_timeout)
    connect_timeout = checks.seconds("connect_timeout", connect_timeout)
    job = hydra_job.current()
    label = job.label if job else None

    def connect(cohort: Cohort | None, **changes: Any) -> Consumer:
        return _connect(stream, connect_timeout, cohort, label, options | changes)

    if job and job.wave and min_consumers != 1:
        job.wave.wait_for_earlier()
    if job and job.wave and min_consumers is None:
        # Attached before the roll call, so that a job which answers it is sure to come.
        with connect(None, shard=False, job=None) as early:
            consumer = connect(job.wave.cohort(early._session.name, start_timeout))
    else:
        size = 1 if min_consumers is None else min_consumers
        size = checks.whole("min_consumers", size, most=MAX_TRAINERS)
        if job and job.side_by_side:  # Jobs that run later cannot come.
            size = min(size, job.side_by_side)
        name = f"{job.wave.name if job and job.wave else 'any'}/{size}"
        consumer = connect(Cohort(name, size, start_timeout) if size > 1 else None)
    if job:
        job.close_at_end(consumer)
    try:
        consumer._session.describe()
    except BaseException as error:
        consumer.close()
        if isinstance(error, ProducerLost) and isinstance(stream, Recipe):
            raise stream.died() from None
        raise
    return consumer


def _connect(
    stream: Recipe | str,
    timeout: float,
    cohort: Cohort | None,
    label: str | None,
    options: dict[str, Any],
) -> Consumer:
    def consumer(name: str, timeout: float) -> Consumer:
        made = Consumer.__new__(Consumer)
        made._cohort, made._label = cohort, label
        Consumer.__init__(made, name, connect_timeout=timeout, **options)
        return made

    if not isinstance(stream, Recipe):
        return consumer(stream, timeout)
    deadline, starts = time.monotonic() + timeout, 0
    while True:
        try:
            return consumer(stream.name, 0)
        except (StreamNotFound, StreamEnded, ProducerLost):  # Not there yet, or just leaving.
            if starts == _MAX_STARTS:
                raise stream.died() from None
            if time.monotonic() > deadline:
                raise stream.late() from None
        starts += stream.start(deadline)
