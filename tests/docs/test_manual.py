"""Every block of the manual, on a few small files and tiny models, and the manual's size."""

import re
import sys
import tarfile
import wave
from pathlib import Path

import av
import pytest
import tiny_pipelines
import torch
import transformers
from chat_server import serving
from manual import Reader, blocks
from PIL import Image
from processes import ROOT
from sweep_producers import stop_shared_streams
from tiny_chats import PROMPTS, save_chat
from tiny_transformers import save_with_processor, save_with_words
from torch.utils.data import TensorDataset

PAGES = sorted((ROOT / "docs").glob("*.md"))
NO_RECIPES = {"architecture", "gpu"}  # tests/commands/test_gpu_check.py runs the GPU check.
RECIPES = [page for page in PAGES if blocks(page) and page.stem not in NO_RECIPES]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A tiny model's folder for each name in the manual, and the two language models."""
    folder = tmp_path_factory.mktemp("models")
    tiny_pipelines.ddpm(sample_size=32, add_attention=False).save_pretrained(folder / "ddpm")
    tiny_pipelines.save_dit(folder / "dit")
    (folder / "sd").mkdir()
    tiny_pipelines.save_stable_diffusion(folder / "sd")
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    config = transformers.ViTConfig(**sizes, image_size=32, num_labels=1000)
    save_with_processor(transformers.ViTForImageClassification(config), folder / "vit")
    config = transformers.GPT2Config(vocab_size=80, n_embd=8, n_layer=5, n_head=1, eos_token_id=0)
    words = ["<end>", "Dear", "Today", *"abcdefg", *map(str, range(70))]
    student = save_with_words(transformers.GPT2LMHeadModel(config), folder / "gpt2", words)
    chat = save_chat(folder / "chat")
    names = {
        "google/ddpm-cifar10-32": "ddpm",
        "my_model": "ddpm",
        "facebook/DiT-XL-2-256": "dit",
        "stable-diffusion-v1-5/stable-diffusion-v1-5": "sd",
        "timm/resnet18.a1_in1k": "vit",
        "distilbert/distilgpt2": "gpt2",
        "HuggingFaceTB/SmolLM2-135M": "chat",
        "HuggingFaceTB/SmolLM2-135M-Instruct": "chat",
    }
    return {name: str(folder / tiny) for name, tiny in names.items()}, student, chat


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The reader's own, in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "tables")
    for folder in ("photos/black", "photos/white", "corpus", "shards", "sounds", "videos"):
        Path(folder).mkdir(parents=True)
    for colour in ("black", "white"):
        Image.new("RGB", (50, 40), colour).save(f"photos/{colour}/a.jpg")
        Path(f"val/{colour}").mkdir(parents=True)
        Image.new("RGB", (40, 30), colour).save(f"val/{colour}/b.jpg")
        Path(f"photos/{colour}/a.caption").write_text(colour)
    texts = {
        "corpus/a.txt": "a b c d " * 300,
        "train.txt": "a b c d " * 300,
        "val.txt": "d c b a " * 100,
        "prompts.txt": "\n".join(PROMPTS),
        "unseen.txt": "g f\ne d",
        "prompts.csv": "prompt,label\na tabby,cat\na collie,dog\n",
        "reviews.csv": "text,stars\ngood,5\nbad,1\n",
        "a.cls": "0",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    with tarfile.open("shards/train-0.tar", "w") as shard:
        shard.add("photos/black/a.jpg", "a.jpg")
        shard.add("a.cls")
    with wave.open("sounds/a.wav", "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    with av.open("videos/a.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=8, width=32, height=32)
        for frame in [*(av.VideoFrame.from_image(Image.new("RGB", (32, 32))) for _ in "abc"), None]:
            video.mux(stream.encode(frame))
    yield
    stop_shared_streams()
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.parametrize("page", RECIPES, ids=lambda page: page.stem)
def test_the_recipes(page, models, files, processes):
    swaps, student, chat = models
    dataset = TensorDataset(torch.rand(200, 3, 8, 8), torch.randint(10, (200,)))
    names = {"dataset": dataset, "student": student, "model": torch.nn.Linear(1, 1)}
    with serving(chat) as server:
        swaps = swaps | {"http://127.0.0.1:8000/v1": server.url}
        with Reader(processes, swaps, names) as reader:
            for language, text in blocks(page):
                reader.follow(language, text)


def test_every_producer_is_listed():
    listed = re.findall(r"^\| \[`(\w+)`\]", (ROOT / "docs/producers.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(file.stem for file in ROOT.glob("conf/producer/*.yaml"))


def test_the_manual_is_short():
    lines = {page.stem: page.read_text("utf-8").splitlines() for page in PAGES}
    assert len(lines["guarantees"]) <= 100 and sum(map(len, lines.values())) <= 2400
