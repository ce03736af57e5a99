"""The keys of conf/train.yaml, checked."""

import dataclasses
import logging
from typing import Any

from gensocket._base import checks
from gensocket._base.errors import UsageError

log = logging.getLogger(__name__)
_DEFAULT_STEPS = 200
_METRICS = {
    **dict.fromkeys(("auto", "classify", "rotation"), ("loss", "accuracy")),
    "distill": ("loss", "text_loss", "accuracy"),
    "sae": ("loss", "explained"),
}
"""By task."""


@dataclasses.dataclass(kw_only=True)
class Settings:
    producer: dict[str, Any] | None = None
    model: dict[str, Any]
    optimizer: dict[str, Any]
    name: str
    task: str
    layer: str | None = None
    max_steps: int | None
    epochs: int | None
    batch_size: int | None
    seed: int
    data_seed: int | None
    late_join: bool = True
    device: Any
    data_device: Any
    held_out: dict[str, Any]
    eval_steps: int
    metric: str
    min_consumers: int | None
    start_timeout: float
    connect_timeout: float

    @classmethod
    def read(cls, config: dict[str, Any]) -> "Settings":
        """Keys that a user has added, to interpolate or to tell jobs apart, are only logged."""
        keys = {field.name for field in dataclasses.fields(cls)}
        if missing := sorted(keys - {"producer", "late_join", "layer"} - set(config)):
            raise UsageError(f"The config lacks {', '.join(missing)}. See --help for the keys.")
        if unread := sorted(map(str, set(config) - keys)):
            log.warning("The trainer does not read %s. See --help for its keys.", ", ".join(unread))
        return cls(**{key: value for key, value in config.items() if key in keys})

    def __post_init__(self) -> None:
        self.name = str(self.name)  # Hydra reads name=2 as a number.
        checks.one_of("task", self.task, *_METRICS)
        checks.one_of("metric", self.metric, *_METRICS[self.task])
        if self.layer is not None:
            self.layer = str(self.layer)
            if self.task != "sae":
                raise UsageError("layer is for task=sae. Add that, or leave layer out.")
        checks.whole("seed", self.seed, least=0, most=2**63 - 1)
        checks.whole("eval_steps", self.eval_steps, least=0)
        for key, least in (("max_steps", 1), ("epochs", 1), ("data_seed", None)):
            if getattr(self, key) is not None:
                checks.whole(key, getattr(self, key), least)
        if self.max_steps is None and self.epochs is None:
            self.max_steps = _DEFAULT_STEPS
        if not isinstance(self.held_out, dict):
            raise UsageError(
                "held_out holds the producer's keys that differ, as in +held_out.root=data/val. "
                "For no evaluation, set eval_steps=0."
            )
        if not checks.flag("late_join", self.late_join) and self.producer is None:
            raise UsageError(
                "late_join cannot change a running stream. Give it to the command that serves the "
                "stream, or add producer=... to start one."
            )
        if self.producer is not None and self.name != "default":
            raise UsageError(
                f"name={self.name} attaches to a running stream, and producer= starts a new one. "
                "Give only one of them."
            )
