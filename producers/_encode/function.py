"""Running a module or function of the user's."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.inputs import arguments, is_text, own_copy
from gensocket.producers._encode.request import FROM_LOGITS, MAIN, Fields, Inputs, Request
from gensocket.producers._encode.runner import Runner
from gensocket.producers._encode.tokens import Tokens
from gensocket.producers._pixel_option import are_byte_pixels
from gensocket.producers._tensors import upload


class Function(Runner):
    def __init__(self, module: Any, request: Request) -> None:
        super().__init__(module, request, own=True)
        self.tokens = Tokens(request, None) if request.tokenizer else None
        try:
            self._signature = inspect.signature(getattr(module, "forward", module))
        except (TypeError, ValueError):  # A built-in function has none.
            self._signature = inspect.signature(lambda *_, **__: None)

    def take(self, batch: Any) -> Inputs:
        inputs, request = super().take(batch), self._request
        for name, field in arguments(request.field).items():
            if are_byte_pixels(inputs[name], field, request.source):
                inputs[name] = upload(inputs[name], request.device) / 255
        return inputs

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
        return super().__call__(inputs) | made

    def _forward(self, inputs: Inputs) -> Any:
        """Of several fields, those that have a parameter's name go to it, and the rest in order."""
        parameters, is_mapped = self._signature.parameters, isinstance(self._request.field, dict)
        if len(inputs) == 1 and not is_mapped:
            return self.module(*inputs.values())
        kinds = {name: one.kind.name for name, one in parameters.items()}
        names = {name for name in kinds if kinds[name] in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")}
        if is_mapped or list(kinds.values()) == ["VAR_KEYWORD"]:
            names = set(inputs)
        in_order = [value for name, value in inputs.items() if name not in names]
        by_name = {name: value for name, value in inputs.items() if name in names}
        try:
            self._signature.bind(*in_order, **by_name)
        except TypeError as error:
            raise UsageError(
                f"The model takes {list(parameters)}, and cannot be given {list(inputs)}: {error}. "
                "Set field to a mapping from its arguments to fields."
            ) from error
        return self.module(*in_order, **by_name)

    def _read(self, result: Any, inputs: Inputs) -> Fields:
        output = self._request.output
        if isinstance(result, Mapping) and output in FROM_LOGITS:
            if "logits" not in result:
                raise UsageError(
                    f"output={output} needs 'logits', but the model returned {list(result)}. To "
                    "serve those as they are, set output=features."
                )
            result = result["logits"]
        elif isinstance(result, Mapping) and output == "hidden":
            result = result.get("last_hidden_state", result)
        fields = dict(result) if isinstance(result, Mapping) and result else {MAIN: result}
        for name, value in fields.items():
            if not (isinstance(name, str) and isinstance(value, Tensor)):
                raise UsageError(
                    "The model must return a tensor, or a dict of tensors under names, but its "
                    f"result has a {type(value).__name__}{name and f' under {name!r}'}."
                )
        return fields
