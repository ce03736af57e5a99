"""A language model's head, apart from its body."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor


class Head:
    """Logits for any rows of what the output layer is given.

    Many models scale, cap or shift that layer's output in their own `forward`. So this runs that
    `forward`, on a twin that shares the weights and whose body only repeats one token's answer.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        from transformers import PreTrainedModel

        self.layer = model.get_output_embeddings()
        weights = itertools.chain(model.parameters(), model.buffers())
        self._twin = twin = copy.deepcopy(model, {id(one): one for one in weights})
        layer, token = twin.get_output_embeddings(), torch.zeros(1, 1, device=device).long()
        self._inputs = {"input_ids": token, "use_cache": False, "return_dict": True}
        if model.config.is_encoder_decoder:
            self._inputs["decoder_input_ids"] = token
        answers: dict[Any, Any] = {}
        calls: list[Any] = []
        bodies = [one for one in twin.modules() if isinstance(one, PreTrainedModel)]
        hooks = [
            body.register_forward_hook(lambda body, _, answer: answers.update({body: answer}))
            for body in bodies
            if layer not in body.modules()
        ]
        hooks.append(layer.register_forward_pre_hook(lambda _, given: calls.append(given)))
        with torch.no_grad():
            logits = getattr(twin(**self._inputs), "logits", torch.empty(0))
        for hook in hooks:
            hook.remove()
        for body, answer in answers.items():
            body.forward = lambda *_, answer=answer, **__: answer
        self.vocabulary: int = logits.shape[-1]
        self.is_separable = [one[0].shape[:-1] for one in calls] == [(1, 1)] == [logits.shape[:-1]]
        """Whether the logits come from one call of the layer, with a row for each token."""
        self._given: list[Tensor] = []
        given = self._given
        layer.register_forward_pre_hook(lambda *_: given.pop(), prepend=True)

    def __call__(self, states: Tensor) -> Tensor:
        # Under autocast the states may have less precision than the layer.
        weight = self.layer.weight
        self._given.append(
            (states.to(weight.dtype) if weight.is_floating_point() else states)[None]
        )
        return self._twin(**self._inputs).logits[0]
