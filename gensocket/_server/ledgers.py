"""The ledgers of the jobs that would outlive this server."""

from gensocket._schedule.members import Action, Deliver, Member, Start
from gensocket._server.status import Trainer
from gensocket._wire.ledger import Ledger
from gensocket._wire.protocol import Started


class Ledgers:
    def __init__(self) -> None:
        self._by_trainer: dict[int, tuple[Member, Ledger]] = {}
        """The ranks of a job have the same."""

    def open(self, id: int, member: Member) -> int:
        """The descriptor of the ledger for that trainer's job."""
        book = dict(self._by_trainer.values()).get(member) or Ledger()
        self._by_trainer[id] = member, book
        return book.file.fileno()

    def write(self, actions: list[Action], trainers: dict[int, Trainer]) -> None:
        """Before any of them is carried out."""
        for action in actions if self._by_trainer else ():
            if isinstance(action, Start | Deliver) and action.reader in self._by_trainer:
                trainer, (_, book) = trainers[action.reader], self._by_trainer[action.reader]
                if isinstance(action, Start):
                    book.begin(started(trainer, action))
                else:
                    book.add(action.entries, samples=trainer.own_pace)

    def forget(self, id: int) -> None:
        if (own := self._by_trainer.pop(id, None)) and own not in self._by_trainer.values():
            own[1].file.close()

    def close(self) -> None:
        for id in list(self._by_trainer):
            self.forget(id)


def started(trainer: Trainer, start: Start) -> Started:
    return Started(trainer.number, start.position, start.until, start.resumed, start.partial)
