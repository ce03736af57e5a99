"""The file that `python -m gensocket.tune` writes, and whether it suits a model."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch

from gensocket.kit import UsageError
from gensocket.producers._diffusion.bands import Bands
from gensocket.producers._diffusion.parts import denoiser_of, sample_shape
from gensocket.producers._diffusion.table import Table, noise_levels

VERSION = 2
SHIPPED = {"google/ddpm-cifar10-32": Path(__file__).with_name("ddpm-cifar10-32-refined.json")}
"""Fitted tables, by the hub name of their model."""
_REFIT = "Fit a solver to this one with: python -m gensocket.tune"


class Fitted(msgspec.Struct, kw_only=True):
    version: int
    model: str
    mark: list[float]
    """A few of the model's weights, which tell it from another of the same name."""
    guidance: float
    command: str
    steps: int
    """Which table is used when the producer's `steps` is null."""
    levels: list[tuple[Annotated[int, msgspec.Meta(ge=0)], float]]
    """Some of the model's timesteps, each with its noise level."""
    tables: list[Table]


def read_fitted(path: Path) -> Fitted:
    try:
        data = json.loads(path.read_bytes())
        version = data.get("version") if isinstance(data, dict) else None
        if version == 1:  # Its calls are all at the model's own levels.
            tables = msgspec.convert(data.get("tables"), list[Table])
            pairs = (zip(table.timesteps, table.sigmas, strict=True) for table in tables)
            data["levels"] = [(int(time), sigma) for calls in pairs for time, sigma in calls]
        if not (isinstance(version, int) and version > VERSION):
            return msgspec.convert(data, Fitted)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check scheduler.") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(
            f"{path} is not a fitted solver ({error}). Make one with: python -m gensocket.tune"
        ) from None
    raise UsageError(
        f"{path} has version {version}, and this gensocket reads up to {VERSION}. "
        "Upgrade gensocket."
    )


def write_fitted(path: Path, fitted: Fitted) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(fitted), indent=0) + b"\n")


def mark_of(denoiser: torch.nn.Module) -> list[float]:
    """Every layer has a part, since a LoRA changes only some. Older files have the first eight."""
    first, *others = denoiser.parameters()
    layers = (weight.flatten()[:1] for weight in others if weight.ndim > 1)
    return torch.cat([first.flatten()[:8], *layers]).tolist()


def fitted_table(
    path: Path, pipeline: Any, model: str, guidance: float, steps: int | None
) -> Table:
    """The file's table for `steps`, if it was fitted to this pipeline at this guidance."""
    fitted = read_fitted(path)
    tables = {len(table.timesteps): table for table in fitted.tables}
    if (table := tables.get(steps or fitted.steps)) is None:
        raise UsageError(
            f"{path} has tables for {sorted(tables)} steps, and none for {steps or fitted.steps}. "
            "Set steps to one of those."
        )
    if other := _difference(fitted, table, pipeline):
        raise UsageError(
            f"{path} was fitted to {fitted.model!r}, and {model!r} has {other}. {_REFIT}"
        )
    if fitted.guidance != guidance:
        raise UsageError(
            f"{path} was fitted at guidance {fitted.guidance:g}, not {guidance:g}. "
            f"Set guidance={fitted.guidance:g}, or fit another with: python -m gensocket.tune"
        )
    return table


def _difference(fitted: Fitted, table: Table, pipeline: Any) -> str | None:
    levels, mark = (
        noise_levels(pipeline.scheduler),
        mark_of(denoiser_of(pipeline))[: len(fitted.mark)],
    )
    for time, sigma in fitted.levels:
        if time >= len(levels) or not np.isclose(levels[time], sigma, rtol=1e-3):
            return "another noise schedule"
    if len(mark) != len(fitted.mark) or not np.allclose(mark, fitted.mark, 0.01, 1e-6):
        return "other weights"
    if table.edges is not None:
        bands = Bands(sample_shape(pipeline), table.edges, torch.device("cpu"))
        if np.shape(table.weights[0])[1] != bands.count:
            return "another image size"
    return None
