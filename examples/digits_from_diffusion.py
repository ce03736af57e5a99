"""Train classifiers on images that a diffusion model makes while they train.

    python examples/digits_from_diffusion.py

It trains a small class-conditional UNet on the training split of scikit-learn's digits. An MLP and
a CNN, each in its own process, then learn from one shared stream of its samples, and are scored on
real held-out digits. For comparison, they start afresh on the real digits and on an even mix.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal

import torch
from torch import nn
from torch.utils.data import default_collate

import gensocket
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.digits import Digits
from gensocket.producers.mix import Mix
from gensocket.producers.replay import Replay

BATCH_SIZE = 64
CLASSIFIERS = ("MLP", "CNN")


def load(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    digits = Digits(split)
    batch = default_collate([digits[index] for index in range(len(digits))])
    return batch["image"], batch["label"]


def train_generator(folder: Path, steps: int, seed: int, unlabelled: int = 0) -> None:
    """Train a class-conditional UNet, and save it as a diffusers pipeline.

    The `unlabelled` first images of each batch get the label 10, which guidance needs.
    """
    # Imported here, so that the classifiers' processes need not load it.
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(seed)
    images, labels = load("train")
    unet = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        num_class_embeds=11 if unlabelled else 10,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=8,
        add_attention=False,
    )
    # Predicting velocity keeps a briefly trained model accurate at high noise.
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    optimizer = torch.optim.AdamW(unet.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(images), (BATCH_SIZE,))
        clean, given = images[rows] * 2 - 1, labels[rows]
        given[:unlabelled] = 10
        noise, times = torch.randn_like(clean), torch.randint(1000, (BATCH_SIZE,))
        guess = unet(scheduler.add_noise(clean, noise, times), times, given).sample
        optimizer.zero_grad()
        nn.functional.mse_loss(guess, scheduler.get_velocity(clean, noise, times)).backward()
        optimizer.step()
        schedule.step()
    DDPMPipeline(unet=unet, scheduler=scheduler).save_pretrained(folder)


def build_classifier(kind: str) -> nn.Module:
    if kind == "MLP":
        layers = [nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    else:
        layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()]
        layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 3 * 3, 256), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(256, 10))


def train_classifier(kind: str, stream: str, steps: int, seed: int) -> float:
    """Train on a stream and nothing else, and return the accuracy on real held-out digits."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = build_classifier(kind)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    with gensocket.Consumer(stream, device="cpu") as loader:
        epochs = itertools.chain.from_iterable(itertools.repeat(loader))
        for batch in itertools.islice(epochs, steps):
            scores = model(batch["image"])
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, batch["label"], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    images, labels = load("test")
    return (model(images).argmax(dim=1) == labels).float().mean().item()


def build_sources(model: Path, reuse: int | Literal["auto"]) -> dict[str, gensocket.Producer]:
    def generated() -> gensocket.Producer:
        # A sample costs far more to make than to learn from, so each is served several times.
        generator = ClassDiffusion(model=model, batch_size=BATCH_SIZE)
        return Replay(source=generator, reuse=reuse, shift=0)

    def real() -> gensocket.Producer:
        return DatasetProducer(dataset=Digits("train"), batch_size=BATCH_SIZE, shuffle=True)

    sources = {"real": real(), "generated": generated()}
    mix = Mix(sources=sources, batch_size=BATCH_SIZE, drop=["prompt"])
    return {"generated": generated(), "real": real(), "mix": mix}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--generator-steps", type=int, default=1200)
    parser.add_argument("--classifier-steps", type=int, default=1000)
    parser.add_argument("--reuse", default="8", help="uses of each generated sample, or auto")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.generator_steps, args.classifier_steps) < 1:
        parser.error("the numbers of steps must be at least 1")
    reuse = int(args.reuse) if args.reuse.isdecimal() else args.reuse
    if reuse != "auto" and not (isinstance(reuse, int) and reuse):
        parser.error("--reuse must be a whole number from 1 up, or auto")

    start = time.monotonic()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(len(CLASSIFIERS), context) as pool,
    ):
        print(f"Training the diffusion model for {args.generator_steps} steps", flush=True)
        train_generator(Path(folder), args.generator_steps, args.seed)
        table = [f"{'Trained on':<12}" + "".join(f"{kind:>8}" for kind in CLASSIFIERS)]
        for name, source in build_sources(Path(folder), reuse).items():
            print(f"Training both classifiers on the {name} stream", flush=True)
            stream = f"digits-{name}-{os.getpid()}"
            with gensocket.Server(source, stream, min_consumers=len(CLASSIFIERS), seed=args.seed):
                jobs = [
                    pool.submit(train_classifier, kind, stream, args.classifier_steps, args.seed)
                    for kind in CLASSIFIERS
                ]
                table.append(f"{name:<12}" + "".join(f"{job.result():>8.1%}" for job in jobs))
    print(f"\nAccuracy on {len(Digits('test'))} real held-out digits", *table, sep="\n")
    print(f"\nTook {time.monotonic() - start:.0f} s, and {sum(os.times()[:4]):.0f} s of CPU time")


if __name__ == "__main__":
    main()
