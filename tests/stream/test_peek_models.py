"""How `peek` draws tokens, a teacher's choices, activations and loose images."""

import base64
import html
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_transformers import WORDS, gpt2, save_with_words

from gensocket import PerSample, Server, peek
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
