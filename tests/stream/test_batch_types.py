"""The batch types of torch, torchvision and transformers arrive as themselves."""

import collections
import copy
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import DataLoader

import gensocket
from gensocket import Consumer, Server, kit
from gensocket.producers.map import Map
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record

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
        "boxes": [
            tv_tensors.BoundingBoxes([[0, 0, n, 2]], format="XYWH", canvas_size=(9, 20 + n))
            for n in numbers
        ],
        "packed": pack_sequence([torch.full((1 + n % 3,), n) for n in numbers], False),
        "max": ids.max(1),
        "size": torch.Size([4, 4]),
    }


def check(got):
    made = typed(got["text"].input_ids[:, 0].tolist())
    for key, plain in {"text": dict, "sound": dict, "output": dict, "max": tuple}.items():
        assert isinstance(got[key], type(made[key])) and isinstance(got[key], plain)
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
def test_types_survive_cuts_joins_stages_and_recordings(options, tmp_path, caplog):
    source = Map(source=DataLoader(range(8), 2, collate_fn=typed), function=dict)
    for make in (
        lambda: Record(source=source, path=tmp_path / "kept"),
        lambda: Playback(path=tmp_path / "kept", shuffle=True),
    ):
        with Server(make()), Consumer(**options) as loader:
            seen = []
            for batch in loader:
                check(batch)
                seen += batch["max"].values.tolist()
            assert sorted(seen) == list(range(8))
            check(gensocket.peek(n=3))
    assert "arrives as a plain" not in caplog.text


def test_a_tokenizers_batch_draws_itself():
    with Server([typed([1, 2])["text"]]):
        batch = gensocket.peek()
    assert isinstance(batch, transformers.BatchEncoding) and "input_ids" in batch._repr_html_()


def test_any_other_type_is_told_once(caplog):
    class Tally(collections.UserDict):
        pass

    with Server([Tally(x=torch.zeros(n)) for n in (2, 3, 4)]), Consumer() as loader:
        assert [type(batch) for batch in loader] == [dict] * 3
    assert caplog.text.count("Tally arrives as a plain") == 1


def test_a_numpy_view_over_the_limit_is_refused_before_any_copy():
    views = [np.broadcast_to(np.uint8(0), (size,)) for size in (2**26, 2**50)]
    tracemalloc.start()
    try:
        with pytest.raises(gensocket.GensocketError, match="over the limit"):
            kit.check_sendable(views)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
