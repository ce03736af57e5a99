"""Guarantees 1 and 3: a batch arrives as it was made, and belongs to its trainer."""

import collections
import io
import pickle
import types

import numpy as np
import pytest
import torch
from processes import parent
from sources import Numbers, in_thread, indices, read_passes

import gensocket
from gensocket import Consumer, Server

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn),
    *(torch.complex64, torch.complex128),
]


def assorted():
    grid = torch.arange(120.0).reshape(2, 3, 4, 5)
    large = torch.arange(4 * 3 * 128 * 128.0).reshape(4, 3, 128, 128)
    return [
        {str(dtype): grid.to(dtype) for dtype in DTYPES},
        [grid.permute(2, 0, 3, 1), grid.to(memory_format=torch.channels_last), grid[1:]],
        [large, large.to(memory_format=torch.channels_last), large.numpy().T, large.bfloat16()],
        (torch.tensor(3.5), torch.empty(0, 3), torch.empty(2, 0), torch.tensor([1j]).conj()),
        {
            "arrays": [np.arange(6).reshape(2, 3).T, np.arange(9.0)[::-2], np.empty((0, 2))],
            "odd": [np.array(["é", "long"]), np.array(5), np.array([1], ">i2"), np.array([""])],
            "records": np.zeros(2, [("a", "i4"), ("b", "f8", (2,))]),
            "dates": np.array(["2020-01-02"], "datetime64[D]"),
            "scalars": [np.float32(1.5), np.int64(7), np.bool_(True), np.str_("s")],
        },
        ["text", "ünï\udc80", b"\x00\xff", bytearray(b"ab"), 1, -(2**80), 2**63, 1.5, 2j, None],
        {1: True, (2, "x"): [], None: (), "nested": collections.OrderedDict(b=Pair(1, grid), a={})},
        grid,
        None,
    ]


def test_batches_that_follow_each_other_in_a_slot_keep_their_own_forms():
    def forms(n):
        x, z = torch.arange(4.0).reshape(2, 2) + n, torch.tensor([1j + n, 2j])
        tensors = [x, x.T, x.int(), x.view(4, 1), x[:1], x[:, :1], z, z.conj(), z.conj().imag]
        return [
            *([one] for one in tensors),
            *({"a": x, "b": -x}, {"b": x, "a": -x}, {1: x}, {True: x}, {0: x}, (x,), [x], [[x]]),
            *([x, n], [x, -n]),
        ]

    made = [one for pair in zip(forms(1), forms(2), strict=True) for one in pair]
    with Server(made, slots=1), Consumer() as loader:
        got = list(loader)
    assert repr(got) == repr(made)


def assert_same(got, made):
    assert type(got).__name__ == type(made).__name__
    if isinstance(made, torch.Tensor):
        assert (got.dtype, got.shape, got.stride()) == (made.dtype, made.shape, made.stride())
        assert torch.equal(got.to(torch.complex128), made.to(torch.complex128))
    elif isinstance(made, np.ndarray):
        assert (got.dtype, got.shape) == (made.dtype, made.shape)
        assert np.array_equal(got, made)
    elif isinstance(made, dict):
        assert list(got) == list(made)
        assert_same(list(got.values()), list(made.values()))
    elif isinstance(made, (list, tuple)):
        for ours, theirs in zip(got, made, strict=True):
            assert_same(ours, theirs)
    else:
        assert got == made


def serve_assorted():
    gensocket.serve(assorted(), slots=2)


@pytest.mark.parametrize("copy", [True, False])
def test_every_kind_of_value_arrives_and_nothing_is_unpickled(processes, monkeypatch, copy):
    processes.call(serve_assorted)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    with Consumer(copy=copy) as loader:
        for got, made in zip(loader, assorted(), strict=True):
            assert_same(got, made)


def test_views_and_other_mappings_arrive_by_value():
    grid = torch.arange(24.0).reshape(4, 6)
    made = {
        "gaps": grid[:, ::2],
        "expanded": grid[:1].expand(4, 6),
        "graph": torch.nn.Parameter(grid) * 2,
        "parameter": torch.nn.Parameter(grid),
    }
    with Server([types.MappingProxyType(made)]), Consumer() as loader:
        (got,) = loader
    assert all(torch.equal(got[key], made[key]) and not got[key].requires_grad for key in made)


def nested(depth):
    return [nested(depth - 1)] if depth else torch.zeros(1)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), r"batch\['a'\]\[1\] is a builtins.object"),
        ({1, 2}, r"batch\['a'\]\[1\] is a builtins.set"),
        (np.array([None]), r"\['a'\]\[1\] is a NumPy ndarray of dtype object"),
        (torch.eye(2).to_sparse(), r"\['a'\]\[1\] is a sparse tensor"),
        (torch.empty(1, device="meta"), "meta device"),
        (nested(40), "nested over 32 deep"),
        ([0] * 2_000_001, "over 2,000,000 separate values"),
        (torch.zeros(1).expand(2**33), "over the limit of 16 GiB"),
    ],
    ids=["object", "set", "objects", "sparse", "meta", "deep", "many", "huge"],
)
def test_anything_else_is_refused_by_key(value, words):
    with (
        Server(iter([{"a": [0, value]}])),
        Consumer() as loader,
        pytest.raises(gensocket.ProducerError, match=words),
    ):
        list(loader)


def test_a_batch_that_contains_itself_is_refused():
    batch = []
    batch.append(batch)
    with Server([batch]), pytest.raises(gensocket.ProducerError, match="contains itself"):
        list(Consumer())


def test_slots_grow_with_the_batches():
    made = [torch.full((4**n,), n) for n in (1, 9, 2, 10, 3, 9, 10)]
    with Server(made, slots=2), Consumer() as loader:
        assert_same(list(loader), made)


def test_a_source_may_reuse_its_buffer():
    class Reusing:
        def __len__(self):
            return 20

        def __iter__(self):
            buffer = torch.zeros(4)
            for number in range(20):
                yield buffer.fill_(number)
            buffer.fill_(-1)

    with Server(Reusing()), Consumer() as loader:
        assert [batch[0].item() for batch in loader] == list(range(20))


def vandal():
    with Consumer() as loader:
        for batch in loader:
            batch["data"].fill_(-1)
            batch["index"].unsqueeze_(0).zero_()
            batch.clear()
    parent().send("done")


@pytest.mark.parametrize("width", [16, 2**14])
def test_kept_batches_never_change_and_changes_stay_private(processes, width):
    with Server(Numbers(400, width=width), min_consumers=2, slots=2):
        child = processes.call(vandal)
        with Consumer() as loader:
            # Keeping only a view must be enough to keep the memory.
            kept = [{"index": b["index"], "data": b["data"][:, 3:5].numpy()} for b in loader]
        assert child.receive() == "done"
    kept = [{"index": b["index"], "data": torch.from_numpy(b["data"])} for b in kept]
    assert sorted(indices(kept)) == list(range(400))


def test_large_buffers_are_recycled_and_small_tensors_stand_alone():
    with Server(Numbers(400, width=2**14)), Consumer() as loader:
        seen = [(batch["data"].data_ptr(), batch["index"]) for batch in loader]
    assert len({pointer for pointer, _ in seen}) <= 4
    torch.save(seen[0][1], file := io.BytesIO())
    assert file.tell() < 4096


def test_a_borrowed_batch_lasts_until_the_next_is_asked_for():
    with Server(Numbers(64), slots=2, min_consumers=2), Consumer(copy=False, grace=0) as loader:
        other = in_thread(read_passes, 4)
        pointers = set()
        for batch in loader:
            pointers.add(batch["data"].data_ptr())
            last = indices([batch])
        other()  # The stream has moved on without us, three epochs.
        assert indices([batch]) == last
    assert len(pointers) == 2


@pytest.mark.parametrize("copy", [True, False])
def test_a_pass_in_inference_mode_does_not_spoil_the_next(copy):
    weight = torch.ones(16, requires_grad=True)
    with Server(Numbers(shuffle=False)), Consumer(copy=copy) as loader:
        with torch.inference_mode():
            list(loader)
        for batch in loader:
            (batch["data"] * weight).sum().backward()
    assert weight.grad[0] == sum(range(100))


@pytest.mark.parametrize("option", [{"batch_size": 4}, {"shard": (0, 2)}, {"on_lag": "skip"}])
def test_borrowing_does_not_combine(option):
    with pytest.raises(gensocket.GensocketError, match="copy=False"):
        Consumer(copy=False, **option)
