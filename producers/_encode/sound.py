"""Running a model of sound on waveforms."""

from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.request import Fields, Inputs, Request, Runner
from gensocket.producers._models.checkpoint import Checkpoint


class Sound:
    """Gives `runner` what the checkpoint's feature extractor makes of each waveform."""

    def __init__(self, runner: Runner, checkpoint: Checkpoint, request: Request) -> None:
        self._runner, self.module, self.about = runner, runner.module, runner.about
        self._main = self.module.main_input_name
        self._fix = f"To give a field to the model as it is, set field={{{self._main}: NAME}}."
        try:
            self._extractor = checkpoint.load("AutoFeatureExtractor")
        except UsageError as error:
            raise UsageError(f"{error} {self._fix}") from error
        self._rate = self._extractor.sampling_rate
        if request.sample_rate not in (None, self._rate):
            raise UsageError(
                f"The source has {request.sample_rate} samples a second, and the model takes "
                f"{self._rate}. Set the source's sample_rate to that."
            )

    def __call__(self, inputs: Inputs) -> Fields:
        (name, waves), *others = inputs.items()
        if not (isinstance(waves, Tensor) and waves.ndim == 2 and waves.is_floating_point()):
            raise UsageError(f"{name!r} is not a float waveform for each sample. {self._fix}")
        rows = list(waves.float().cpu().numpy())
        made = self._extractor(rows, sampling_rate=self._rate, return_tensors="pt")
        return self._runner({self._main: made[self._main], **dict(others)})
