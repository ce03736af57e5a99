"""How `peek` draws tokens, a teacher's choices, activations and loose images."""

import base64
import html
import io
import re

import numpy as np
import pytest
import torch
from learners import Mirror, steps
from PIL import Image
from sources import take
from tiny_transformers import WORDS, gpt2, save_with_words
from torchvision import tv_tensors

from gensocket import Consumer, PerSample, Server, peek
from gensocket._base.errors import UsageError
from gensocket._batch.html import to_html
from gensocket.producers.encode import Encode

IDS = torch.tensor([[1, 2, 3, 0], [4, 5, 6, 7]])
MASK = torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]])


def rows_of(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    return [list(map(html.unescape, re.findall(r"<t[dh] .*?>(.*?)</t", row))) for row in rows]


def drawn(source, **options):
    with Server(source, epochs=1):
        return peek(**options)._repr_html_()


@torch.no_grad()
def test_a_teachers_stream(tmp_path):
    model = save_with_words(gpt2(), tmp_path)
    options = {"field": "input_ids", "output": "top_logits", "layers": ["transformer.wte"]}
    source = [{"input_ids": IDS, "attention_mask": MASK}]
    rows = rows_of(drawn(Encode(source=source, model=tmp_path, top_k=2, **options)))
    assert ["3", "a b c"] in rows and ["4", "d e f g"] in rows
    shares, ids = model(IDS[:1]).logits[0].softmax(-1).topk(2)
    for at in range(3):
        pairs = [(repr(WORDS[ids[at, n]]), f"{shares[at, n]:.1%}") for n in range(2)]
        assert [str(at), repr(WORDS[IDS[0, at]]), *pairs[0], *pairs[1]] in rows
    assert not any(row[:2] == ["3", "'<end>'"] for row in rows)
    real = model.transformer.wte(IDS)[MASK == 1]
    figures = next(row for row in rows if row[:3] == ["transformer.wte", "16", "7"])
    expected = real.mean(), real.std(correction=0), real.norm(dim=1).mean()
    assert list(map(float, figures[3:6])) == pytest.approx(list(map(float, expected)), rel=1e-3)


def test_ids_stay_numbers_until_there_is_a_tokenizer(tmp_path):
    gpt2().save_pretrained(tmp_path / "bare")
    save_with_words(gpt2(), tmp_path / "whole")
    with Server([{"input_ids": IDS}], epochs=1):
        for tokenizer in (None, tmp_path / "bare"):
            page = peek(tokenizer=tokenizer)._repr_html_()
            assert ["4", "#4 #5 #6 #7"] in rows_of(page) and "tokenizer=" in page
        assert ["4", "d e f g"] in rows_of(peek(tokenizer=tmp_path / "whole")._repr_html_())
    with pytest.raises(UsageError, match="tokenizer must be"):
        peek(tokenizer=3)


def test_rows_of_single_tokens_and_dead_units():
    batch = {
        "input_ids": torch.tensor([1, 2]),
        "top_ids": torch.tensor([[3, 4], [5, 6]]),
        "top_logprobs": torch.tensor([[0.25, 0.75], [0.5, 0.125]]).log(),
        "x_mlp": torch.tensor([[0.0, 3, -4], [0, 0, 1]]),
    }
    rows = rows_of(to_html(batch, {"name": "s", "encoders": {"x": {"layers": ["mlp"]}}}))
    assert ["0", "#1", "#4", "75.0%", "#3", "25.0%"] in rows
    assert ["x_mlp", "3", "2", "0", "2.082", "3", "-4 in unit 2", "50.0%", "1"] in rows


def test_text_stays_text_in_every_part():
    odd = "<script>\x1b\u202e\u2066$x$"

    class Tokenizer:
        def get_vocab(self):
            return {"last": 7}

        def decode(self, ids, **_):
            return odd

    top = {"top_ids": IDS[..., None], "top_logprobs": torch.zeros(2, 4, 1)}
    batch = {f"{odd}input_ids": IDS, odd: torch.rand(2, 3), "caption": [odd] * 2, **top}
    info = {"name": odd, "encoders": {"top_logits": {"layers": [odd], "classes": [odd]}}}
    for more in ({}, {"image": torch.rand(2, 3, 4, 4)}):
        page = to_html(batch | more, info, tokenizer=Tokenizer())
        assert page.count(r"&lt;script&gt;\x1b\u202e\u2066$x$") >= 10
        assert not re.search("<script|[\x1b\u202e\u2066]", page)
        assert page.startswith('<div class="tex2jax_ignore mathjax_ignore">')


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda width: torch.ones(3, 5, width),
        lambda width: np.full((5, width, 3), 255, np.uint8),
        lambda width: np.full((5, width), 255, np.uint8),
    ],
)
def test_loose_images(make, named):
    images, captions = PerSample(map(make, (6, 7, 8))), PerSample(["x", "y", "z"])
    page = drawn([{"image": images, "caption": captions} if named else images])
    pictures = [
        Image.open(io.BytesIO(base64.b64decode(data)))
        for data in re.findall(r'base64,(.*?)"', page)
    ]
    assert [(one.size, one.getpixel((0, 0))) for one in pictures] == [
        ((width, 5), (255, 255, 255)) for width in (6, 7, 8)
    ]
    assert re.findall(r"<figcaption>(\w)", page) == (captions if named else [])


def pictures_in(page):
    found = re.findall(r'base64,(.*?)"', page)
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in found]


def test_a_sample_shows_its_source_its_score_and_its_views():
    batch = {
        "image": torch.tensor([0.0, 1.0])[None, :, None, None, None].expand(3, 2, 3, 4, 4),
        "source": torch.tensor([1, 0, 1]),
        "score": torch.tensor([0.5, 0.25, 1.0]),
    }
    page = to_html(batch, {"name": "x", "views": 2, "sources": ["real", "<fake>"]})
    assert [one.getpixel((0, 0))[0] for one in pictures_in(page)] == [0, 255] * 3
    captions = re.findall("<figcaption>(.*?)</", page)
    assert captions[:2] == ["from &lt;fake&gt;<br>score 0.5", "from real<br>score 0.25"]
    assert len(pictures_in(to_html(batch, {"name": "clips"}))) == 3


@pytest.mark.parametrize(
    "target",
    [
        lambda mask: {"mask": mask[None], "boxes": torch.tensor([[[2, 1, 6, 3]]])},
        lambda mask: {
            "y": PerSample([{"masks": mask[None], "boxes": torch.tensor([[2, 1, 6, 3]])}])
        },
        lambda mask: {
            "a": tv_tensors.Mask(mask[None]),
            "b": PerSample(
                [tv_tensors.BoundingBoxes([4, 2, 4, 2], format="CXCYWH", canvas_size=(4, 8))]
            ),
        },
    ],
)
def test_masks_and_boxes_lie_on_the_image(target):
    mask = torch.zeros(4, 8, dtype=torch.long)
    mask[1, 5] = 1
    page = drawn([{"image": torch.zeros(1, 3, 4, 8), **target(mask)}])
    [picture] = pictures_in(page)
    assert np.argwhere(np.array(picture).any(-1)).tolist() == [[1, 5]]
    assert "left:25.0%;top:25.0%;width:50.0%;height:50.0%" in page


def test_a_chats_prompt_stands_apart_from_its_answer():
    page = drawn([{"prompt": ["Why?", "How?"], "text": ["Because.", "So."]}])
    assert re.findall(r">([^<]+)</t[hd]>", page)[:6] == [
        "prompt",
        "text",
        "Why?",
        "Because.",
        "How?",
        "So.",
    ]


def test_a_steered_stream_shows_its_publishers_and_early_beside_late_samples():
    with Server(Mirror(max_staleness=0)), Consumer(label="<student>") as loader:
        take(steps(loader), 6)
        page = (batch := peek())._repr_html_()
    assert batch["version"].tolist() == [5] * 4
    cells = re.findall(r">([^<]+)</td>", page)
    assert cells[0].startswith("&lt;student&gt;") and cells[1:3] == ["5", "0"]
    assert [cell for cell in cells if cell.startswith("version ")] == ["version 0"] * 4 + [
        "version 5"
    ] * 4
