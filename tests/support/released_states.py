"""A saved consumer state for each built-in producer and each kind of source, and what it leads to.

`data/states-v1.json` is what the release at commit 95b9d1e printed for these cases. Never write it
from newer code. To add a case, copy this file and `tiny_transformers.py` into the `tests/` of a
checkout of that commit, which is why both use public names alone, and run there:

    PYTHONPATH=. python tests/released_states.py > states-v1.json

Take only the new line: `run`, and where a late trainer cuts in, differ each time.
"""

import contextlib
import itertools
import json
import logging.handlers
import os
import random
import re
import sys
import tempfile
import wave
from pathlib import Path

import hydra
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

import gensocket
from gensocket import Consumer, Server
from gensocket.producers.record import Record
from gensocket.producers.shapes import Shapes

SEED = 7
ROWS = [{"index": index} for index in range(12)]
SMALL = "batch_size=3 size=12"
SOURCE = "source.batch_size=3 source.size=12"

# Overrides of `producer`, starting with its name. `@key=` chooses a config group's file, and
# `{name}` is a folder that `save_name` fills.
PRODUCERS = {
    "audio_folder": "audio_folder root={sounds} batch_size=3 seconds=0.01",
    "class_diffusion": f"class_diffusion model={{dit}} steps=1 {SMALL}",
    "dataset": "dataset batch_size=3",
    "dataset, iterable": "dataset batch_size=3 dataset._target_=released_states.Rows",
    "dataset, endless": "dataset batch_size=3 dataset._target_=released_states.Draws endless=true",
    "diffusion": f"diffusion model={{ddpm}} steps=1 {SMALL}",
    "diffusion, endless": "diffusion model={ddpm} steps=1 batch_size=3",
    "encode": f"encode model={{vit}} {SOURCE}",
    "image_folder": "image_folder root={images} batch_size=3 resolution=8",
    "language_model": f"language_model model={{gpt2}} length=2 {SMALL}",
    "mix": "mix batch_size=3 sources.real.size=5 weights.synthetic=2",
    "mix, sequential": "mix batch_size=3 @sources.real=replay sources.real.source.size=5",
    "playback": "playback path={recording} shuffle=true",
    "record": f"record path={{nothing}} {SOURCE}",
    "record, sequential": "record path={nothing} @source=replay source.source.size=3",
    "replay": f"replay reuse=2 {SOURCE}",
    "replay, endless": "replay reuse=2 source.batch_size=3",
    "shapes": f"shapes {SMALL}",
    "shapes, endless": "shapes batch_size=3",
    "shapes, joined late": "shapes batch_size=2 size=20",
    "text": "text path={text} tokenizer={gpt2} length=2 batch_size=3",
    "text_to_image": f"text_to_image model={{stable_diffusion}} classes=[a,b,c] steps=1 {SMALL}",
    "video_folder": "video_folder root={videos} batch_size=3 resolution=8 frames=2",
}
SOURCES = {
    "shuffled loader": lambda: DataLoader(ROWS, 3, shuffle=True),
    "shuffled loader, own generator": lambda: DataLoader(
        ROWS, 3, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "shuffled loader, drop_last": lambda: DataLoader(ROWS[:11], 3, shuffle=True, drop_last=True),
    "shuffled loader, joined late": lambda: DataLoader(range(20), 2, shuffle=True),
    "in-order loader": lambda: DataLoader(ROWS, 3),
    "loader, own sampler": lambda: DataLoader(ROWS, 3, sampler=SubsetRandomSampler(range(1, 11))),
    "loader, iterable dataset": lambda: DataLoader(Rows(), 3),
    "list": lambda: list(torch.arange(12).split(3)),
    "generator": lambda: (batch for batch in torch.arange(60).split(3)),
}
CASES = [*PRODUCERS, *SOURCES]
# Passes over these are too long to list, or have no end.
STEPPED = {"dataset", "generator", *(case for case in CASES if re.search("mix|endless", case))}


class Rows(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Draws(IterableDataset):
    def __iter__(self):
        return ({"index": index, "label": random.randrange(10)} for index in itertools.count())


def labelled_files(folder, suffix):
    for number in range(12):
        (folder / "abc"[number % 3]).mkdir(exist_ok=True)
        yield str(folder / "abc"[number % 3] / f"{number}.{suffix}")


def save_images(folder):
    from PIL import Image

    for path in labelled_files(folder, "png"):
        Image.new("RGB", (8, 8)).save(path)


def save_sounds(folder):
    for path in labelled_files(folder, "wav"):
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(bytes(400))


def save_videos(folder):
    import av

    for path in labelled_files(folder, "mp4"):
        with av.open(path, "w") as container:
            stream = container.add_stream("mpeg4", rate=8, width=16, height=16)
            for _ in range(4):
                frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), format="rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())


def save_text(folder):
    (folder / "pairs.txt").write_text(" ".join(f"{a} {b}" for a in "abc" for b in "defg"))


def save_recording(folder):
    source = Record(source=Shapes(batch_size=3, size=12), path=folder)
    with Server(source), Consumer() as loader:
        list(loader)


def save_nothing(folder):
    pass


def save_ddpm(folder):
    import tiny_pipelines

    tiny_pipelines.ddpm().save_pretrained(folder)


def save_dit(folder):
    import tiny_pipelines

    tiny_pipelines.save_dit(folder)


def save_stable_diffusion(folder):
    import tiny_pipelines

    tiny_pipelines.save_stable_diffusion(folder)


def save_gpt2(folder):
    import tiny_transformers

    tiny_transformers.save_with_words(tiny_transformers.gpt2(), folder)


def save_vit(folder):
    import tiny_transformers

    tiny_transformers.save_with_processor(tiny_transformers.vit(), folder)


def build(case, scratch):
    """The case's source. A producer comes from its YAML file, as it does for the command."""
    if case in SOURCES:
        return SOURCES[case]()

    def filled(match):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        globals()[f"save_{match[1]}"](folder)
        return f"'{folder}'"

    name, *keys = PRODUCERS[case].split()
    keys = [f"producer@producer.{key[1:]}" if key[0] == "@" else f"producer.{key}" for key in keys]
    overrides = [re.sub(r"\{(\w+)\}", filled, key) for key in keys]
    conf = Path(gensocket.__file__).with_name("conf")
    with hydra.initialize_config_dir(str(conf), version_base=None):
        config = hydra.compose("config", [f"producer={name}", *overrides])
    return hydra.utils.instantiate(config.producer, _convert_="all")


@contextlib.contextmanager
def served(case, scratch):
    """A new server and its trainer, whose batches of 4 end inside the source's."""
    steps = 3 if case in STEPPED else None
    with (
        Server(build(case, scratch), seed=SEED, slots=2),
        Consumer(batch_size=4, steps_per_epoch=steps) as loader,
    ):
        yield loader


def samples(batches):
    """Each sample as `index:label:source`, or what it has of them. Floats vary with the CPU."""
    words = []
    for batch in batches:
        if isinstance(batch, torch.Tensor):
            columns = [batch]
        else:
            columns = [batch[key] for key in ("index", "label", "source") if key in batch]
        words += [":".join(map(str, row)) for row in torch.stack(columns, 1).tolist()]
    return " ".join(words)


def save(case, scratch):
    """A state from one batch into the second pass, and the two passes that followed it."""
    with served(case, scratch) as loader:
        first = iter(loader)
        if "joined late" in case:  # Which cuts the order of later epochs.
            with Consumer() as early:
                ahead = iter(early)
                list(itertools.islice(ahead, 4))
                next(first)
        list(first)
        second = iter(loader)
        next(second)
        return loader.state_dict(), [samples(second), samples(loader)]


def resume(case, scratch, state):
    """What a trainer has from `state` on a new server: two passes, their count, and warnings."""
    log, kept = logging.getLogger("gensocket"), logging.handlers.BufferingHandler(1000)
    kept.setLevel(logging.WARNING)
    with served(case, scratch) as loader:
        log.addHandler(kept)
        try:
            loader.load_state_dict(state)
            passes = [samples(loader), samples(loader)]
        finally:
            log.removeHandler(kept)
        finished = loader.state_dict()["passes"]
    # The reason is pinned, and not the sentence around it.
    messages = [record.getMessage() for record in kept.buffer]
    warnings = ["cannot seek" if "cannot seek" in message else message for message in messages]
    return {"samples": passes, "passes": finished, "warnings": warnings}


def main():
    print(f"Saving with {gensocket.__file__}", file=sys.stderr)
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GENSOCKET_DIR"] = scratch
        for case in CASES:
            state, unbroken = save(case, scratch)
            result = resume(case, scratch, state)
            assert result["warnings"] or result["samples"] == unbroken, (case, result, unbroken)
            lines.append(f"{json.dumps(case)}: {json.dumps({'state': state, 'result': result})}")
    print("{", ",\n".join(lines), "}", sep="\n")


if __name__ == "__main__":
    main()
