"""The keys of conf/train.yaml, checked."""

import logging
from importlib import resources
from types import SimpleNamespace
from typing import Any

import yaml

from gensocket._base import checks
from gensocket._base.errors import UsageError

log = logging.getLogger(__name__)
Config = dict[str, Any]
_DEFAULT_STEPS = 200
_METRICS = {
    **dict.fromkeys(("auto", "classify", "rotation"), ("loss", "accuracy")),
    "distill": ("loss", "text_loss", "accuracy"),
    "sae": ("loss", "explained"),
}
"""By task."""


class Settings(SimpleNamespace):
    """Keys that a user has added, to interpolate or to tell jobs apart, are only logged."""

    def __init__(self, config: Config) -> None:
        keys = yaml.safe_load((resources.files("gensocket.conf") / "train.yaml").read_bytes())
        keys |= {"producer": None, "schedule": None, "model": {}, "optimizer": {}, "task": "auto"}
        if unread := sorted(map(str, config.keys() - keys)):
            log.warning("The trainer does not read %s. See --help for its keys.", ", ".join(unread))
        vars(self).update(keys | config)
        checks.one_of("task", self.task, *_METRICS)
        checks.one_of("metric", self.metric, *_METRICS[self.task])
        checks.one_of("kl", self.kl, "forward", "reverse")
        checks.whole("seed", self.seed, least=0, most=2**63 - 1)
        checks.whole("eval_steps", self.eval_steps, least=0)
        for key in ("max_steps", "epochs", "publish_every", "checkpoint_every", "eval_every"):
            if getattr(self, key) is not None:
                checks.whole(key, getattr(self, key))
        for key, task in (("layer", "sae"), ("kl", "distill")):
            if getattr(self, key) != keys[key] and self.task != task:
                raise UsageError(f"{key} is for task={task}. Add that, or leave {key} out.")
        if self.schedule and not self.max_steps:
            raise UsageError("A schedule needs to know the run's length. Set max_steps.")
        self.max_steps: Any = self.max_steps or (None if self.epochs else _DEFAULT_STEPS)
        if not isinstance(self.held_out, dict):
            raise UsageError(
                "held_out holds the producer's keys that differ, as in +held_out.root=data/val. "
                "For no evaluation, set eval_steps=0."
            )
        if not isinstance(self.validation, dict | None):
            raise UsageError(f"Choose that producer with producer@validation={self.validation}.")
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
