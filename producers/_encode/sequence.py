"""Running a transformers model on tokens, or on another sequence such as sound."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode import alone, padding
from gensocket.producers._encode.head import Head
from gensocket.producers._encode.inputs import beside_ids, is_text
from gensocket.producers._encode.logits import with_scores
from gensocket.producers._encode.request import FROM_LOGITS, MAIN, SPARSE, Fields, Inputs, Request
from gensocket.producers._encode.runner import Runner
from gensocket.producers._encode.tokens import Tokens
from gensocket.producers._models.checkpoint import leave_out_cudnn_attention
from gensocket.producers._tensors import upload

_IGNORED = -100


class SequenceModel(Runner):
    """A pipeline's text encoder runs as there: padded as it is, and with a mask if `masks`."""

    def __init__(
        self,
        module: Any,
        request: Request,
        tokens: Tokens,
        own: bool = False,
        masks: bool | None = None,
    ) -> None:
        super().__init__(module, request, own)
        leave_out_cudnn_attention(request.device)
        self._tokens, self._masks = tokens, masks is not False
        self._is_paired = hasattr(module, "get_text_features") and hasattr(module, "text_model")
        self._text = module.text_model if self._is_paired else module
        self._config = self._text.config.get_text_config()
        self._main = "input_ids" if self._is_paired else module.main_input_name
        self._classifies = type(module).__name__.endswith("Classification")
        self._decodes = module.config.is_encoder_decoder and not self._classifies
        self._limit = padding.limit_of(self._text)
        # SigLIP pools the last place of a row that is padded to its full length.
        self._width = self._limit if module.config.model_type.startswith("siglip") else None
        self._hides_padding = self._main == "input_ids" and masks is None and not self._width
        if self._limit and (request.max_length or 0) > self._limit:
            raise UsageError(f"The model reads at most {self._limit} tokens. Lower max_length.")
        if self._main == "input_ids":
            self.tokens, self.about["vocab_size"] = tokens, self._config.vocab_size
            if request.output in SPARSE and module.get_output_embeddings() is not None:
                head = Head(module, request.device)
                self._head = head if head.is_separable else None
        if request.output in FROM_LOGITS and self._classifies:
            self.about["classes"] = [name for _, name in sorted(module.config.id2label.items())]
        self._takes_positions = False
        self._harmful = self._try_padding() if self._hides_padding else []

    @torch.no_grad()
    def _try_padding(self) -> list[int]:
        """The ends of a row at which padding changes the output.

        Some models take no mask, convolve over the padding, or pool the last place.
        """
        trials = {}
        for side in (0, -1):
            trial = alone.trial_batch(self._config, self._limit, left=side == 0)
            if self._decodes:
                trial["decoder_input_ids"] = trial["input_ids"][:1, :3].repeat(3, 1)
            trials[side] = self._checked(trial, "")
        if "position_ids" in inspect.signature(self._text.forward).parameters:
            row = {name: one[:1] for name, one in trials[0].items()}
            counted = row | {"position_ids": padding.positions_of(row["attention_mask"])}
            # Not all models count from 0.
            self._takes_positions = alone.agree(lambda _: self._run(counted), self._run, row, 0)
        is_exact = self._request.precision == self.module.dtype == torch.float32
        may_hide = not (is_exact or self.module.can_generate())  # A fault, among rounding errors.
        return [
            side
            for side, trial in trials.items()
            if not alone.agree(self._run, self._run_each, trial, 2e-5 if is_exact else 0.05)
            or (may_hide and alone.reads_padding(self._text, self._run, trial))
        ]

    def take(self, batch: Any) -> Inputs:
        inputs = self._by_name(super().take(batch))
        beside = {} if is_text(inputs[self._main]) else beside_ids(batch, self._request.field)
        return inputs | {name: one for name, one in beside.items() if name not in inputs}

    def __call__(self, inputs: Inputs) -> Fields:
        has_mask = "attention_mask" in inputs and not is_text(inputs[self._main])
        inputs, made = self._tokenised(inputs)
        target = inputs.get("labels", inputs.get("decoder_input_ids"))
        fix = "Set max_length" if "input_ids" in made else "Lower the source's length"
        inputs = self._checked(inputs, fix)
        mask = inputs.get("attention_mask")
        if self._request.output == "hidden" and self._main == "input_ids":
            ones = torch.ones_like(inputs["input_ids"])
            made = {} if has_mask else {"attention_mask": ones if mask is None else mask}
        lacks_mask = self._runs_decoder(inputs) and "decoder_attention_mask" not in inputs
        if lacks_mask and target is not None:
            made["decoder_attention_mask"] = (target != _IGNORED).long()
        is_harmed = self._harmful and mask is not None and not mask[:, self._harmful].all()
        # A classifier that has no id for padding takes no batch at all.
        run = (
            self._run_each if is_harmed or (self._classifies and -1 in self._harmful) else self._run
        )
        return with_scores(run, inputs, self._request, self._head, self._positions(mask)) | made

    def _by_name(self, inputs: Inputs) -> Inputs:
        if isinstance(self._request.field, dict) or self._main in inputs:
            named = dict(inputs)
        elif len(inputs) == 1 and isinstance(nested := next(iter(inputs.values())), Mapping):
            named = dict(nested)
        else:
            (_, first), *others = inputs.items()
            named = {self._main: first}
            for name, value in others:
                # A tuple's items have no names.
                unnamed = "attention_mask" if isinstance(name, int) else name
                named["labels" if is_text(value) else unnamed] = value
        known = {*inspect.signature(self.module.forward).parameters, "labels"}
        known |= {"attention_mask", "position_ids", "token_type_ids"}
        if self._main not in named or not named.keys() <= known or len(named) < len(inputs):
            raise UsageError(
                f"{type(self.module).__name__} cannot be given {list(inputs)}. Set field to a "
                f"mapping from its arguments to fields, such as {{{self._main}: NAME}}."
            )
        return named

    def _tokenised(self, inputs: Inputs) -> tuple[Inputs, Fields]:
        made: Fields = {}
        if is_text(inputs.get("input_ids")):
            made = self._tokens(inputs["input_ids"], width=self._width)
            inputs = inputs | made
            made.pop("token_type_ids", None)
            if self._width:
                self._masks = "attention_mask" in self._tokens.tokenizer.model_input_names
        if is_text(inputs.get("labels")):
            if not self.module.config.is_encoder_decoder:
                raise UsageError("Only an encoder-decoder takes a second text. Set field to one.")
            target = self._tokens(inputs["labels"], target=True)
            made["labels"] = target["input_ids"].masked_fill(
                target["attention_mask"] == 0, _IGNORED
            )
        return inputs | made, made

    def _checked(self, inputs: Inputs, fix: str) -> Inputs:
        """The tensors that the model takes, on its device."""
        if not self.module.config.is_encoder_decoder or "decoder_input_ids" in inputs:
            inputs.pop("labels", None)  # With them, it would compute a loss.
        for name, value in inputs.items():
            if not isinstance(value, Tensor):
                raise UsageError(
                    f"The model's {name} must be a tensor, or for ids a list of strings, not a "
                    f"{type(value).__name__} like this one. Check field."
                )
        if self._main == "input_ids":
            padding.check_ids(inputs, self.about["vocab_size"], self._limit, fix)
            least = self._request.max_length or self._width
            if self._width and inputs["input_ids"].shape[1] < least:
                raise UsageError(
                    f"SigLIP takes rows that are padded to {self._width} tokens. Tokenise with "
                    "padding='max_length', or set field to strings."
                )
        elif not inputs[self._main].is_floating_point():
            raise UsageError(f"The model's {self._main} must be floats. Check field.")
        moved = {name: upload(value, self._request.device) for name, value in inputs.items()}
        pad: Any = getattr(self._config, "pad_token_id", None)
        mask = moved.get("attention_mask")
        if self._hides_padding and mask is not None and pad in range(self.about["vocab_size"]):
            # Some models find the padding by their own id for it, whatever the mask says.
            moved["input_ids"] = moved["input_ids"].masked_fill(mask == 0, pad)
        return {
            name: one.to(self.module.dtype) if one.is_floating_point() else one.long()
            for name, one in moved.items()
        }

    def _positions(self, mask: Tensor | None) -> Tensor | None:
        if mask is None or not self._masks or self.module.config.is_encoder_decoder:
            return None
        return padding.positions_of(mask)

    def _run_each(self, inputs: Inputs) -> Fields:
        return alone.row_by_row(self._run, inputs)

    def _run(self, inputs: Inputs) -> Fields:
        fields, shape = super()._run(inputs), inputs[self._main].shape
        for name in self._request.layers:
            # Some modules are given the batch's tokens as one list.
            if self._main == "input_ids" and len(fields[name]) == shape.numel() != shape[0]:
                fields[name] = fields[name].unflatten(0, shape)
        return fields

    def _runs_decoder(self, inputs: Inputs) -> bool:
        output, has_target = self._request.output, inputs.keys() & {"labels", "decoder_input_ids"}
        return self._decodes and (output in FROM_LOGITS or (output is None and bool(has_target)))

    def _forward(self, inputs: Inputs) -> Any:
        """A call of no more of the model than the output needs."""
        model, output = self.module, self._request.output
        if self._takes_positions:
            positions = self._positions(inputs.get("attention_mask"))
            inputs = {"position_ids": positions} | inputs
        if self._is_paired:
            model = model.get_text_features if output == "features" else model.text_model
        elif self._runs_decoder(inputs):
            inputs = padding.with_decoder_ids(model, inputs)
        elif model.config.is_encoder_decoder and output not in FROM_LOGITS:
            model = model.get_encoder()
            inputs = {k: v for k, v in inputs.items() if k in (self._main, "attention_mask")}
        elif output in ("features", "hidden") and not hasattr(model, "text_projection"):
            model = model.base_model
        parameters = inspect.signature(getattr(model, "forward", model)).parameters
        inputs = inputs | ({"use_cache": False} if "use_cache" in parameters else {})
        if "token_type_ids" not in parameters:  # Some tokenizers make them for any model.
            inputs.pop("token_type_ids", None)
        if not self._masks:
            inputs.pop("attention_mask", None)
        return model(**inputs, return_dict=True)

    def _read(self, result: Any, inputs: Inputs) -> Fields:
        if self._request.output in FROM_LOGITS:
            if getattr(result, "logits", None) is None:
                raise UsageError(
                    f"{type(self.module).__name__} gives no logits. Choose another model, or "
                    "output=hidden."
                )
            return {MAIN: result.logits}
        if self._request.output == "hidden":
            return {MAIN: result.last_hidden_state}
        # A `pooler` is BERT's, which was trained to tell whether two sentences follow each other.
        if getattr(self.module.base_model, "pooler", None) is None:
            for name in ("text_embeds", "pooler_output"):
                if getattr(result, name, None) is not None:
                    return {MAIN: result[name]}
        return {MAIN: padding.mean_of(result.last_hidden_state, inputs.get("attention_mask"))}
