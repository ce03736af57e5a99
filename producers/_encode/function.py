"""Running a module or function of the user's."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.inputs import is_text, own_copy
from gensocket.producers._encode.layers import Layers
from gensocket.producers._encode.logits import draws_for, few_rows_at_a_time, from_logits
from gensocket.producers._encode.request import FROM_LOGITS, Fields, Inputs, Request
from gensocket.producers._encode.tokens import Tokens


class Function:
    def __init__(self, module: Any, request: Request, tokens: Tokens | None = None) -> None:
        self.module, self._request, self.tokens = module, request, tokens
        self.about: dict[str, Any] = {}
        if isinstance(module, torch.nn.Module):
            module.to(request.device).eval()
        self._layers = Layers(module, request)
        try:
            self._signature = inspect.signature(getattr(module, "forward", module))
        except (TypeError, ValueError):  # A built-in function has none.
            self._signature = inspect.signature(lambda *_, **__: None)

    def __call__(self, inputs: Inputs) -> Fields:
        made: Fields = {}
        (name, first), *_ = inputs.items()
        if self.tokens and is_text(first):
            made = self.tokens(first)
            made.pop("token_type_ids", None)
            inputs = {**inputs, name: made["input_ids"]}
            if "attention_mask" in self._signature.parameters:
                inputs["attention_mask"] = made["attention_mask"]
        inputs = {name: own_copy(value, self._request.device) for name, value in inputs.items()}
        return few_rows_at_a_time(self._run, inputs, self._request) | made

    def _run(self, inputs: Inputs, draws: Tensor | None) -> Fields:
        request, (in_order, by_name) = self._request, self._arguments(inputs)
        with request.autocast():
            result, layers = self._layers.run(lambda: self.module(*in_order, **by_name))
        if request.output is None:
            return layers
        if isinstance(result, Mapping):
            if request.output in FROM_LOGITS and "logits" in result:
                result = result["logits"]
            elif request.output == "hidden" and "last_hidden_state" in result:
                result = result["last_hidden_state"]
            else:
                return self._fields(result) | layers
        if not isinstance(result, Tensor):
            raise UsageError(
                f"The model must return a tensor or a dict of them, not a {type(result).__name__}."
            )
        if draws is None and result.ndim:
            draws = draws_for(len(result), request)
        return from_logits(result, request, draws) | layers

    def _arguments(self, inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
        """Of several fields, those that have a parameter's name go to it, and the rest in order."""
        if len(inputs) == 1 and not self._request.by_name:
            return list(inputs.values()), {}
        parameters = self._signature.parameters.values()
        names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if self._request.by_name or [p.kind for p in parameters] == [inspect.Parameter.VAR_KEYWORD]:
            names = set(inputs)
        in_order = [value for name, value in inputs.items() if name not in names]
        by_name = {name: value for name, value in inputs.items() if name in names}
        try:
            self._signature.bind(*in_order, **by_name)
        except TypeError as error:
            raise UsageError(
                f"The model takes {list(self._signature.parameters)}, and cannot be given "
                f"{list(inputs)}: {error}. Set field to a mapping from its arguments to fields."
            ) from error
        return in_order, by_name

    def _fields(self, result: Mapping[Any, Any]) -> Fields:
        if self._request.output in FROM_LOGITS:
            raise UsageError(
                f"output={self._request.output} needs 'logits', but the model returned "
                f"{list(result)}. To serve those as they are, set output=features."
            )
        if not result:
            raise UsageError("The model returned an empty dict. Return a tensor under each name.")
        for name, value in result.items():
            if not (name and isinstance(name, str) and isinstance(value, Tensor)):
                raise UsageError(
                    "The model's dict must hold tensors under names, but has a "
                    f"{type(value).__name__} under {name!r}."
                )
        return dict(result)
