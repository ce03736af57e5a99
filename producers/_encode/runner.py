"""What running any model takes: its inputs, its precision, its layers and its logits."""

import contextlib
from typing import Any

import torch

from gensocket.producers._encode.head import Head
from gensocket.producers._encode.inputs import take
from gensocket.producers._encode.layers import Layers
from gensocket.producers._encode.logits import with_scores
from gensocket.producers._encode.request import MAIN, Fields, Inputs, Request
from gensocket.producers._encode.tokens import Tokens


class Runner:
    """A named module is loaded in the request's precision. The user's `own` runs under autocast."""

    tokens: Tokens | None = None
    """Of a model that reads strings."""
    _head: Head | None = None

    def __init__(self, module: Any, request: Request, own: bool = False) -> None:
        if isinstance(module, torch.nn.Module):
            module.to(request.device).eval()
        self.module, self._request = module, request
        self._casts = own and request.precision != torch.float32
        self._layers = Layers(module, request)
        self.about: dict[str, Any] = {}
        """What the stream's info says of the model."""

    def take(self, batch: Any) -> Inputs:
        return take(batch, self._request.field)

    def __call__(self, inputs: Inputs) -> Fields:
        return with_scores(self._run, inputs, self._request)

    def _run(self, inputs: Inputs) -> Fields:
        """For any output that is made from logits, this gives those, or what `_head` is given."""
        request, head = self._request, self._head.layer if self._head else None
        autocast = self._casts and torch.autocast(request.device.type, request.precision)
        with autocast or contextlib.nullcontext():
            result, layers = self._layers.run(lambda: self._forward(inputs), until=head)
        if request.output is None:
            return layers
        return ({MAIN: result} if self._head else self._read(result, inputs)) | layers

    def _forward(self, inputs: Inputs) -> Any:
        raise NotImplementedError

    def _read(self, result: Any, inputs: Inputs) -> Fields:
        raise NotImplementedError
