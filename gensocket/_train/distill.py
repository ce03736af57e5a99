"""`task=distill`: a small language model learns a teacher's next-token distributions."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._train.objective import Score, Sums, listed
from gensocket.producers._tensors import upload

_LOGITS = ("top_logits", "sampled_logits", "logits")
_SPARSE = ("top_ids", "top_logprobs")
_MASK = "attention_mask"


@dataclass(frozen=True)
class Distill:
    name: ClassVar[str] = "distill"
    fields: tuple[str, ...]
    vocab_size: int
    temperature: float = 1.0

    @classmethod
    def choose(cls, info: dict[str, Any], vocab_size: int | None) -> "Distill":
        shapes = {name: field["shape"] for name, field in info["fields"].items()}
        taught = _SPARSE if _SPARSE[0] in shapes else ("logits",)
        tokens = shapes.get("input_ids", [])
        if len(tokens) != 2 or any(shapes.get(name, [])[:-1] != tokens for name in taught):
            raise UsageError(
                "task=distill needs input_ids (N x L), with top_ids and top_logprobs or with "
                f"logits for each token, and {listed(info)}. Use producer=teacher."
            )
        # A teacher may have more outputs than its tokenizer has tokens.
        stated = [about.get("vocab_size") for about in (info, *info.get("encoders", {}).values())]
        needed = max(filter(None, stated), default=0) if taught == _SPARSE else shapes["logits"][2]
        if not (vocab_size := vocab_size or needed):
            raise UsageError(
                f"Stream {info['name']!r} does not say how large its vocabulary is. "
                "Set model.vocab_size."
            )
        checks.whole("model.vocab_size", vocab_size, least=max(needed, 1))
        fields = ("input_ids", *taught, *([_MASK] if _MASK in shapes else []))
        teachers = [
            one for one in info.get("encoders", {}).values() if one.get("output") in _LOGITS
        ]
        return cls(fields, vocab_size, teachers[-1].get("temperature", 1.0) if teachers else 1.0)

    @property
    def sizes(self) -> dict[str, int]:
        return {"vocab_size": self.vocab_size}

    def score(self, model: nn.Module, batch: Any, device: torch.device, first: int) -> Score | None:
        given = {name: upload(batch[name], device) for name in self.fields}
        ids, mask = given["input_ids"].long(), given.get(_MASK)
        if not ids.numel():
            return None
        for name in ("input_ids", "top_ids"):
            # On a GPU the model checks this, and looking would make the host wait at every step.
            if name in given and ids.is_cpu and given[name].max() >= self.vocab_size:
                raise UsageError(f"{name} has token {given[name].max()}. Raise model.vocab_size.")
        output = model(ids) if mask is None else model(ids, attention_mask=mask)
        logits = getattr(output, "logits", output)
        softened = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)
        if "logits" in given:
            teacher = (given["logits"].float() / self.temperature).softmax(-1)
            losses = -(teacher * softened[..., : teacher.shape[-1]]).sum(-1)
        else:
            student = softened.gather(-1, given["top_ids"].long())
            losses = -(given["top_logprobs"].float().exp() * student).sum(-1)
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        total, tokens = losses.where(real, 0).sum(), real.sum()
        with torch.no_grad():
            logprobs = (softened if self.temperature == 1 else logits.log_softmax(-1))[:, :-1]
            following, pairs = ids[:, 1:], real[:, :-1] & real[:, 1:]
            of_text = logprobs.gather(-1, following[..., None])[..., 0]
            sums = {
                "loss": total.detach(),
                "tokens": tokens,
                "text_loss": -of_text.where(pairs, 0).sum(),
                "right": ((logprobs.max(-1).indices == following) & pairs).sum(),
                "pairs": pairs.sum(),
            }
        return Score(total / tokens.clamp(min=1), len(ids), sums)

    def figures(self, sums: Sums) -> dict[str, Tensor]:
        return {
            "loss": sums["loss"] / sums["tokens"],
            "text_loss": sums["text_loss"] / sums["pairs"],
            "accuracy": sums["right"] / sums["pairs"],
        }


class Student(nn.Module):
    """A causal transformer with tied embeddings. Positions are sinusoids, so any length fits."""

    def __init__(self, *, vocab_size: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        for key, value in (("width", width), ("depth", depth), ("heads", heads)):
            checks.whole(f"model.{key}", value)
        if width % heads or width % 2:
            raise UsageError(f"model.width must be even and a multiple of model.heads, {heads}.")
        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        device, width = input_ids.device, self.embedding.embedding_dim
        places, visible = torch.arange(input_ids.shape[1], device=device), None
        if attention_mask is not None:
            real = attention_mask.bool()
            # Padding sees itself, since attention to nothing has no value.
            visible = (places[:, None] > places) & real[:, None, None] | (places[:, None] == places)
            places = real.cumsum(1) - 1
        angles = places[..., None] * 1e-4 ** (torch.arange(0, width, 2, device=device) / width)
        states = self.embedding(input_ids) + 0.02 * torch.cat([angles.sin(), angles.cos()], -1)
        for block in self.blocks:
            states = block(states, visible)
        return nn.functional.linear(self.norm(states), self.embedding.weight)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        for last in (self.merge, self.mlp[-1]):  # Each block starts as the identity.
            for parameter in last.parameters():
                nn.init.zeros_(parameter)

    def forward(self, states: Tensor, visible: Tensor | None) -> Tensor:
        parts = self.project(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(
            parts[0], parts[1], parts[2], attn_mask=visible, is_causal=visible is None
        )
        states = states + self.merge(seen.transpose(1, 2).flatten(2))
        return states + self.mlp(states)
