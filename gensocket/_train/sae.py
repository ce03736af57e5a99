"""`task=sae`: a sparse autoencoder learns to rebuild a layer's activations."""

from typing import Any

import torch
from torch import Tensor, nn

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._train.settings import Settings
from gensocket._train.task import Score, Sums, field_at, listed
from gensocket.producers._tensors import upload

_MASK = "attention_mask"


class Autoencode:
    """Rows are scaled to length 1, or a language model's few huge ones would be all that counts."""

    name = "sae"

    def __init__(self, info: dict[str, Any], settings: Settings) -> None:
        fields, layer = info["fields"], "" if settings.layer is None else str(settings.layer)
        floats = (name for name in fields if "float" in fields[name]["dtype"])
        fit = [name for name in floats if len(fields[name]["shape"]) in (2, 3)]
        found = [name for name in fit if (name == layer if layer else name != "top_logprobs")]
        if len(found) != 1:
            fix = f"Set layer to one of {fit}" if fit else "Use producer=activations"
            raise UsageError(
                "task=sae needs one field of floats (rows x width, or sequences x tokens x width)"
                f"{f' named {layer!r}' if layer else ''}, and {listed(info)}. {fix}."
            )
        shape = fields[found[0]]["shape"]
        masks = [name for name in fields if "mask" in name] if len(shape) == 3 else []
        if masks and fields.get(_MASK, {}).get("shape") != shape[:2]:
            raise UsageError(
                f"task=sae cannot tell whether {masks[0]} marks the padding of {found[0]}: "
                f"{listed(info)}. Put producer=shuffle around it, with flatten and mask."
            )
        self.fields, self.facts = [*found, _MASK] if masks else found, {"in_features": shape[-1]}

    def score(self, model: nn.Module, batch: Any, device: torch.device, first: int) -> Score | None:
        values, *mask = (upload(field_at(batch, name), device) for name in self.fields)
        rows = values[mask[0].bool()] if mask else values.flatten(0, -2)
        if not len(rows):
            return None
        rows = nn.functional.normalize(rows.float(), dim=1)
        rebuilt, codes = model(rows)
        error = (rebuilt - rows).square().sum()
        sums = {
            "error": error.detach(),
            "rows": error.new_full((), len(rows)),
            "total": rows.sum(0),
            "squares": rows.square().sum(),
            "fired": codes.detach().bool().sum(0, dtype=torch.float32),
        }
        return Score(error / len(rows), len(values), sums)

    def figures(self, sums: Sums) -> dict[str, Tensor]:
        variance = sums["squares"] - sums["total"].square().sum() / sums["rows"]
        return {
            "loss": sums["error"] / sums["rows"],
            "explained": 1 - sums["error"] / variance,
            "active": sums["fired"].sum() / sums["rows"],
            "dead": (sums["fired"] == 0).double().mean(),
        }


class TopK(nn.Module):
    """Rebuilds each row from its `k` strongest latents. Returns that, and the latents."""

    def __init__(self, *, in_features: int, expansion: int, k: int) -> None:
        super().__init__()
        latents = in_features * checks.whole("model.expansion", expansion)
        self.k = checks.whole("model.k", k, most=latents)
        directions = nn.functional.normalize(torch.randn(latents, in_features), dim=1)
        self.centre = nn.Parameter(torch.zeros(in_features))
        # Weights are stored with entries near 0.1, so that one learning rate suits any width.
        self.scale = 10 * in_features**-0.5
        self.encoder = nn.Parameter(directions / self.scale)
        self.decoder = nn.Parameter(directions / self.scale)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.scale
        strengths = nn.functional.linear((rows - self.centre * scale) * scale, self.encoder)
        top, chosen = strengths.topk(self.k, sorted=False)
        top = top.relu()
        # Reads k rows of the decoder for each input, where a product would read them all.
        rebuilt = nn.functional.embedding_bag(
            chosen, self.decoder, per_sample_weights=top, mode="sum"
        )
        codes = torch.zeros_like(strengths).scatter_(1, chosen, top)
        return (rebuilt + self.centre) * scale, codes
