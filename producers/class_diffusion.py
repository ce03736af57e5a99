"""Labelled images from a class-conditional diffusion model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gensocket.kit import UsageError, checks
from gensocket.producers._diffusion.base import Varied, check_guidance
from gensocket.producers._diffusion.classes import (
    Weights,
    check_names,
    check_weights,
    class_shares,
    draw,
)
from gensocket.producers._diffusion.hardness import Steerable
from gensocket.producers._diffusion.noise import uniforms
from gensocket.producers._diffusion.parts import decoder_of, denoiser_of
from gensocket.producers._learner import steered

__all__ = ["ClassDiffusion"]

_DIT_GUIDANCE = 4.0  # As in DiT's own pipeline.


class ClassDiffusion(Steerable):
    """Batches of `image`, `label`, `prompt` and `index` from a DiT or a class-conditional UNet.

    `conf/producer/class_diffusion.yaml` describes the arguments. `common` are `Steerable`'s.
    """

    def __init__(
        self,
        *,
        model: Any = "facebook/DiT-XL-2-256",
        classes: Sequence[str] | None = None,
        class_weights: Weights | None = None,
        guidance: float | None = None,
        null_label: int | None = None,
        **common: Any,
    ) -> None:
        super().__init__(model=model, **common)
        check_weights(class_weights)
        self._classes = check_names(classes) or []
        self._weights = class_weights
        self._guidance = check_guidance(guidance)
        self._null_label = (
            None if null_label is None else checks.whole("null_label", null_label, least=0)
        )

    def setup(self, device: torch.device, seed: int) -> None:
        pipeline = self._load(device, seed)
        count, null_label, guidance = self._conditioning(denoiser_of(pipeline))
        if guidance != 1 and null_label is None:
            raise UsageError(
                "guidance needs the label that the model was trained to read as 'no class'. "
                "Set null_label, or guidance=1 if it has none."
            )
        if self._latents and decoder_of(pipeline) is None:
            raise UsageError(f"{self._name!r} works on pixels, not latents. Set latents=false.")
        # A batch's labels count from 0 with no gap, wherever the model keeps its null label.
        self._embeddings = np.array([number for number in range(count) if number != null_label])
        self._classes = self._names(pipeline)
        self._shares = class_shares(self._weights, self._classes)
        self._steer(pipeline)
        self._sampler = self._build_sampler(
            pipeline, labelled=True, guidance=guidance, null_label=null_label or 0
        )

    @steered
    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        labels = self._draw(indices)
        return {
            **self._sampled(indices, self._latents),
            "label": self._tensor(labels),
            "prompt": [self._classes[label] for label in labels],
            "index": self._tensor(indices),
        }

    def vary(self, images: torch.Tensor, generators: list[Any], given: list[Any]) -> Varied:
        return super().vary(images, generators, self._embeddings[given].tolist())

    def info(self) -> dict[str, Any]:
        return {**super().info(), "classes": list(self._classes)}

    def _draw(self, indices: list[int]) -> Any:
        return draw(self._shares, uniforms(self._seed, self._split, indices, "label"))

    def _labels(self, indices: list[int]) -> list[torch.Tensor]:
        return [self._tensor(self._embeddings[self._draw(indices)].repeat(self._views or 1))]

    def _conditioning(self, model: Any) -> tuple[int, int | None, float]:
        """How many labels the model takes, which of them means no class, and the guidance."""
        null_label, usual = self._null_label, 1.0
        is_unet = type(model).__name__ == "UNet2DModel"
        if is_unet and isinstance(model.class_embedding, torch.nn.Embedding):
            count = model.class_embedding.num_embeddings
        elif is_unet and model.config.class_embed_type == "timestep":
            if not self._classes:
                raise UsageError(f"{self._name!r} does not say its classes. Name them in classes.")
            count = len(self._classes) + (null_label is not None)
        elif type(model).__name__ == "DiTTransformer2DModel":
            count, usual = model.config.num_embeds_ada_norm + 1, _DIT_GUIDANCE
            null_label = count - 1 if null_label is None else null_label
        else:
            raise UsageError(
                f"{self._name!r} is neither a DiT nor a UNet with class embeddings. Use "
                "producer=diffusion if it takes no labels, or producer=text_to_image."
            )
        if null_label is not None and null_label >= count:
            raise UsageError(
                f"null_label is {null_label}, but the model's labels end at {count - 1}."
            )
        return count, null_label, usual if self._guidance is None else self._guidance

    def _names(self, pipeline: Any) -> list[str]:
        if not self._classes:
            known = {str(label): name for name, label in getattr(pipeline, "labels", {}).items()}
            if pipeline.name_or_path:  # The pipeline keeps only the reverse map, which loses twins.
                known = pipeline.load_config(pipeline.name_or_path).get("id2label") or known
            return [known.get(str(label), str(label)) for label in range(len(self._embeddings))]
        if len(self._classes) != len(self._embeddings):
            raise UsageError(
                f"classes has {len(self._classes)} names, but the model has "
                f"{len(self._embeddings)} classes. Name them all, and choose among them with "
                "class_weights. If one of its labels means 'no class', set null_label."
            )
        return self._classes
