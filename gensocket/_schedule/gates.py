"""Holding first passes back until enough trainers have asked."""

from gensocket._schedule.members import Cohort, Gate, Member, Notice

_MAX_COHORTS = 256


class Gates:
    """The server's own gate, and one for each cohort."""

    def __init__(self, size: int, timeout: float) -> None:
        self.main = Gate(size, timeout)
        self._cohorts: dict[str, Gate] = {}

    def before(self, member: Member) -> Gate | None:
        """The closed gate that `member` stands at, if any."""
        if member.resume is not None and member.resume.script is not None:
            return None  # The other ranks may be waiting for this one.
        cohort = member.terms.cohort
        if cohort and not member.started and not (gate := self.of(cohort)).is_open:
            return gate
        return None if self.main.is_open else self.main

    def of(self, cohort: Cohort) -> Gate:
        if cohort.name not in self._cohorts:
            self._cohorts[cohort.name] = Gate(cohort.size, cohort.timeout)
            if len(self._cohorts) > _MAX_COHORTS:
                del self._cohorts[next(iter(self._cohorts))]
        return self._cohorts[cohort.name]

    def update(self, asking: list[Member], now: float) -> list[Notice]:
        """Open those whose time has come."""
        if self.main.is_open and not (asking or self._cohorts):
            return []
        for member in asking:
            if member.terms.cohort:
                self.of(member.terms.cohort)
        queues = [(self.main, asking)]
        for name, gate in self._cohorts.items():
            mates = [m for m in asking if m.terms.cohort and m.terms.cohort.name == name]
            queues.append((gate, mates))
        return [
            Notice([reader.id for member in queue for reader in member.readers.values()], warning)
            for gate, queue in queues
            if (warning := gate.update(queue, now))
        ]

    def reset(self) -> None:
        self.main = Gate(self.main.size, self.main.timeout)
        self._cohorts = {name: gate for name, gate in self._cohorts.items() if not gate.is_open}
