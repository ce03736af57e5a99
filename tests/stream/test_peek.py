"""`peek`, and the notebook."""

import itertools
import pickle
import sys
import threading

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from processes import DEADLINE, ROOT, eventually, parent
from sources import Numbers, in_thread, indices, read_passes, status

import gensocket
from gensocket import Consumer, Server
from gensocket._batch.pictures import as_images
from gensocket.producers.shapes import Shapes
from gensocket.status import streams


def test_peek_gives_the_newest_samples_and_takes_nothing():
    with Server(Numbers(shuffle=False), slots=3):
        eventually(lambda: status()["samples_made"] == 24)
        assert indices([gensocket.peek(n=5)]) == list(range(19, 24))
        batch = gensocket.peek(n=100)
        assert indices([batch]) == list(range(24)) and status()["trainers"] == []
        batch["data"].zero_()
        assert read_passes() == [list(range(100))]
    assert type(batch["data"]) is torch.Tensor and type(pickle.loads(pickle.dumps(batch))) is dict


def test_peek_waits_for_the_first_batch_and_no_other():
    permits = threading.Semaphore(0)

    def slow():
        for number in itertools.count():
            assert permits.acquire(timeout=DEADLINE)
            yield torch.full((2,), number)

    with Server(slow(), slots=1), Consumer() as loader:
        first = in_thread(gensocket.peek)
        permits.release()
        assert first().tolist() == [0, 0]
        batches = iter(loader)
        next(batches)  # The producer is now stuck on the next batch for the only slot.
        assert gensocket.peek().tolist() == [0, 0]
        permits.release(2)


def test_peek_is_never_torn_on_a_fast_stream(processes):
    with Server(Numbers(4000, width=2048), slots=2):
        trainer = processes.call(read_passes, 3)
        assert all(indices([gensocket.peek(n=12)]) for _ in range(30))
        assert all(sorted(samples) == list(range(4000)) for samples in trainer.receive())


def test_it_draws_itself_and_keeps_text_as_text():
    class Hostile(gensocket.Producer):
        def batches(self, epoch):
            image = torch.rand(2, 3, 4, 4)
            image[0, 0, 0, :3] = float("nan")
            prompts = ["<script>alert(1)</script>", "\x1b[2Jwiped"]
            yield {"image": image, "label": torch.tensor([0, 7]), "prompt": prompts, "<i>": 1}

        def info(self):
            return {"classes": ["<b>cat"]}

    with Server(Hostile(), epochs=1):
        html = gensocket.peek()._repr_html_()
    assert html.count("<img ") == 2 and ">3</td>" in html
    assert "&lt;script&gt;" in html and "&lt;b&gt;cat" in html and r"\x1b[2Jwiped" in html
    assert not any(raw in html for raw in ("<script", "<i>", "<b>cat", "\x1b"))


def test_a_nan_pixel_cannot_pass_for_data():
    (image,) = as_images(torch.tensor([0.0, 1.0, float("nan")]).reshape(1, 1, 1, 3))
    assert [image.getpixel((x, 0)) for x in range(3)] == [(0, 0, 0), (255,) * 3, (255, 0, 255)]


@pytest.mark.parametrize(
    "batch",
    [
        [torch.zeros(3, 8, 8, 3, dtype=torch.uint8), torch.arange(3)],
        (torch.randn(2, 5, 1, 4, 4).bfloat16(), ["a", "b"]),
        {"tokens": torch.ones(2, 9).long(), "text": ["a", "b"], "mask": torch.ones(2).bool()},
        {"x": torch.zeros(4), "w": torch.zeros(9).numpy(), "empty": torch.zeros(0), "n": None},
    ],
)
def test_any_batch_can_be_drawn(batch):
    with Server([batch], epochs=1):
        assert "<th" in gensocket.peek()._repr_html_()


def read_until_told():
    done = in_thread_flag()
    with Consumer("live") as loader:
        passes = []
        while not done.is_set() or len(passes) < 2:
            passes.append(sorted(index for batch in loader for index in batch["index"].tolist()))
    return len(passes), all(samples == list(range(256)) for samples in passes)


def in_thread_flag():
    done = threading.Event()
    in_thread(lambda: (parent().receive(), done.set()))
    return done


def run_notebook(folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    notebook = nbformat.read(ROOT / "notebooks" / "inspect.ipynb", as_version=4)
    notebook.cells += [
        nbformat.from_dict(dict(cell, id=f"again-{n}")) for n, cell in enumerate(notebook.cells)
    ]
    NotebookClient(notebook, timeout=DEADLINE, resources={"metadata": {"path": folder}}).execute()
    return str([cell.get("outputs") for cell in notebook.cells])


def test_the_notebook_runs_twice_beside_two_trainers(processes, tmp_path, monkeypatch):
    with Server(Shapes(size=256), "live", min_consumers=2):
        trainers = [processes.call(read_until_told) for _ in range(2)]
        eventually(lambda: len(status("live")["trainers"]) == 2)
        outputs = run_notebook(tmp_path, monkeypatch)
        for trainer in trainers:
            trainer.send()
        assert all(whole for _, whole in (trainer.receive() for trainer in trainers))
    assert outputs.count("<img ") >= 32 and "trainers: 2" in outputs and "demo" not in outputs


def test_with_no_stream_the_notebook_starts_one(tmp_path, monkeypatch):
    outputs = run_notebook(tmp_path, monkeypatch)
    assert "demo" in outputs and outputs.count("<img ") >= 32
    eventually(lambda: not streams(), "the demo stream to end with its kernel")
