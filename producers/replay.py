"""Serving each costly sample several times."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from gensocket import kit
from gensocket.kit import Samples, UsageError, checks
from gensocket.producers._pixel_option import are_byte_pixels
from gensocket.producers._stages.augment import (
    is_label,
    is_map,
    shifted,
    transformed,
    transformed_bytes,
)
from gensocket.producers._stages.common import field_of
from gensocket.producers._stages.gil import quick_switches
from gensocket.producers._stages.reuse import AutoReuse, FixedReuse
from gensocket.producers._stages.thread import Buffered

__all__ = ["Replay"]


class Replay(Buffered):
    """Serves each of the source's samples exactly `reuse` times, augmented afresh if asked.

    Batches are drawn at random from a buffer of at most `capacity` samples, while the source makes
    its next batch on another thread. It is sequential, because a batch depends on the buffer.

    With `reuse="auto"` the source runs flat out, and each sample is served as often as it takes
    for no trainer to wait, up to `max_reuse` times. The batches then depend on timing.
    `conf/producer/replay.yaml` describes the arguments.
    """

    def __init__(
        self,
        *,
        source: Any,
        reuse: int | Literal["auto"] = 4,
        max_reuse: int | None = None,
        capacity: int = 4096,
        batch_size: int | None = None,
        shift: float = 0,
        flip: bool = False,
        transform: Callable[[torch.Tensor], torch.Tensor] | None = None,
        field: str | int | None = None,
        keep: Sequence[str | int] = (),
    ) -> None:
        super().__init__(source, capacity, batch_size)
        if isinstance(reuse, str) and reuse != "auto":
            raise UsageError(f"reuse must be a whole number from 1 up, or auto, not {reuse!r}.")
        self.reuse = reuse if isinstance(reuse, str) else checks.whole("reuse", reuse)
        self.max_reuse = None if max_reuse is None else checks.whole("max_reuse", max_reuse)
        if max_reuse is not None and reuse != "auto":
            raise UsageError(
                f"max_reuse bounds reuse=auto, but reuse is {reuse}. "
                "Set reuse=auto, or leave max_reuse null."
            )
        checks.number("shift, a fraction of the image,", shift, least=0, below=1)
        self._shift, self._flip = shift, checks.flag("flip", flip)
        self._transform = checks.function("transform", transform)
        self._field = "image" if field is None else field
        self._keep = checks.names("keep", keep, least=0)
        self._policy: AutoReuse | FixedReuse | None = None
        self._held = contextlib.ExitStack()

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        if self.reuse == "auto":
            self.size, self.depends_on_timing = None, True
            self._held.enter_context(quick_switches())
            self._policy = AutoReuse(self.max_reuse, self.capacity, self.batch_size, self.endless)
        else:
            size = kit.epoch_size(self.source)
            self.size = None if size is None else size * self.reuse
            self._policy = FixedReuse(self.reuse, self.capacity, self.batch_size, self.endless)

    def batches(self, epoch: int) -> Iterator[Any]:
        assert self._policy is not None
        random = np.random.default_rng(kit.derive_seed(self._seed, "replay", epoch))
        with contextlib.closing(self._background.epoch(epoch, self._policy.ahead)) as arrivals:
            for samples in self._policy.epoch(arrivals, random):
                seed = int(random.integers(2**63))
                if self._shift or self._flip or self._transform is not None:
                    with kit.OwnGenerators(seed):
                        self._augment(samples)
                yield samples.batch()

    def _augment(self, samples: Samples) -> None:
        """Replace the field's column, and those that must move with it."""
        columns, images = samples.columns, field_of(samples.batch(), self._field)
        own = () if () in columns else (self._field,)
        masks = []
        if self._shift or self._flip:
            if not (isinstance(images, torch.Tensor) and images.ndim == 4):
                raise UsageError(
                    f"shift and flip need an NCHW tensor, which {self._field!r} is not. "
                    "Set shift=0 and flip=false."
                )
            masks = [path for path in columns if path != own and is_map(columns[path], images)]
        for path, column in columns.items():
            follows = path == own or (path in masks and self._transform is None)
            if not (follows or path[0] in self._keep or (len(path) == 1 and is_label(column))):
                raise UsageError(
                    f"Replay would change {self._field!r}, and cannot change {path[0]!r} to match. "
                    f"If that stays right as it is, set keep=[{path[0]}]. Otherwise augment whole "
                    "samples in a map stage around the replay."
                )
        if self._shift or self._flip:
            moved = shifted([columns[path] for path in (own, *masks)], self._shift, self._flip)
            columns.update(zip((own, *masks), moved, strict=True))
        if self._transform is not None:
            values = field_of(samples.batch(), self._field)
            apply = transformed_bytes if are_byte_pixels(values, self._field, self) else transformed
            columns[own] = apply(values, self._transform).as_subclass(torch.Tensor)

    def info(self) -> dict[str, Any]:
        reached = {"reuse_reached": self._policy.tally.reuse} if self._policy else {}
        return super().info() | reached

    def close(self) -> None:
        self._policy = None
        with self._held:
            super().close()
