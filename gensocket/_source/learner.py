"""The producer's end of `Consumer.publish`: a module that follows its trainers' weights."""

import copy as copying
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import get_total_norm

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._base.limits import MAX_TRAINERS
from gensocket._batch.splitter import Splitter
from gensocket._memory import runtime
from gensocket._source.chain import chain
from gensocket.producer import Producer

OUT_OF_TURN = 0
"""Among the publishers' ids: the weights for a batch that is being made again for one of them."""


@dataclass(frozen=True)
class Weights:
    """All that one trainer has published, by the learner's names. Nothing changes it."""

    publisher: int = 0
    version: int = 0
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    leases: Mapping[str, Any] = field(default_factory=dict)
    """For each name, what keeps the trainer from writing to that tensor."""


@dataclass(frozen=True)
class LearnerSpec:
    """What a trainer must know to publish."""

    shapes: dict[str, tuple[int, ...]]
    ties: dict[str, str]
    """For each name of a tensor that has several: the first of them."""
    gpu: str | None
    """The UUID of the GPU that it is on."""
    max_staleness: int | None
    lead: int | None
    """Batches that may be made ahead, so that none goes stale at one version for each."""


class Learner:
    """A module that holds the weights which trainers `publish`. Keep it as a producer's attribute.

    In `make`, call `latest` for the module, and return `stamp(batch)`.

    Args:
        module: A module, a function that returns one, or a config with a `_target_`.
        max_staleness: A publisher gets no sample that was made with its weights of more than this
            many versions ago. `None` sets no bound.
        copy: If `False`, `module` itself is frozen and overwritten, so it must be no trainer's.
    """

    module: nn.Module

    def __init__(self, module: Any, max_staleness: int | None = None, *, copy: bool = True) -> None:
        if isinstance(module, Mapping) and "_target_" in module:
            from hydra.utils import instantiate

            module, copy = instantiate(module, _convert_="all"), False
        if callable(module) and not isinstance(module, nn.Module):
            module, copy = module(), False
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"learner must be a torch.nn.Module, or a config of one with a _target_, not "
                f"{module!r:.80}."
            )
        if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            raise UsageError("The learner has lazy layers. Call it on one batch first.")
        if max_staleness is not None:
            max_staleness = checks.whole("max_staleness", max_staleness, least=0)
        self.module = (copying.deepcopy(module) if copy else module).eval().requires_grad_(False)
        self.max_staleness = max_staleness
        self._turns: Iterator[Weights] = itertools.repeat(Weights())
        self._holds = 0, 0
        """The publisher and the version of the weights in `module`."""
        self._diverged: dict[int, int] = {}
        """By publisher: its latest version that had NaNs."""
        self._own: dict[str, torch.Tensor] = {}
        """What it had before a trainer's weights replaced it, on the host."""

    def setup(self, device: torch.device) -> None:
        """Move the module, which is frozen and in evaluation mode, to `device`."""
        self.module.to(device)

    def latest(self) -> nn.Module:
        """The module, with the newest weights of the publisher whose turn it is.

        What that one has not published, and everything while there is none, is the module's own.
        Weights with NaNs lose their turn, so that a run which diverges stops no other.
        """
        for weights in itertools.chain(itertools.islice(self._turns, MAX_TRAINERS), [Weights()]):
            name = weights.publisher, weights.version
            if name != self._holds and self._diverged.get(weights.publisher) != weights.version:
                self._load(weights)
            if name == self._holds:
                break
        return self.module

    def stamp(self, batch: Any) -> Any:
        """`batch` with the fields `version` and `publisher`, of the last call of `latest`.

        Those that a source's learner has set stay, as its weights are the older.
        """
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"A producer with a learner adds the field 'version', so its batches must be "
                f"dicts, not a {type(batch).__name__}."
            )
        stamped: Any = copying.copy(batch)
        count = Splitter().count(batch)
        for name, value in zip(("publisher", "version"), self._holds, strict=True):
            stamped.setdefault(name, torch.full((count,), value, device="cpu"))
        return stamped

    def __getstate__(self) -> dict[str, Any]:
        """A copy follows no stream."""
        return vars(self) | {"_turns": itertools.repeat(Weights())}

    @torch.inference_mode()  # A module that was built in this mode can change in no other.
    def _load(self, weights: Weights) -> None:
        published, state = weights.tensors, _tensors(self.module)
        if get_total_norm([one for one in published.values() if one.is_floating_point()]).isnan():
            self._diverged[weights.publisher] = weights.version
            return
        self._holds = weights.publisher, weights.version
        saved = {id(state[name]) for name in self._own}  # A tied tensor has several names.
        for name, tensor in state.items():
            if name in published and id(tensor) not in saved:
                self._own[name] = tensor.to("cpu", copy=True)
        for name in self._own.keys() - published.keys():
            state[name].copy_(self._own[name])
        for name, tensor in published.items():
            state[name].copy_(tensor)
        # The trainer may write to its block again as soon as `published` is let go.
        for gpu in map(runtime.index_of, published.values()):
            if gpu is not None:
                return runtime.current_stream(gpu).synchronize()


def learners(producer: Producer) -> list[Learner]:
    """Those of a producer, and of all that it wraps."""
    values = (value for part in chain(producer) for value in vars(part).values())
    return [value for value in values if isinstance(value, Learner)]


def follow(producer: Producer, newest: Mapping[int, Weights]) -> LearnerSpec | None:
    """Have a producer that is set up take each publisher's `newest` weights in turn."""
    found = learners(producer)
    if not found:
        return None
    state = _tensors(found[0].module)
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    for learner in found:
        if {name: tensor.shape for name, tensor in _tensors(learner.module).items()} != shapes:
            raise UsageError(
                "The learners of one stream all get the same weights, but these are different "
                "models. Give them the same one, or serve them as two streams."
            )
        learner._turns = in_turn(newest)
    firsts: dict[int, str] = {}
    ties = {name: firsts.setdefault(id(tensor), name) for name, tensor in state.items()}
    gpu = next((gpu for gpu in map(runtime.index_of, state.values()) if gpu is not None), None)
    bounds = [learner.max_staleness for learner in found if learner.max_staleness is not None]
    return LearnerSpec(
        shapes,
        {name: first for name, first in ties.items() if name != first},
        None if gpu is None else runtime.uuids()[gpu],
        max_staleness=min(bounds, default=None),
        lead=min(bounds, default=None),
    )


def in_turn(newest: Mapping[int, Weights]) -> Iterator[Weights]:
    """Each publisher's in turn, for ever, while another thread changes `newest`."""
    last = 0
    while True:
        # It names no weights, as a trainer cannot reuse their memory while they are held.
        ids = sorted(newest)
        if OUT_OF_TURN in ids:
            yield newest.get(OUT_OF_TURN, Weights())
            continue
        last = next((id for id in ids if id > last), ids[0] if ids else 0)
        yield newest.get(last, Weights())


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
