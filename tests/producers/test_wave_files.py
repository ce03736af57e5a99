"""WAV and its relatives, of every depth and byte order, whole and cut short."""

import numpy as np
import pytest
import soundfile
import torch

from gensocket.kit import UsageError
from gensocket.producers.audio_folder import AudioFolder

WAVE = 0.4 * np.sin(np.arange(24000) ** 1.3 / 100)
KINDS = ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF"]


def middle(root):
    producer = AudioFolder(root=root, sample_rate=8000, augment=False, num_workers=0)
    producer.setup(torch.device("cpu"), 0)
    producer.make([0], 0)
    return producer.make([0], 0)["audio"][0].numpy(), producer.info().get("warnings", [])


@pytest.mark.parametrize("kind", KINDS)
def test_every_depth_and_byte_order(tmp_path, kind):
    path = tmp_path / "a.wav"
    for subtype in soundfile.available_subtypes(kind):
        for order in ("FILE", "LITTLE", "BIG"):
            if soundfile.check_format(kind, subtype, order) and subtype[:4] not in ("MPEG", "DWVW"):
                soundfile.write(path, WAVE, 8000, subtype, order, kind)
                whole = soundfile.read(path, 99999, dtype="float32")[0]
                found, warnings = middle(tmp_path)
                assert np.array_equal(found, whole[(len(whole) - 8000) // 2 :][:8000]), subtype
                assert not warnings, subtype


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_file_that_is_cut_short_is_broken(tmp_path, kind):
    soundfile.write(path := tmp_path / "a.wav", WAVE, 8000, "PCM_16", format=kind)
    path.write_bytes(path.read_bytes()[:-16000])
    with pytest.raises(UsageError, match=r"a\.wav.*cut short.*on_error=skip"):
        middle(tmp_path)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x80000000, 0xFFFFFFFF])
def test_a_wav_from_a_pipe_is_not_cut_short(tmp_path, size):
    soundfile.write(path := tmp_path / "a.wav", WAVE, 8000, "PCM_16")
    data = path.read_bytes()
    path.write_bytes(data[:40] + size.to_bytes(4, "little") + data[44:])
    found, warnings = middle(tmp_path)
    assert np.abs(found - WAVE[8000:16000]).max() < 1e-4 and not warnings
