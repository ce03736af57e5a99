"""`task=distill`: a small language model learns a teacher's next-token distributions."""

from typing import Any

import torch
from torch import Tensor, nn

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._train.settings import Settings
from gensocket._train.task import Score, Sums, listed
from gensocket.producers._tensors import upload

_LOGITS = ("top_logits", "sampled_logits", "logits")
_SPARSE = ("top_ids", "top_logprobs")
_MASK, _IGNORED = "attention_mask", -100
_LEAST_REST = 1e-6
"""What float32 can tell of the probability that a sum leaves over."""


class Distill:
    name = "distill"

    def __init__(self, info: dict[str, Any], settings: Settings) -> None:
        shapes = {name: field["shape"] for name, field in info["fields"].items()}
        taught = _SPARSE if _SPARSE[0] in shapes else ("logits",)
        tokens = shapes.get("input_ids", [])
        if len(tokens) != 2 or any(shapes.get(name, [])[:-1] != tokens for name in taught):
            raise UsageError(
                "task=distill needs input_ids (N x L), with top_ids and top_logprobs or with "
                f"logits for each token, and {listed(info)}. Use producer=teacher."
            )
        encoders = list(info.get("encoders", {}).values())
        teacher: Any = next((one for one in reversed(encoders) if one.get("output") in _LOGITS), {})
        if settings.kl == "reverse" and teacher.get("output") == "sampled_logits":
            raise UsageError(
                "kl=reverse needs the teacher's own probabilities, and sampled_logits are weights "
                "that are right only on average. Set producer.output=top_logits or logits."
            )
        # A teacher may have more outputs than its tokenizer has tokens.
        stated = [about.get("vocab_size") for about in (info, *encoders)]
        needed = max(filter(None, stated), default=0) if taught == _SPARSE else shapes["logits"][2]
        if not (vocab_size := settings.model.get("vocab_size") or needed):
            raise UsageError(
                f"Stream {info['name']!r} does not say how large its vocabulary is. "
                "Set model.vocab_size."
            )
        checks.whole("model.vocab_size", vocab_size, least=max(needed, 1))
        marks = [name for name in (_MASK, "labels") if shapes.get(name) == tokens]
        self.fields = ["input_ids", *taught, *marks]
        self.facts: dict[str, Any] = {
            "vocab_size": vocab_size,
            "vocabulary": info.get("vocabulary"),
        }
        self.temperature, self.kl = teacher.get("temperature", 1.0), settings.kl

    def score(self, model: nn.Module, batch: Any, device: torch.device, first: int) -> Score | None:
        given = {name: upload(batch[name], device) for name in self.fields}
        ids, mask = given["input_ids"].long(), given.get(_MASK)
        if not ids.numel():
            return None
        for name in ("input_ids", "top_ids"):
            # On a GPU the model checks this, and looking would make the host wait at every step.
            if name in given and ids.is_cpu and given[name].max() >= self.facts["vocab_size"]:
                raise UsageError(f"{name} has token {given[name].max()}. Raise model.vocab_size.")
        output = model(ids) if mask is None else model(ids, attention_mask=mask)
        logits = getattr(output, "logits", output).float()
        softened = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)
        if "logits" in given:
            teacher = (given["logits"].float() / self.temperature).log_softmax(-1)
            teacher, student = teacher[..., : logits.shape[-1]], softened[..., : teacher.shape[-1]]
        else:
            teacher = given["top_logprobs"].float()
            student = softened.gather(-1, given["top_ids"].long())
        if self.kl == "forward":
            losses = -(teacher.exp() * student).sum(-1)
        else:
            losses = _reverse_kl(student, teacher)
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        pairs = real[:, :-1] & real[:, 1:]
        if "labels" in given:  # A place teaches the token after it.
            pairs = pairs & (given["labels"][:, 1:] != _IGNORED)
            real = nn.functional.pad(pairs, (0, 1))
        total, tokens = losses.where(real, 0).sum(), real.sum()
        with torch.no_grad():
            logprobs = (softened if self.temperature == 1 else logits.log_softmax(-1))[:, :-1]
            of_text = logprobs.gather(-1, ids[:, 1:, None])[..., 0]
            sums = {
                "loss": total.detach(),
                "tokens": tokens,
                "text_loss": -of_text.where(pairs, 0).sum(),
                "right": ((logprobs.max(-1).indices == ids[:, 1:]) & pairs).sum(),
                "pairs": pairs.sum(),
            }
        return Score(total / tokens.clamp(min=1), len(ids), sums)

    def figures(self, sums: Sums) -> dict[str, Tensor]:
        return {
            "loss": sums["loss"] / sums["tokens"],
            "text_loss": sums["text_loss"] / sums["pairs"],
            "accuracy": sums["right"] / sums["pairs"],
        }


def _reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """From the log-probabilities of some tokens. The others count as one, of the least among these.

    Left out, they would be a place to flee to. With all that the teacher leaves over, a student
    would gain by spending that much on any of them, however wrong.
    """
    ours, theirs = ((1 - x.exp().sum(-1)).clamp(min=_LEAST_REST).log() for x in (student, teacher))
    rest = ours.exp() * (ours - theirs.minimum(teacher.amin(-1)))
    return (student.exp() * (student - teacher)).sum(-1) + rest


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
