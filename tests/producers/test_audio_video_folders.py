from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

from gensocket import Consumer, Server
from gensocket._base.errors import UsageError
from gensocket.kit import epoch_batches
from gensocket.producers.audio_folder import AudioFolder
from gensocket.producers.video_folder import VideoFolder
from gensocket.testing import check_producer


def load(kind, root, epoch=0, **options):
    with closing(kind(root=root, **{"augment": False, "shuffle": False, **options})) as producer:
        producer.setup(torch.device("cpu"), 0)
        (batch,) = epoch_batches(producer, 0, epoch)
        return batch | producer.info()


def chirp(seconds, rate):
    """A rising tone, so that each stretch of it is like no other."""
    time = np.arange(round(seconds * rate)) / rate
    return 0.4 * np.sin(2 * np.pi * (100 * time + 40 * time**2))


def write_sound(container, stream, wave):
    frame = av.AudioFrame.from_ndarray(wave[None], format="fltp", layout="mono")
    frame.sample_rate, frame.pts = stream.rate, 0
    container.mux(stream.encode(frame) + stream.encode())


def write_video(
    path,
    seconds=4,
    rate=10,
    codec="mpeg4",
    size=(64, 48),
    rotation=0,
    pixel=1,
    start=0,
    sound=0,
    muxer=None,
):
    """Red tells the time, at 50 levels a second. Green marks the top, and blue a central square."""
    width, height = size
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, width=width, height=height)
        stream.bit_rate = 2_000_000
        stream.codec_context.sample_aspect_ratio = Fraction(pixel)
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:
            track = container.add_stream("aac", rate=8000, layout="mono")
            write_sound(container, track, np.zeros(sound * 8000, np.float32))
        for number in range(round(seconds * rate)):
            pixels = np.zeros((height, width, 3), np.uint8)
            pixels[..., 0] = 20 + 50 * number / rate
            pixels[: height // 2, :, 1] = 200
            edge = (width - height // pixel) // 2
            pixels[:, edge : width - edge, 2] = 200
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number + round(start * rate), 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def times(clip):
    return (clip[:, 0].flatten(1).median(1).values.numpy() * 255 - 20) / 50


@pytest.mark.parametrize(
    ("name", "rate", "gains", "subtype", "tolerance"),
    [
        ("plain.wav", 16000, [1], "PCM_16", 1e-3),
        ("LOUD café.WAV", 44100, [1.5, 0.5], "PCM_24", 2e-3),
        ("phone.wav", 8000, [1], "PCM_U8", 2e-2),
        ("surround.flac", 48000, [2, 0, 1, 1, 1, 1], "PCM_16", 2e-3),
        ("float.aiff", 22050, [1], "FLOAT", 2e-3),
        ("lossy.ogg", 32000, [1, 1], "VORBIS", 5e-2),
        ("lossy.mp3", 44100, [1, 1], "MPEG_LAYER_III", 5e-2),
    ],
)
def test_any_rate_and_channel_count_gives_the_same_clip(
    tmp_path, name, rate, gains, subtype, tolerance
):
    soundfile.write(tmp_path / name, chirp(5, rate)[:, None] * gains, rate, subtype)
    (tmp_path / f"._{name}").write_bytes(b"junk")
    batch = load(AudioFolder, tmp_path)
    assert batch["audio"].dtype == torch.float32 and batch["length"].tolist() == [16000]
    assert np.abs(batch["audio"].numpy() - chirp(5, 16000)[32000:48000]).max() < tolerance


def test_resampling_filters_out_what_the_new_rate_cannot_hold(tmp_path):
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(np.arange(96000) * 2 * np.pi / 4), 48000)
    assert load(AudioFolder, tmp_path)["audio"].abs().max() < 1e-3


def test_short_sounds_are_padded_and_long_ones_cut_at_random(tmp_path):
    for name, seconds in (("long", 3), ("short", 0.25)):
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "a.wav", chirp(seconds, 8000), 8000)
    first, second = (load(AudioFolder, tmp_path, epoch, augment=True) for epoch in (0, 1))
    assert first["length"].tolist() == [16000, 4000] and first["classes"] == ["long", "short"]
    assert first["audio"][1, :4000].std() > 0.2 and not first["audio"][1, 4000:].any()
    assert not torch.equal(first["audio"][0], second["audio"][0])
    check_producer(lambda: AudioFolder(root=tmp_path, batch_size=2))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.mp4", {}),
        ("FAST café.MOV", {"rate": 30, "codec": "libx264", "size": (160, 90)}),
        ("odd.mkv", {"rate": Fraction(30000, 1001), "codec": "libx264"}),
        ("web.webm", {"codec": "libvpx"}),
        ("old.avi", {"rate": 25}),
        ("dvd.mpg", {"rate": 25, "codec": "mpeg2video"}),
        ("wide pixels.mp4", {"pixel": 2, "codec": "libx264"}),
    ],
)
def test_any_rate_and_size_gives_the_same_clip(tmp_path, name, options):
    write_video(tmp_path / name, **options)
    (clip,) = load(VideoFolder, tmp_path, frames=4, fps=2, resolution=16)["video"]
    assert clip.shape == (4, 3, 16, 16) and clip.dtype == torch.float32
    assert np.abs(times(clip) - [1, 1.5, 2, 2.5]).max() < 0.15
    assert clip[:, 1, :6].min() > 0.6 and clip[:, 1, 10:].max() < 0.2
    assert clip[:, 2, :, 1:-1].min() > 0.6


def test_uint8_clips_are_the_same_pixels(tmp_path):
    write_video(tmp_path / "a.mp4", seconds=1)
    floats, whole = (
        load(VideoFolder, tmp_path, augment=True, pixels=pixels) for pixels in ("float32", "uint8")
    )
    assert (whole["video"].dtype, whole["pixels"]) == (torch.uint8, "uint8")
    torch.testing.assert_close(whole["video"] / 255, floats["video"])


def test_a_phone_s_rotation_is_applied(tmp_path):
    write_video(tmp_path / "a.mp4", rotation=90)
    (clip,) = load(VideoFolder, tmp_path, frames=2, resolution=16)["video"]
    assert clip[:, 1, :, :6].min() > 0.6 and clip[:, 1, :, 10:].max() < 0.2


def test_short_videos_repeat_their_end_and_long_ones_start_at_random(tmp_path):
    write_video(tmp_path / "long.mp4")
    write_video(tmp_path / "short.mp4", seconds=0.6)
    options = {"frames": 4, "fps": 2, "resolution": 16, "augment": True}
    starts = []
    for epoch in range(6):
        long, short = load(VideoFolder, tmp_path, epoch, **options)["video"]
        assert np.abs(times(short) - [0, 0.5, 0.5, 0.5]).max() < 0.15
        assert np.abs(np.diff(times(long)) - 0.5).max() < 0.15
        assert (long[:, 1] - long[0, 1]).abs().mean() < 0.02  # One crop for the whole clip.
        starts.append(times(long)[0])
    assert np.ptp(starts) > 0.5
    check_producer(lambda: VideoFolder(root=tmp_path, batch_size=2, **options))


@pytest.mark.parametrize(("kind", "extension"), [(AudioFolder, "wav"), (VideoFolder, "mp4")])
def test_broken_files_are_named_or_skipped(tmp_path, kind, extension):
    soundfile.write(tmp_path / "good.wav", chirp(1, 8000), 8000)
    write_video(tmp_path / "good.mp4")
    (tmp_path / f"bad.{extension}").write_bytes(b"not what it claims")
    soundfile.write(tmp_path / f"hollow.{extension}", np.zeros(0), 8000, format="WAV")
    with pytest.raises(UsageError, match=rf"bad\.{extension}.*on_error=skip"):
        load(kind, tmp_path)
    batch = load(kind, tmp_path, on_error="skip")
    assert batch["index"].tolist() == [1] and batch["skipped"] == 2


@pytest.mark.parametrize(("kind", "shape"), [("audio", (16000,)), ("video", (16, 3, 112, 112))])
def test_through_the_command(processes, tmp_path, kind, shape):
    for name in ("no", "yes"):
        (tmp_path / "data" / name).mkdir(parents=True)
        soundfile.write(tmp_path / "data" / name / "a.wav", chirp(2, 8000), 8000)
        write_video(tmp_path / "data" / name / "a.mp4")
    server = processes.serve(f"producer={kind}_folder", "producer.root=data", "epochs=1")
    with Consumer() as loader:
        (batch,) = loader
    assert batch[kind].shape == (2, *shape) and batch[kind].std() > 0.1
    assert sorted(batch["label"].tolist()) == [0, 1]
    server.succeeds()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("late.mkv", {"codec": "libx264", "start": 10}),
        ("late.webm", {"codec": "libvpx", "start": 1.4}),
        ("late.flv", {"codec": "flv", "start": 10}),
        ("late.mp4", {"start": 10}),
        ("browser.webm", {"codec": "libvpx", "muxer": {"live": "1"}}),
        ("longer sound.mkv", {"sound": 9}),
        ("longer sound.mp4", {"sound": 9}),
    ],
)
def test_the_pictures_set_a_video_s_length(tmp_path, name, options):
    write_video(tmp_path / name, **options)
    (clip,) = load(VideoFolder, tmp_path, frames=4, fps=2, resolution=16)["video"]
    assert np.abs(times(clip) - [1, 1.5, 2, 2.5]).max() < 0.15


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mkv", {}), ("a.flv", {"codec": "flv"}), ("a.mp4", {"muxer": {"movflags": "faststart"}})],
)
def test_a_video_that_is_cut_short_is_broken(tmp_path, name, options):
    write_video(tmp_path / name, **options)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 55 // 100])
    with pytest.raises(UsageError, match=r"cut short, at .* of 4\.0 seconds"):
        load(VideoFolder, tmp_path, frames=2)


@pytest.mark.parametrize(
    ("rate", "layout", "order"),
    [(48000, "mono", 1), (44100, "stereo", -1), (22050, "stereo", 1), (8000, "mono", -1)],
)
def test_an_mp3_that_does_not_state_its_length(tmp_path, rate, layout, order):
    wave = np.concatenate([np.zeros(rate), chirp(4, rate)][::order]).astype(np.float32)
    with av.open(str(tmp_path / "a.mp3"), "w", options={"write_xing": "0"}) as container:
        options = {"abr": "1", "b": "64k"}
        stream = container.add_stream("libmp3lame", rate=rate, layout=layout, options=options)
        write_sound(container, stream, wave)
    with av.open(str(tmp_path / "a.mp3")) as container:
        whole = np.concatenate([frame.to_ndarray().mean(0) for frame in container.decode()])
    batch = load(AudioFolder, tmp_path, seconds=10, sample_rate=rate)
    delay = len(whole) - batch["length"].item()  # The decoder's own, which it may cut off.
    assert 0 <= delay < 600
    assert np.abs(batch["audio"][0, : len(whole) - delay].numpy() - whole[delay:]).max() < 1e-3
    middle = load(AudioFolder, tmp_path, sample_rate=rate)["audio"][0].numpy()
    assert np.abs(middle - whole[delay + (len(whole) - delay - rate) // 2 :][:rate]).max() < 1e-3


def decode_then_fork(root):
    load(VideoFolder, root, num_workers=0)
    with Server(DataLoader(range(4), 2, num_workers=1)), Consumer() as loader:
        return torch.cat(list(loader)).tolist()


def test_workers_can_be_forked_after_a_video_was_decoded(tmp_path, processes):
    write_video(tmp_path / "a.mp4")
    assert processes.call(decode_then_fork, tmp_path).receive() == [0, 1, 2, 3]
