"""Running a frozen model once for all trainers."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gensocket.kit import Splitter, Stage, UsageError, checks, derive_seed
from gensocket.producers._encode import inputs as given
from gensocket.producers._encode.loading import named_runner, own_runner
from gensocket.producers._encode.request import MAIN, OUTPUTS, Fields, Request
from gensocket.producers._encode.vocabulary import agree_on_vocabulary
from gensocket.producers._files.files import Warnings
from gensocket.producers._models.checkpoint import DTYPES, check_dtype, dtype_for
from gensocket.producers._stages.common import with_field
from gensocket.producers._tensors import upload

__all__ = ["Encode"]


class Encode(Stage):
    """Adds a model's `output`, and those of its `layers`, to the source's batches.

    `model` is the hub name or folder of a transformers, timm or diffusers model, or any module or
    function from the batch's `field` to a tensor or a dict of them. Its torch random numbers follow
    from the seed, the epoch and the sample's index. `conf/producer/encode.yaml` describes the other
    arguments.
    """

    def __init__(
        self,
        *,
        source: Any,
        model: str | os.PathLike[str] | Callable[..., Any] = "facebook/dinov2-small",
        revision: str | None = None,
        subfolder: str | None = None,
        output: str | None = "features",
        layers: Sequence[str] | None = None,
        temperature: float = 1.0,
        top_k: int = 64,
        field: str | int | Sequence[str | int] | Mapping[str, str | int] = "image",
        keep_field: bool = True,
        key: str | None = None,
        resolution: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        max_length: int | None = None,
        dtype: str = "auto",
        store_dtype: str = "float32",
        batch_size: int | None = None,
    ) -> None:
        super().__init__(source, batch_size)
        if not (isinstance(model, str | os.PathLike) or callable(model)):
            raise UsageError(f"model must be a hub name, a folder or a module, not {model!r}.")
        # The modules of a Sequential are called 0, 1 and so on.
        listed = [layers] if isinstance(layers, str | int) else layers or []
        self._layers = list(dict.fromkeys(map(str, checks.names("layers", listed, least=0))))
        if output not in OUTPUTS and not (output is None and self._layers):
            raise UsageError(
                f"output must be one of {list(OUTPUTS)}, or null beside layers, not {output!r}."
            )
        checks.number("temperature", temperature, above=0)
        if callable(model) and (resolution, revision, subfolder) != (None, None, None):
            raise UsageError(
                "subfolder, resolution and revision are for a named model. Leave them null."
            )
        for name, value in (("subfolder", subfolder), ("tokenizer", tokenizer)):
            if not isinstance(value, str | os.PathLike | None):
                raise UsageError(f"{name} must be a name or null, not {value!r}.")
        self._model, self._revision = model, revision
        self._subfolder = subfolder and os.fspath(subfolder)
        self._output, self._temperature = output, temperature
        self._key, self._top_k = key or output or "layers", checks.whole("top_k", top_k)
        self._field = given.check_field(field)
        self._keep_field = checks.flag("keep_field", keep_field)
        self._resolution = None if resolution is None else checks.whole("resolution", resolution)
        self._tokenizer = None if tokenizer is None else os.fspath(tokenizer)
        self._max_length = None if max_length is None else checks.whole("max_length", max_length)
        self._dtype = check_dtype(dtype)
        self._store_dtype = checks.one_of("store_dtype", store_dtype, *DTYPES)
        self._run: Any = None
        self._about: dict[str, Any] = {}
        self._warnings = Warnings()

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self.transform_seed = derive_seed(seed, "encode", self._key, str(self._field))
        self._warnings = Warnings()
        self._request = request = Request(
            output=self._output,
            layers=self._layers,
            temperature=self._temperature,
            top_k=self._top_k,
            resolution=self._resolution,
            tokenizer=self._tokenizer,
            max_length=self._max_length,
            field=self._field,
            source=self.source,
            warn=self._warnings.add,
            device=device,
            precision=dtype_for(self._dtype, device),
        )
        if callable(self._model):
            name = getattr(self._model, "__name__", type(self._model).__name__)
            self._run = own_runner(self._model, request)
        else:
            name, first = os.fspath(self._model), next(iter(given.arguments(self._field)))
            self._run = named_runner(name, self._revision, self._subfolder, first, request)
        self._about = {"model": name, "output": self._output, **self._run.about}
        is_named = not callable(self._model) and "vocab_size" in self._about
        if words := self._tokenizer or (is_named and name):  # For a reader in any folder.
            self._about["tokenizer"] = os.path.abspath(words) if os.path.isdir(words) else words
        if self._temperature != 1:
            self._about["temperature"] = self._temperature
        if self._layers:
            self._about["layers"] = list(self._layers)
        self._about |= agree_on_vocabulary(self._run, name, self._field, self.source.info())

    def transform(self, batch: Any) -> Any:
        try:
            with torch.no_grad():
                fields = self._stored(self._encode(batch))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise UsageError(
                    f"A batch does not fit in the memory of {self._request.device} while "
                    f"{self._about['model']!r} runs. Lower batch_size, or the samples' length or "
                    "resolution."
                ) from error
            raise
        if not self._keep_field:
            # A mask stays: the added fields are padded too, and only it says where.
            taken = given.arguments(self._field).items()
            dropped = [field for name, field in taken if name != "attention_mask"]
            batch = given.without(batch, dropped if len(taken) > 1 else [one for _, one in taken])
        prefix = "" if self._key == (self._output or "layers") else f"{self._key}_"
        for name, value in fields.items():
            name = self._key if name == MAIN else prefix + name
            if isinstance(batch, Mapping) and name in batch:
                raise UsageError(f"The source already has {name!r}. Choose another key.")
            batch = with_field(batch, name, value)
        return batch

    def _encode(self, batch: Any) -> Fields:
        inputs = self._run.take(batch)
        first, rows = next(iter(inputs.values())), None
        is_column = isinstance(first, torch.Tensor) or (self._run.tokens and given.is_text(first))
        if is_column and not len(first):
            return {name: one[:0] for name, one in self._run(given.one_blank_row(inputs)).items()}
        with contextlib.suppress(UsageError):  # Only the model knows how to count some.
            rows = len(first) if is_column else Splitter().split(first).count
        fields = self._run(inputs)
        for name, value in fields.items():
            if rows is not None and value.shape[:1] != (rows,):
                raise UsageError(
                    f"The model must return one row per sample, but gave shape {tuple(value.shape)}"
                    f"{name and f' in {name!r}'} for {rows} samples. Keep the batch as its first "
                    "dimension."
                )
        return fields

    def _stored(self, fields: Fields) -> Fields:
        dtype = DTYPES[self._store_dtype]
        floats = {name: one for name, one in fields.items() if one.is_floating_point()}
        stored = {name: one.detach().to(dtype) for name, one in floats.items()}
        faults = []
        for name, one in floats.items():
            if dtype == torch.float16:
                faults.append(("store_dtype", stored[name].isinf() & one.isfinite()))
            if self._request.precision == torch.float16 and not callable(self._model):
                faults.append(("dtype", one.isnan()))
        # Together, so that the host waits once.
        counts = [upload(where.sum(), self._request.device) for _, where in faults]
        if faults and torch.stack(counts).any():
            key = next(key for key, where in faults if where.any())
            raise UsageError(f"The model's output overflows float16. Set {key}=bfloat16.")
        return fields | stored

    def info(self) -> dict[str, Any]:
        info = dict(self.source.info())
        if ours := self._warnings.info():
            info["warnings"] = [*info.get("warnings", ()), *ours["warnings"]]
        return {**info, "encoders": {**info.get("encoders", {}), self._key: self._about}}

    def close(self) -> None:
        self._run = None
        super().close()
