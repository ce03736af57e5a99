"""The batch types of torch, torchvision and transformers arrive as themselves."""

import collections
import copy
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import DataLoader

import gensocket
from gensocket import Consumer, Server, kit
from gensocket.producers._recording.codec import unpack
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.replay import Replay
from gensocket.producers.shuffle import Shuffle

transformers = pytest.importorskip("transformers")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
outputs = pytest.importorskip("transformers.modeling_outputs")


def typed(numbers):
    ids = torch.tensor(numbers)[:, None].repeat(1, 5)
    return {
        "text": transformers.BatchEncoding({"input_ids": ids}),
        "sound": transformers.BatchFeature({"input_values": ids.float()}),
        "output": outputs.BaseModelOutput(last_hidden_state=ids.float()),
        "image": tv_tensors.Image(ids.view(-1, 1, 1, 5)),
        "boxes": gensocket.PerSample(
            tv_tensors.BoundingBoxes([[0, 0, n, 2]], format="XYWH", canvas_size=(9, 20 + n))
            for n in numbers
        ),
        "packed": pack_sequence([torch.full((1 + n % 3,), n) for n in numbers], False),
        "max": ids.max(1),
        "size": torch.Size([4, 4]),
    }


def check(got):
    made = typed(got["text"].input_ids[:, 0].tolist())
    assert all(type(got[key]) is type(made[key]) for key in ("text", "sound", "output", "max"))
    assert got["text"].to("cpu")["input_ids"].shape == made["text"]["input_ids"].shape
    assert copy.deepcopy(got["text"])[:1]["input_ids"].shape == (1, 5)
    assert got["sound"].to(torch.float64).input_values.dtype == torch.float64
    assert torch.equal(got["output"].last_hidden_state, made["output"][0])
    assert got["output"].attentions is None
    assert torch.equal(got["max"].values, made["max"].values)
    assert repr([got["image"], got["boxes"]]) == repr([made["image"], made["boxes"]])
    assert type(got["boxes"]) is list and type(got["boxes"][0]) is tv_tensors.BoundingBoxes
    assert type(got["packed"]) is PackedSequence
    assert repr(unpack_sequence(got["packed"])) == repr(unpack_sequence(made["packed"]))
    assert type(got["size"]) is torch.Size and got["size"] == (4, 4)


@pytest.mark.parametrize("options", [{}, {"copy": False}, {"batch_size": 1}, {"batch_size": 3}])
def test_types_survive_cuts_joins_stages_and_recordings(options, tmp_path):
    source = Map(source=DataLoader(range(8), 2, collate_fn=typed), function=dict)
    for make in (
        lambda: Record(source=source, path=tmp_path / "kept"),
        lambda: Playback(path=tmp_path / "kept", shuffle=True),
    ):
        with Server(make(), rows_are_samples=True), Consumer(**options) as loader:
            seen = []
            for batch in loader:
                check(batch)
                seen += batch["max"].values.tolist()
            assert sorted(seen) == list(range(8))
            check(gensocket.peek(n=3))


def test_a_tokenizers_batch_draws_itself():
    with Server([typed([1, 2])["text"]]):
        batch = gensocket.peek()
    assert isinstance(batch, transformers.BatchEncoding) and "input_ids" in batch._repr_html_()


class Tally(collections.UserDict):
    pass


class Sound(torch.Tensor):
    pass


def nested(depth):
    """With no depth, a list that holds itself."""
    inner = [0] if depth else []
    for _ in range(depth):
        inner = [inner]
    inner.append(0 if depth else inner)
    return inner


@pytest.mark.parametrize(
    "stage", [None, Replay, Shuffle, partial(Map, function=copy.copy), Record, Mix]
)
@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (Tally(x=torch.zeros(2)), "Tally, which would arrive without"),
        ({"x": torch.zeros(2).as_subclass(Sound)}, "Sound, which would arrive without"),
        ({"x": torch.zeros(2), "y": nested(0)}, "nested over 32"),
        ({"x": torch.zeros(2), "y": nested(2000)}, "nested over 32"),
    ],
    ids=["mapping", "tensor", "cycle", "deep"],
)
def test_what_cannot_arrive_whole_is_refused_in_any_stage(stage, batch, words, tmp_path):
    class Source(gensocket.Producer):
        size = batch_size = 2

        def make(self, indices, epoch):
            return type(batch)(batch, x=batch["x"][: len(indices)])

    options = {"sources": {"a": Source()}} if stage is Mix else {"source": Source()}
    options |= {"path": tmp_path / "kept"} if stage is Record else {}
    with (
        pytest.raises(gensocket.GensocketError, match=words) as caught,
        Server(stage(**options) if stage else Source()),
        Consumer() as loader,
    ):
        next(iter(loader))
    assert "Traceback" not in str(caught.value)


def test_a_map_can_make_such_a_type_plain_and_an_older_recording_has_it_so():
    with Server(Map(source=[Tally(x=torch.zeros(2))], function=dict)), Consumer() as loader:
        assert [type(batch) for batch in loader] == [dict]
    assert unpack({"type": "list", "items": [1], "kind": ["lost", "my.List"]}, None) == [1]


def test_a_numpy_view_over_the_limit_is_refused_before_any_copy():
    views = [np.broadcast_to(np.uint8(0), (size,)) for size in (2**26, 2**50)]
    tracemalloc.start()
    try:
        with pytest.raises(gensocket.GensocketError, match="over the limit"):
            kit.check_sendable(views)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
