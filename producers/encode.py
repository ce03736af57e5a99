"""Running a frozen model once for all trainers."""

import contextlib
import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gensocket.kit import Stage, UsageError, checks, derive_seed, leaves, splitter_for
from gensocket.producers._models.checkpoint import Checkpoint, check_dtype, dtype_for
from gensocket.producers._models.image import ImageModel
from gensocket.producers._pixel_option import are_byte_pixels
from gensocket.producers._stages.common import field_of, like, with_field
from gensocket.producers._tensors import upload

__all__ = ["Encode"]

_OUTPUTS = ("features", "logits", "soft_label")


class Encode(Stage):
    """Adds a model's `features`, `logits` or `soft_label` (float32) to the source's batches.

    `model` is the hub name or folder of a vision model, or any module or function from the
    batch's `field` to a tensor. Its torch random numbers follow from the seed, the epoch and the
    sample's index. `conf/producer/encode.yaml` describes the other arguments.
    """

    def __init__(
        self,
        *,
        source: Any,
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
        checks.number("temperature", temperature, above=0)
        if callable(model) and (resolution is not None or revision is not None):
            raise UsageError("resolution and revision are for a named model. Leave them null.")
        self._model, self._revision = model, revision
        self._output, self._temperature, self._key = output, temperature, key or output
        self._field, self._keep_field = field, checks.flag("keep_field", keep_field)
        self._resolution = None if resolution is None else checks.whole("resolution", resolution)
        self._dtype = check_dtype(dtype)
        self._run: Any = None
        self._about: dict[str, Any] = {}

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self._device, self._precision = device, dtype_for(self._dtype, device)
        self.transform_seed = derive_seed(seed, "encode", self._key, self._field)
        self._splitter = splitter_for(self.source)
        if callable(self._model):
            self._run = module = self._model
            self._about = {"model": getattr(module, "__name__", type(module).__name__)}
        else:
            checkpoint = Checkpoint(self._model, self._revision, "models")
            classify = self._output != "features"
            self._run = ImageModel(checkpoint, classify, self._resolution, self._precision)
            module = self._run.module
            self._about = {"model": os.fspath(self._model), "revision": checkpoint.commit}
            if classify:
                self._about["classes"] = self._run.classes
        if isinstance(module, torch.nn.Module):
            module.to(device).eval()

    def transform(self, batch: Any) -> Any:
        result = self._encode(field_of(batch, self._field))
        if not self._keep_field:
            batch = _without(batch, self._field)
        if isinstance(batch, Mapping) and self._key in batch:
            raise UsageError(f"The source already has {self._key!r}. Choose another key.")
        return with_field(batch, self._key, result)

    def _moved(self, tensor: torch.Tensor, own: bool) -> torch.Tensor:
        moved = upload(tensor, self._device)
        return moved.clone() if own and moved is tensor else moved

    def _encode(self, inputs: Any) -> torch.Tensor:
        # A model of the user's may work in place, so it gets a copy.
        shared = callable(self._model)
        if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
            inputs, shared = torch.from_numpy(inputs.copy()), False
        rows = None
        if isinstance(inputs, torch.Tensor):
            if not len(inputs):  # The source skipped them all, and few models take no rows.
                return self._encode(inputs.new_zeros(1, *inputs.shape[1:]))[:0]
            inputs, rows = self._moved(inputs, own=shared), len(inputs)
            if callable(self._model) and are_byte_pixels(inputs, self._field, self.source):
                inputs = inputs / 255
        elif isinstance(self._run, ImageModel):
            raise UsageError(f"{self._field!r} is a {type(inputs).__name__}, not a tensor.")
        else:
            # Through deepcopy's memo, so that containers keep their classes.
            tensors = (leaf for _, leaf in leaves(inputs) if isinstance(leaf, torch.Tensor))
            inputs = copy.deepcopy(inputs, {id(one): self._moved(one, own=True) for one in tensors})
            with contextlib.suppress(UsageError):  # Only the model knows how to count these.
                rows = self._splitter.split(inputs).count
        # A named model was loaded in its precision. The user's own keeps its weights.
        precision = (
            torch.autocast(self._device.type, self._precision)
            if callable(self._model) and self._precision != torch.float32
            else contextlib.nullcontext()
        )
        with torch.no_grad(), precision:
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
        return like(batch, {key: value for key, value in batch.items() if key != field})
    if not isinstance(batch, list | tuple):
        return ()
    rest = [value for position, value in enumerate(batch) if position != field]
    return rest if isinstance(batch, list) else tuple(rest)
