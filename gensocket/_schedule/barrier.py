"""Holding first passes back until enough jobs have asked."""

from dataclasses import dataclass, field

from gensocket._schedule.jobs import Cohort, Job, Notice

_MAX_COHORTS = 256


@dataclass
class StartBarrier:
    """Opens for good once `size` jobs have come, or `timeout` seconds after the first asked."""

    size: int
    timeout: float
    is_open: bool = False
    tickets: set[str] = field(default_factory=set)
    """Those of its cohort that have attached. One that has left again is not waited for."""
    _first: float | None = None

    def update(self, asking: list[Job], is_complete: bool, now: float) -> list[Notice]:
        """Open if it is time, with a warning if that was for lack of patience."""
        if self.is_open or not asking:
            self._first = None
            return []
        self._first = now if self._first is None else self._first
        self.is_open = is_complete or now - self._first >= self.timeout
        if is_complete or not self.is_open:
            return []
        text = (
            f"Only {len(asking)} of {max(self.size, len(self.tickets))} trainers (min_consumers) "
            f"asked for a batch within {self.timeout:g} s. Starting without the rest."
        )
        return [Notice([rank.id for job in asking for rank in job.ranks.values()], text)]


class Barriers:
    """The server's own, and one for each cohort."""

    def __init__(self, size: int, timeout: float) -> None:
        self.main = StartBarrier(size, timeout)
        self._cohorts: dict[str, StartBarrier] = {}

    def enter(self, job: Job, cohort: Cohort | None) -> None:
        """A rank of `job` has attached."""
        if cohort is None or job.options.cohort is None:
            return
        barrier = self._cohorts.setdefault(cohort.name, StartBarrier(cohort.size, cohort.timeout))
        barrier.tickets.discard(cohort.ticket)  # It may have come alone, before it knew its rank.
        barrier.tickets.add(job.options.cohort.ticket)
        if len(self._cohorts) > _MAX_COHORTS:
            del self._cohorts[next(iter(self._cohorts))]

    def before(self, job: Job) -> StartBarrier | None:
        """The closed barrier that `job` stands at, if any."""
        cohort = job.options.cohort
        own = self._cohorts.get(cohort.name) if cohort and not job.has_started else None
        closed = (barrier for barrier in (own, self.main) if barrier and not barrier.is_open)
        return None if job.options.apart else next(closed, None)

    def update(self, jobs: list[Job], asking: list[Job], now: float) -> list[Notice]:
        come = sum(job.has_started or job in asking for job in jobs)
        notices = self.main.update(asking, come >= self.main.size, now)
        for name, barrier in self._cohorts.items():
            mates = {j: c.ticket for j in jobs if (c := j.options.cohort) and c.name == name}
            here = [job for job in asking if job in mates]
            late = set(mates.values()) - {mates[job] for job in here}
            size = barrier.size or len(barrier.tickets)
            notices += barrier.update(here, len(barrier.tickets - late) >= size, now)
        return notices

    def forget_open(self) -> None:
        """With no job left, the next of a cohort's name belong to a new one."""
        self._cohorts = {name: one for name, one in self._cohorts.items() if not one.is_open}
