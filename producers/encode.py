"""Running a frozen model once for all trainers."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gensocket._core.checks import flag, whole
from gensocket._core.samples import Splitter
from gensocket._errors import UsageError
from gensocket.producer import Producer
from gensocket.producers._image_model import ImageModel
from gensocket.producers._pretrained import Checkpoint, check_dtype, dtype_for
from gensocket.producers._stage import Stage, field_of, opened, with_field

__all__ = ["Encode"]

_OUTPUTS = ("features", "logits", "soft_label")


class Encode(Stage):
    """Adds a model's `features`, `logits` or `soft_label` (float32) to the source's batches.

    `model` is the hub name or folder of a vision model, or any module or function from the
    batch's `field` to a tensor. `conf/producer/encode.yaml` describes the other arguments.
    """

    def __init__(
        self,
        *,
        source: Producer,
        model: str | os.PathLike[str] | Callable[[Any], torch.Tensor] = "facebook/dinov2-small",
        revision: str | None = None,
        output: str = "features",
        temperature: float = 1.0,
        field: str | int = "image",
        keep_field: bool = True,
        key: str | None = None,
        resolution: int | None = None,
        dtype: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        super().__init__(source, batch_size)
        if not (isinstance(model, str | os.PathLike) or callable(model)):
            raise UsageError(f"model must be a hub name, a folder or a module, not {model!r}.")
        if output not in _OUTPUTS:
            raise UsageError(f"output must be one of {list(_OUTPUTS)}, not {output!r}.")
        if not isinstance(temperature, int | float) or not temperature > 0:
            raise UsageError(f"temperature must be above 0, not {temperature!r}.")
        if callable(model) and (resolution is not None or revision is not None):
            raise UsageError("resolution and revision are for a named model. Leave them null.")
        self._model, self._revision = model, revision
        self._output, self._temperature, self._key = output, temperature, key or output
        self._field, self._keep_field = field, flag("keep_field", keep_field)
        self._resolution = None if resolution is None else whole("resolution", resolution)
        self._dtype = check_dtype(dtype)
        self._run: Any = None
        self._about: dict[str, Any] = {}

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self._device, self._precision = device, dtype_for(self._dtype, device)
        self._splitter = Splitter()
        if callable(self._model):
            self._run = module = self._model
            self._about = {"model": getattr(module, "__name__", type(module).__name__)}
        else:
            checkpoint = Checkpoint(self._model, self._revision, "models")
            self._run = ImageModel(checkpoint, self._output != "features", self._resolution)
            module = self._run.module
            self._about = {"model": os.fspath(self._model), "revision": checkpoint.commit}
            if self._output != "features":
                self._about["classes"] = self._run.classes
        if isinstance(module, torch.nn.Module):
            module.to(device).eval()

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        return self._encoded(self.source.make_many(requests, epoch))

    def batches(self, epoch: int) -> Iterator[Any]:
        return self._encoded(self.source.batches(epoch))

    def _encoded(self, source: Iterable[Any]) -> Iterator[Any]:
        with opened(source) as batches:
            for batch in batches:
                result = self._encode(field_of(batch, self._field))
                if not self._keep_field:
                    batch = _without(batch, self._field)
                if isinstance(batch, Mapping) and self._key in batch:
                    raise UsageError(f"The source already has {self._key!r}. Choose another key.")
                yield with_field(batch, self._key, result)

    def _encode(self, inputs: Any) -> torch.Tensor:
        # A model of the user's may work in place, so it gets a copy.
        shared = callable(self._model)
        if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
            inputs, shared = torch.from_numpy(inputs.copy()), False
        rows = None
        if isinstance(inputs, torch.Tensor):
            if not len(inputs):  # The source skipped them all, and few models take no rows.
                return self._encode(inputs.new_zeros(1, *inputs.shape[1:]))[:0]
            inputs, rows = inputs.to(self._device, copy=shared), len(inputs)
        elif isinstance(self._run, ImageModel):
            raise UsageError(f"{self._field!r} is a {type(inputs).__name__}, not a tensor.")
        else:
            inputs = copy.deepcopy(inputs)
            with contextlib.suppress(UsageError):  # Only the model knows how to count these.
                rows = self._splitter.split(inputs).count
        reduced = self._precision != torch.float32
        with torch.no_grad(), torch.autocast(self._device.type, self._precision, enabled=reduced):
            result = self._run(inputs)
        if not isinstance(result, torch.Tensor):
            raise UsageError(f"The model must return a tensor, not a {type(result).__name__}.")
        if rows is not None and result.shape[:1] != (rows,):
            raise UsageError(
                f"The model must return one row per sample, but gave shape {tuple(result.shape)} "
                f"for {rows} samples. Keep the batch as its first dimension."
            )
        result = result.detach().float() if result.is_floating_point() else result
        if self._output == "soft_label":
            return (result / self._temperature).softmax(-1)
        return result

    def info(self) -> dict[str, Any]:
        info = self.source.info()
        return {**info, "encoders": {**info.get("encoders", {}), self._key: self._about}}

    def close(self) -> None:
        self._run = None
        super().close()


def _without(batch: Any, field: str | int) -> Any:
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key != field}
    if not isinstance(batch, list | tuple):
        return ()
    rest = [value for position, value in enumerate(batch) if position != field]
    return rest if isinstance(batch, list) else tuple(rest)
