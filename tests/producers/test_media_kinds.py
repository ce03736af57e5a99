"""Sounds, videos and pictures as other programs write them give what a player gives."""

import io
import struct
from contextlib import closing
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image, PngImagePlugin

from gensocket._base.errors import UsageError
from gensocket.producers._files.sounds import Sound
from gensocket.producers._files.timeline import _decoded
from gensocket.producers._files.waves import measure_wave
from gensocket.producers.audio_folder import AudioFolder
from gensocket.producers.image_folder import ImageFolder
from gensocket.producers.video_folder import VideoFolder


def sample(kind, root, **options):
    with closing(kind(root=root, augment=False, num_workers=0, **options)) as producer:
        producer.setup(torch.device("cpu"), 0)
        return {name: column[0].numpy() for name, column in producer.make([0], 0).items()}


def chirp(seconds, rate):
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (100 * time + 40 * time**2))).astype(np.float32)


def sound(container, codec, seconds=5, rate=16000, layout="mono", piped=False, bits=64000):
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write) if piped else file, "w", container) as out:
        stream = out.add_stream(codec, rate=rate, layout=layout)
        stream.codec_context.bit_rate = bits
        wave = np.tile(chirp(seconds, rate), (av.AudioLayout(layout).nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(wave, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        out.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def mp3(seconds, **options):
    return sound("mp3", "libmp3lame", seconds, **options)


ID3V1 = b"TAG" + b"a title".ljust(125, b"\0")
SOUNDS = {
    "aac.m4a": lambda: sound("ipod", "aac"),
    "latin-1 tag.m4a": lambda: sound("ipod", "aac").replace(b"Lavf", b"caf\xe9"),
    "alac.m4a": lambda: sound("ipod", "alac"),
    "eight channels.m4a": lambda: sound("ipod", "aac", layout="octagonal", bits=512000),
    "bare.aac": lambda: sound("adts", "aac"),
    "joined.aac": lambda: sound("adts", "aac", 2) + sound("adts", "aac", 3),
    "a.opus": lambda: sound("ogg", "libopus"),
    "chained.opus": lambda: sound("ogg", "libopus", 2) + sound("ogg", "libopus", 3),
    "browser.weba": lambda: sound("webm", "libopus", rate=48000, piped=True),
    "a.wma": lambda: sound("asf", "wmav2"),
    "a.ac3": lambda: sound("ac3", "ac3", rate=32000),
    "a.wv": lambda: sound("wv", "wavpack"),
    "piped.flac": lambda: sound("flac", "flac", piped=True),
    "tagged.flac": lambda: sound("flac", "flac") + ID3V1,
    "piped.wav": lambda: sound("wav", "pcm_s16le", piped=True),
    "piped.mp3": lambda: mp3(5, piped=True),
    "joined.mp3": lambda: mp3(1) + ID3V1 + mp3(4),
    "joined unlike.mp3": lambda: mp3(2) + mp3(3, rate=44100, layout="stereo"),
    "mp3 in disguise.wav": lambda: mp3(5),
}


@pytest.mark.parametrize("name", SOUNDS)
def test_a_sound_is_read_to_its_end_and_from_any_place(tmp_path, name):
    (tmp_path / name).write_bytes(SOUNDS[name]())
    whole = sample(AudioFolder, tmp_path, seconds=8)
    assert 4.9 < whole["length"] / 16000 < 5.25
    assert whole["audio"][68000:76000].std() == pytest.approx(0.283, abs=0.03)
    found = measure_wave(str(tmp_path / name)) or Sound(str(tmp_path / name))
    wave = found.read(0, found.length)
    for start in (found.length // 2, found.length * 3 // 4, found.length - 2000):
        error = found.read(start, 1000) - wave[start : start + 1000]
        assert np.abs(error).max() < 0.01


@pytest.mark.parametrize("filler", [bytes, np.random.default_rng(0).bytes], ids=["zeros", "noise"])
@pytest.mark.parametrize(
    "name", ["bare.aac", "aac.m4a", "a.opus", "browser.weba", "piped.flac", "joined.mp3"]
)
def test_a_sound_with_a_hole_is_broken(tmp_path, name, filler):
    data = bytearray(SOUNDS[name]())
    third = len(data) // 3
    data[third : 2 * third] = filler(third)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=f"{name}.*damaged"):
        sample(AudioFolder, tmp_path)


@pytest.mark.parametrize(("kind", "codec"), [("flac", "flac"), ("mp3", "libmp3lame")])
def test_a_sound_that_ends_before_its_header_says_is_broken(tmp_path, kind, codec):
    data = sound(kind, codec)
    (tmp_path / f"a.{kind}").write_bytes(data[: len(data) // 2])
    with pytest.raises(UsageError, match="damaged or cut short"):
        sample(AudioFolder, tmp_path)


def test_a_recording_named_as_a_video_is_not_passed_over(tmp_path):
    for name in ("a.mp3", "a.mp4", "b.webm"):
        (tmp_path / name).write_bytes(mp3(1))
    with pytest.raises(UsageError, match=r"b\.webm.*Convert it"):
        sample(AudioFolder, tmp_path)


@pytest.mark.parametrize(
    ("name", "subtype"),
    [
        *(("a.wav", kind) for kind in ("PCM_U8", "PCM_32", "DOUBLE", "ULAW")),
        ("a.flac", "PCM_24"),
        ("a.caf", "PCM_16"),
        ("a.au", "ALAW"),
        ("a.ogg", "VORBIS"),
        ("a.ogg", "OPUS"),
        ("a.mp3", "MPEG_LAYER_III"),
    ],
)
def test_a_clip_is_what_another_decoder_finds_there(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, chirp(7, 16000)[:, None] * [1, 0.5], 16000, subtype)
    expected = soundfile.read(tmp_path / name)[0].mean(1)[48000:64000]
    error = np.abs(sample(AudioFolder, tmp_path)["audio"] - expected).max()
    assert error < (0.01 if subtype == "OPUS" else 1e-4)


@pytest.mark.parametrize("seconds", [0.05, 0.3, 1, 12])
@pytest.mark.parametrize(
    ("name", "subtype"), [("a.ogg", "VORBIS"), ("a.ogg", "OPUS"), ("a.mp3", "MPEG_LAYER_III")]
)
def test_a_lossy_sound_keeps_its_last_samples(tmp_path, name, subtype, seconds):
    soundfile.write(tmp_path / name, chirp(seconds, 48000), 48000, subtype)
    expected = soundfile.read(tmp_path / name)[0]
    found = sample(AudioFolder, tmp_path, seconds=13, sample_rate=48000)
    assert found["length"] == len(expected)
    assert np.abs(found["audio"][: len(expected)] - expected).max() < 1e-3


def video(path, pictures, codec="libx264", stamps=None, options=None, rate=25, **settings):
    with av.open(str(path), "w") as out:
        stream = out.add_stream(codec, rate=rate, width=64, height=64, options=options)
        stream.bit_rate = 1_000_000
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for number, picture in enumerate(pictures):
            frame = picture
            if isinstance(picture, np.ndarray):
                frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts, frame.time_base = stamps[number] if stamps else number, Fraction(1, rate)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())


def bars(numbers):
    """Pictures in which the white row is the picture's number."""
    return [
        np.tile(np.eye(64, dtype=np.uint8)[n, :, None, None] * 255, (1, 64, 3)) for n in numbers
    ]


def numbers_shown(root, frames, fps=25):
    clip = sample(VideoFolder, root, frames=frames, fps=fps, resolution=64)["video"]
    return clip.mean((1, 3)).argmax(1).tolist()


B_FRAMES = {"g": "12", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOPS = {"g": "12", "x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *((f"a.{end}", "libx264", B_FRAMES) for end in ("avi", "mp4", "flv", "ts", "h264", "asf")),
        *((f"open.{end}", "libx264", OPEN_GOPS) for end in ("avi", "mkv", "ts")),
        ("no b-frames.avi", "libx264", {"bf": "0"}),
        ("xvid.avi", "mpeg4", {"bf": "2"}),
        ("plain.avi", "mpeg4", {}),
        ("dvd.mpg", "mpeg2video", {"bf": "2"}),
        ("h264.mpg", "libx264", B_FRAMES),
        ("a.mxf", "mpeg2video", {"bf": "2"}),
        ("a.y4m", "rawvideo", {}),
        ("a.hevc", "libx265", {"x265-params": "log-level=none:pools=none"}),
    ],
)
def test_each_picture_is_shown_once_and_in_order(tmp_path, name, codec, options):
    video(tmp_path / name, bars(range(60)), codec, options=options)
    for frames in (60, 16, 12, 10, 2):
        assert numbers_shown(tmp_path, frames) == list(range(30 - frames // 2, 30 + frames // 2))


def test_a_bare_stream_plays_at_the_rate_that_it_states(tmp_path):
    video(tmp_path / "a.h264", bars(range(60)), rate=10)
    assert numbers_shown(tmp_path, 16, fps=10) == list(range(22, 38))


@pytest.mark.parametrize("tag", [b"Lavf", b"VideoHandler"], ids=["file", "track"])
def test_a_video_s_tags_need_not_be_utf_8(tmp_path, tag):
    path = tmp_path / "a.mp4"
    video(path, bars(range(60)))
    assert tag in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(tag, tag[:-1] + b"\xe9"))
    assert numbers_shown(tmp_path, 16) == list(range(22, 38))


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.mpg", "mpeg2video")])
def test_joined_videos_play_one_after_the_other(tmp_path, name, codec):
    parts = []
    for numbers in (range(30), range(30, 60)):
        video(tmp_path / name, bars(numbers), codec)
        parts.append((tmp_path / name).read_bytes())
    (tmp_path / name).write_bytes(b"".join(parts))
    assert numbers_shown(tmp_path, 16) == list(range(22, 38))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_holds_each_picture_for_its_time(tmp_path, name):
    stamps = [0, 1, 2, 7, 8, 12, 13, 14, 15]
    video(tmp_path / name, bars(stamps), stamps=stamps)
    assert numbers_shown(tmp_path, 16) == [max(s for s in stamps if s <= n) for n in range(16)]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_every_turn_and_mirror(tmp_path, turns, mirror):
    stored = np.kron([[0, 80], [160, 240]], np.ones((32, 32))).astype(np.uint8)
    with av.open(str(tmp_path / "a.mp4"), "w") as out:
        stream = out.add_stream("mpeg4", rate=25, width=64, height=64)
        stream.set_display_rotation(90 * turns, hflip=mirror)
        out.mux(stream.encode(av.VideoFrame.from_ndarray(stored, format="gray")) + stream.encode())
    shown = sample(VideoFolder, tmp_path, frames=1, resolution=64)["video"][0, 0] * 255
    assert np.abs(shown - np.rot90(stored, turns)[:, :: -1 if mirror else 1]).mean() < 5


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p10le"])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("space", "red", "blue"), [(1, 0.2126, 0.0722), (9, 0.2627, 0.0593)])
def test_a_video_s_colour_range_and_matrix(tmp_path, space, red, blue, full, pix_fmt):
    colour = np.array([0.8, 0.2, 0.4])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (1 - blue), (colour[0] - luma) / (1 - red)]) / 2
    levels = [255 * luma if full else 16 + 219 * luma, *(128 + chroma * (255 if full else 224))]
    frame = av.VideoFrame(64, 64, pix_fmt)
    tags = {"colorspace": space, "color_range": 1 + full}
    for plane, level in zip(frame.planes, levels, strict=True):
        value = np.uint16(round(level * 4)) if "10" in pix_fmt else np.uint8(round(level))
        plane.update(np.full(plane.buffer_size // value.itemsize, value).tobytes())
    video(tmp_path / "a.mkv", [frame], pix_fmt=pix_fmt, **tags)
    shown = sample(VideoFolder, tmp_path, frames=1, resolution=8)["video"][0].mean((1, 2))
    assert np.abs(shown - colour).max() < 0.012


def tiff(levels, bits, order="<", **extra):
    """An uncompressed TIFF of `levels` (H x W x samples, in [0, 1]). Floats from 32 bits up."""
    height, width, samples = levels.shape
    if bits >= 32:
        data = levels.astype(f"{order}f{bits // 8}").tobytes()
    elif bits == 16:
        data = np.rint(levels * 65535).astype(f"{order}u2").tobytes()
    else:
        whole = np.rint(levels * (2**bits - 1)).astype(int)
        data = np.packbits(whole[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
    tags = {256: width, 257: height, 258: bits, 259: 1, 273: 8, 277: samples, 278: height}
    tags |= {262: extra.get("photometric", 1 if samples == 1 else 2), 279: len(data)}
    tags |= {274: extra.get("orientation", 1), 284: extra.get("planar", 1)}
    tags |= {339: 3 if bits >= 32 else 1}
    rows = [struct.pack(f"{order}HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags)]
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return head + data + struct.pack(f"{order}H", len(rows)) + b"".join(rows) + bytes(4)


LEVELS = np.random.default_rng(0).random((8, 8, 3))
GREY = LEVELS[..., :1]


def assert_picture(root, expected):
    picture = sample(ImageFolder, root, resolution=8)["image"].transpose(1, 2, 0)
    assert np.abs(picture - expected).max() < 1.1 / 255


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("levels", [GREY, LEVELS], ids=["grey", "rgb"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16, 32, 64])
def test_a_tiff_of_any_depth(tmp_path, bits, levels, order):
    (tmp_path / "a.tif").write_bytes(tiff(levels, bits, order))
    assert_picture(tmp_path, levels)


@pytest.mark.parametrize("bits", [8, 12, 16, 32])
def test_a_turned_tiff_in_which_zero_is_white(tmp_path, bits):
    (tmp_path / "a.tif").write_bytes(tiff(GREY, bits, photometric=0, orientation=6))
    assert_picture(tmp_path, 1 - np.rot90(GREY, -1))


def test_float_colours_in_separate_planes_are_refused(tmp_path):
    (tmp_path / "a.tif").write_bytes(tiff(LEVELS, 32, planar=2))
    with pytest.raises(UsageError, match="not of a kind that can be read"):
        sample(ImageFolder, tmp_path)


@pytest.mark.parametrize("white", [1023, 4095])
def test_a_pgm_states_its_white(tmp_path, white):
    data = np.rint(GREY * white).astype(">u2").tobytes()
    (tmp_path / "a.pgm").write_bytes(b"P5 8 8 %d\n" % white + data)
    assert_picture(tmp_path, GREY)


def test_a_transparent_level_among_sixteen_bits(tmp_path):
    levels = np.rint(GREY[..., 0] * 65535).astype(np.uint16)
    Image.fromarray(levels).save(tmp_path / "a.png", transparency=int(levels[0, 0]))
    assert_picture(tmp_path, np.where(GREY[0, 0] == GREY, 1, GREY))


@pytest.mark.parametrize("extra", ["profile", "text", "xmp", "bad exif"])
def test_a_png_s_metadata_does_not_hide_its_picture(tmp_path, extra):
    text = PngImagePlugin.PngInfo()
    if extra == "text":
        text.add_text("workflow", "x" * 3_000_000, zip=True)
    elif extra == "xmp":
        text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    options = {"profile": {"icc_profile": bytes(3_000_000)}, "bad exif": {"exif": b"nonsense"}}
    picture = Image.fromarray(np.rint(LEVELS * 255).astype(np.uint8))
    picture.save(tmp_path / "a.png", pnginfo=text, **options.get(extra, {}))
    assert_picture(tmp_path, LEVELS)


def test_a_file_that_may_be_only_sound_is_a_video_if_it_has_pictures(tmp_path):
    (tmp_path / "a.ogg").write_bytes(sound("ogg", "libopus", 1))
    with pytest.raises(UsageError, match="holds what this producer reads"):
        sample(VideoFolder, tmp_path)
    video(tmp_path / "b.3g2", bars(range(8)), "mpeg4")
    assert numbers_shown(tmp_path, 8) == list(range(8))
    (tmp_path / "b.3g2").unlink()
    video(tmp_path / "b.ogv", bars(range(8)), "libvpx")
    (tmp_path / "b.ogv").rename(tmp_path / "b.OGG")
    assert numbers_shown(tmp_path, 8) == list(range(8))


def test_an_empty_packet_does_not_end_a_video(tmp_path):
    """Only Theora files hold them, and PyAV cannot write one."""
    video(tmp_path / "a.mp4", bars(range(20)), options=B_FRAMES)
    with av.open(str(tmp_path / "a.mp4")) as saved:
        packets, empty = list(saved.demux()), av.Packet(b"")
        empty.stream, empty.pts = saved.streams.video[0], 5
        frames = list(_decoded(iter([*packets[:5], empty, *packets[5:]])))
    grays = [frame.to_ndarray(format="gray", threads=1) for frame in frames]
    assert [gray.mean(1).argmax() for gray in grays] == list(range(20))


def test_a_picture_that_the_decoder_had_to_patch_makes_a_video_broken(tmp_path):
    video(path := tmp_path / "a.avi", bars(range(50)), "mpeg4")
    with av.open(str(path)) as container:
        packet = list(container.demux())[24]
    data = bytearray(path.read_bytes())
    data[packet.pos + packet.size // 2 : packet.pos + packet.size] = bytes(-(-packet.size // 2))
    path.write_bytes(data)
    with pytest.raises(UsageError, match=r"a\.avi.*damaged at 1\.0 seconds"):
        numbers_shown(tmp_path, 50)
