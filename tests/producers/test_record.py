import collections
import itertools
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from toy_producers import CPU, Counting, Numbers, ReadsAhead, Skipping, column, first, running

from gensocket import Consumer, Producer, Server
from gensocket._base.errors import UsageError
from gensocket._source.chain import configure
from gensocket.kit import Splitter, epoch_batches
from gensocket.producers._recording import writer
from gensocket.producers._recording.codec import column_lists
from gensocket.producers.mix import Mix
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.replay import Replay
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer

VERSION_1 = Path(__file__).parents[1] / "data" / "recording-v1"
Pair = collections.namedtuple("Pair", "left right")


class Listed(Producer):
    def __init__(self, items):
        self.items = items

    def batches(self, epoch):
        return self.items


def everything(count):
    """A batch with each kind of value that a stream carries. The version-1 sample holds two."""
    rows = torch.arange(count * 6).view(count, 2, 3)
    return {
        "image": rows / 8,
        "strided": rows.transpose(1, 2),
        "dtypes": {
            name: rows.to(getattr(torch, name))
            for name in ("bool", "uint16", "bfloat16", "float8_e4m3fn", "complex128")
        },
        "conjugate": torch.complex(rows.float(), rows.float()).conj(),
        "odd": (torch.tensor(-0.0), torch.empty(0, 3), torch.empty(2, 0, dtype=torch.complex64)),
        "arrays": [
            np.arange(6, dtype=">i4").reshape(2, 3).T,
            np.array(["né", ""]),
            np.array(["2020-01-02"], "datetime64[D]"),
            np.array([(1, [0.5, 2])], [("a", "u1"), ("b", "f4", (2,))]),
            np.array(3.5, np.float16),
            np.zeros((0, 2), np.uint32),
        ],
        "scalars": [np.float64(0.1), np.bool_(True), np.str_("x"), None, True, 2**70, 0.1, 1 - 2j],
        "floats": [-0.0, float("-inf"), struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]],
        "text": ["a\0b", "🙂\udc80", b"\xff\0", b"", bytearray(b"ab")],
        "ordered": collections.OrderedDict([(2, {}), ("2", ()), ((1, None), [])]),
        "same names": {1: torch.ones(1), "1": torch.zeros(1)},
        "pair": Pair(rows[:, 0], {"type": "tensor"}),
    }


def bits(value):
    """Equal only for values of the same types, shapes and bits."""
    kind = type(value).__name__
    if isinstance(value, dict):
        return kind, [(key, bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return kind, getattr(value, "_fields", None), [bits(item) for item in value]
    if isinstance(value, torch.Tensor):
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value)
        return value.dtype, value.shape, bytes(dense.untyped_storage())
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    return kind, struct.pack("d", value) if isinstance(value, float) else value


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.parametrize(
    "source",
    [
        lambda: Shapes(size=20, batch_size=6, resolution=8),
        lambda: Numbers(),
        lambda: Skipping(size=20, shuffle=True),
        lambda: Counting(size=21),
    ],
)
def test_contract(source, tmp_path):
    names = itertools.count()
    check_producer(lambda: Record(source=source(), path=tmp_path / str(next(names))))
    check_producer(lambda: Playback(path=tmp_path / "1"))
    check_producer(lambda: Playback(path=tmp_path / "1", batch_size=5, shuffle=True))


@pytest.mark.parametrize(
    "source",
    [
        Shapes(size=50, batch_size=8, resolution=8),
        Skipping(size=20, shuffle=True),
        Replay(source=Shapes(size=9, resolution=8), batch_size=5),
        Listed([everything(2), everything(3), everything(1)]),
        Listed([{"ids": torch.arange(2 * n).view(2, n), "step": n} for n in range(1, 40)]),
        Listed([[torch.rand(n, 2), [{"box": torch.rand(k)} for k in range(n)]] for n in (3, 3, 2)]),
    ],
)
def test_plays_back_bit_for_bit(source, tmp_path):
    served = first(Record(source=source, path=tmp_path, shard_mb=0.001))
    assert bits(first(Playback(path=tmp_path))) == bits(served)
    assert manifest(tmp_path)["complete"]


def test_version_1_still_plays():
    assert manifest(VERSION_1)["version"] == 1
    assert bits(first(Playback(path=VERSION_1))) == bits([everything(2), everything(3)])


def test_a_recording_is_a_shuffled_dataset(tmp_path):
    first(Record(source=Counting(size=50), path=tmp_path, shard_mb=0.001))
    playback = Playback(path=tmp_path, batch_size=7, shuffle=True)
    epochs = [first(playback, epoch=epoch) for epoch in (0, 1)]
    assert playback.indexed and playback.size == 50
    assert column(epochs[0], "index") != column(epochs[1], "index")
    for batches in epochs:
        assert sorted(column(batches, "index")) == list(range(50))
        assert column(batches, "value") == [[index] for index in column(batches, "index")]


def test_changing_a_played_batch_changes_no_other(tmp_path):
    first(Record(source=Numbers(size=4), path=tmp_path))
    playback = Playback(path=tmp_path)
    with running(playback) as batches:
        next(batches)["index"].zero_()
        assert playback.make([0, 1, 2, 3], 1)["index"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [Numbers, ReadsAhead, Skipping])
def test_restarts_and_shuffled_epochs_record_each_sample_once(kind, tmp_path):
    record = Record(source=kind(size=30, shuffle=True), path=tmp_path)
    record.setup(CPU, 0)
    assert record.indexed
    for epoch, count in [(0, 2), (0, 3), (1, None), (2, None)]:
        served = list(itertools.islice(epoch_batches(record, 0, epoch), count))
    assert manifest(tmp_path)["complete"]  # Before close, so that a kill now loses nothing.
    record.close()
    assert sorted(column(first(Playback(path=tmp_path)), "index")) == sorted(
        column(served, "index")
    )


def test_a_sequential_source_is_recorded_across_restarts(tmp_path):
    record = Record(source=Counting(size=30), path=tmp_path)
    record.setup(CPU, 0)
    for epoch, count in [(0, 2), (0, None), (1, None)]:
        list(itertools.islice(record.batches(epoch), count))
    record.close()
    assert column(first(Playback(path=tmp_path)), "index") == list(range(30))


def test_a_sequential_epoch_left_early_ends_the_recording(tmp_path, caplog):
    record = Record(source=Counting(size=30), path=tmp_path)
    with running(record) as batches:
        next(batches)
        list(record.batches(1))
    assert "only 4 samples" in caplog.text
    assert (manifest(tmp_path)["samples"], manifest(tmp_path)["complete"]) == (4, False)


def test_close_keeps_the_shard_in_hand_and_the_source_reads_ahead(tmp_path):
    source = ReadsAhead()
    first(Record(source=source, path=tmp_path), 3)
    assert (len(source.requested), source.calls, source.open) == (5, 1, 0)
    assert column(first(Playback(path=tmp_path)), "index") == list(range(12))


def test_max_samples_ends_the_recording_but_not_the_stream(tmp_path):
    assert len(first(Record(source=Numbers(), path=tmp_path, max_samples=10), 6)) == 6
    assert column(first(Playback(path=tmp_path)), "index") == list(range(10))


def test_a_slow_source_finishes_shards_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_SHARD_SECONDS", 0)
    with running(Record(source=Numbers(), path=tmp_path)) as batches:
        next(batches)
        assert column(first(Playback(path=tmp_path)), "index") == [0, 1, 2, 3]


def test_the_manifest_of_a_nested_recorder(tmp_path):
    class Model(Numbers):
        def info(self):
            return {"revision": "abc", "classes": ["x"]}

    stream = Mix(sources={"a": Replay(source=Record(source=Model(), path=tmp_path))})
    configure(stream, {"seed": 3})
    first(stream, 1)
    assert (manifest(tmp_path)["config"], manifest(tmp_path)["revision"]) == ({"seed": 3}, "abc")
    playback = Playback(path=tmp_path)
    first(playback)
    assert playback.info()["classes"] == ["x"]
    assert safetensors.torch.load_file(tmp_path / "shard-000000.safetensors")["0/index"][3] == 3


def test_nothing_is_overwritten(tmp_path):
    with running(Record(source=Numbers(), path=tmp_path / "a")) as batches:
        with pytest.raises(UsageError, match="never overwrites"):
            first(Record(source=Numbers(), path=tmp_path / "a"), 1)
        next(batches)
    files = {file: file.read_bytes() for file in (tmp_path / "a").iterdir()}
    for path in (tmp_path, tmp_path / "a", tmp_path / "a" / "manifest.json"):
        with pytest.raises(UsageError, match="never overwrites"):
            first(Record(source=Numbers(), path=path), 1)
    assert {file: file.read_bytes() for file in (tmp_path / "a").iterdir()} == files


def test_a_run_that_recorded_nothing_can_be_repeated(tmp_path):
    with pytest.raises(UsageError, match=r"batch\['x'\] is a builtins.set"):
        first(Record(source=Listed([{"x": {1}}]), path=tmp_path))
    assert len(first(Record(source=Numbers(), path=tmp_path), 1)) == 1


def test_a_full_disk_loses_no_finished_shard(tmp_path):
    # Writes to /dev/full fail as they do on a full disk.
    with running(Record(source=Numbers(), path=tmp_path, shard_mb=1e-6)) as batches:
        (tmp_path / ".shard-000003.safetensors.partial").symlink_to("/dev/full")
        with pytest.raises(UsageError, match=r"No space left.*12 samples in finished shards"):
            list(batches)
    assert column(first(Playback(path=tmp_path)), "index") == list(range(12))
    assert len(list(tmp_path.iterdir())) == 4


def edit_manifest(**changes):
    return lambda folder: (folder / "manifest.json").write_text(
        json.dumps({**manifest(folder), **changes})
    )


def truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "No recording at"),
        (edit_manifest(version=2), "Upgrade gensocket"),
        (edit_manifest(format="other"), "not the manifest of a recording"),
        (edit_manifest(shards=None), "no valid 'shards'"),
        (truncate("manifest.json"), "manifest.json' is damaged"),
        (truncate("shard-000001.safetensors"), "Cannot read .*shard-000001"),
        (lambda folder: (folder / "shard-000000.safetensors").unlink(), "lacks shard-000000"),
        (lambda folder: (folder / "shard-000001.safetensors").unlink(), "lacks shard-000001"),
    ],
)
def test_damage_is_named(damage, message, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    damage(folder)
    with pytest.raises(UsageError, match=message):
        first(Playback(path=folder))


def test_stray_files_and_a_resaved_manifest_change_nothing(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "é copy")
    for name in (".DS_Store", "._shard-000000.safetensors", ".shard-000002.safetensors.partial"):
        (folder / name).write_bytes(b"junk")
    text = (folder / "manifest.json").read_text()
    (folder / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert bits(first(Playback(path=folder))) == bits(first(Playback(path=VERSION_1)))


def test_uneven_batches_keep_their_size():
    with pytest.raises(UsageError, match="Leave batch_size null"):
        first(Playback(path=VERSION_1, batch_size=7))


@pytest.mark.cuda
def test_on_a_gpu(tmp_path):
    served = first(Record(source=Shapes(size=9), path=tmp_path), device=torch.device("cuda"))
    assert first(Playback(path=tmp_path))[0]["image"].equal(served[0]["image"].cpu())


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_without_its_dropped_samples_is_complete(tmp_path, caplog, shuffle):
    source = Numbers(size=10, shuffle=shuffle)
    source.drop_last = True
    served = first(Record(source=source, path=tmp_path))
    assert bits(first(Playback(path=tmp_path))) == bits(served)
    assert (manifest(tmp_path)["samples"], manifest(tmp_path)["complete"]) == (8, True)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_sample_that_a_mix_looks_at_is_not_recorded(tmp_path):
    first(Mix(sources={"a": Record(source=Numbers(), path=tmp_path)}, batch_size=4), 2)
    played = [batch["index"].tolist() for batch in first(Playback(path=tmp_path))]
    assert played == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_uneven_batches_have_a_size_and_a_length(tmp_path):
    counts = [4, 1, 2, 4]
    first(Record(source=Listed([torch.ones(n, 7) for n in counts]), path=tmp_path / "a"))
    with Server(Playback(path=tmp_path / "a")), Consumer() as loader:
        assert (loader.info["size"], len(loader)) == (11, 4)
        assert [[len(batch) for batch in loader] for _ in range(2)] == [counts, counts]
    staged = Record(source=Playback(path=tmp_path / "a"), path=tmp_path / "b")
    with Server(staged, "staged"), Consumer("staged") as loader:
        assert [len(batch) for batch in loader] == counts


def test_an_older_batchs_unmarked_lists_are_read_by_their_length():
    loose, pair = [torch.zeros(n) for n in (2, 3)], [torch.zeros(2), torch.ones(2)]
    batch = {"loose": loose, "pair": pair, "about": ("v1", 2.5, 0), "text": ("a", "b")}
    last = Splitter().split(batch, 2, lists=column_lists(batch, 2)).take([1]).batch()
    expected = {"loose": loose[1:], "pair": [x[1:] for x in pair], "about": batch["about"]}
    assert repr(last) == repr(expected | {"text": ("b",)})
