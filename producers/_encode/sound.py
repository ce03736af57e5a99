"""Running a model of sound on waveforms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.request import MAIN, Fields, Inputs, Request
from gensocket.producers._encode.sequence import SequenceModel
from gensocket.producers._encode.tokens import Tokens
from gensocket.producers._models.checkpoint import Checkpoint


class Sound(SequenceModel):
    """Gives the model what the checkpoint's feature extractor makes of each waveform."""

    def __init__(self, module: Any, request: Request, checkpoint: Checkpoint) -> None:
        super().__init__(module, request, Tokens(request, checkpoint))
        self._fix = f"To give a field to the model as it is, set field={{{self._main}: NAME}}."
        try:
            self._extractor = checkpoint.load("AutoFeatureExtractor")
        except UsageError as error:
            raise UsageError(f"{error} {self._fix}") from error
        self._whole: dict[int, Tensor] = {}
        self._rate = self._extractor.sampling_rate
        self._stated = request.source.info().get("sample_rate")
        if self._stated not in (None, self._rate):
            raise UsageError(
                f"The source has {self._stated} samples a second, and the model takes "
                f"{self._rate}. Set the source's sample_rate to that."
            )

    def take(self, batch: Any) -> Inputs:
        """A source of sound counts each row's samples before its padding, in `length`."""
        length = batch.get("length") if self._stated and isinstance(batch, Mapping) else None
        return super().take(batch) | {"length": length}

    def __call__(self, inputs: Inputs) -> Fields:
        """Each row is heard alone."""
        (_, waves), *others, (_, length) = inputs.items()
        if not (isinstance(waves, Tensor) and waves.ndim == 2 and waves.is_floating_point()):
            raise UsageError(f"field is not a float waveform for each sample. {self._fix}")
        if waves.shape[1] not in self._whole:
            self._whole[waves.shape[1]] = self._try_width(waves.shape[1])
        whole = self._whole[waves.shape[1]]
        ends = [None] * len(waves) if length is None else length.tolist()
        clips = zip(waves.float().cpu().numpy(), ends, strict=True)
        rows = [self._extracted(wave[: end or None]) for wave, end in clips]
        # Whisper's extractor pads every clip itself. Most models would hear padding as sound.
        short = {at: row for at, row in enumerate(rows) if row.shape != whole.shape}
        together = torch.cat([whole if at in short else row for at, row in enumerate(rows)])
        fields = super().__call__({self._main: together, **dict(others)})
        has_frames = MAIN in fields and fields[MAIN].ndim == 3 and not self._decodes
        mask = torch.ones_like(fields[MAIN][..., 0], dtype=torch.int64) if has_frames else None
        for at, row in short.items():
            own = super().__call__({self._main: row, **{k: v[at : at + 1] for k, v in others}})
            for key, value in own.items():
                fields[key][at].zero_()[tuple(map(slice, value.shape[1:]))] = value[0]
            if mask is not None:
                mask[at, own[MAIN].shape[1] :] = 0
        return fields if mask is None or length is None else fields | {"attention_mask": mask}

    def _extracted(self, wave: np.ndarray) -> Tensor:
        return self._extractor([wave], sampling_rate=self._rate, return_tensors="pt")[self._main]

    def _try_width(self, width: int) -> Tensor:
        """What the extractor makes of a clip of this length, all of which it must take."""
        noise = np.random.default_rng(0).random(width, np.float32) - 0.5
        made = self._extracted(noise)
        if width > self._rate and made.equal(self._extracted(noise[: -self._rate // 10])):
            raise UsageError(
                f"The model's feature extractor cuts off a clip of {width / self._rate:g} s. "
                "Lower the source's seconds."
            )
        return made
