"""One diffusion model feeds two trainer processes. It ends by itself and leaves a PNG."""

import argparse
import hashlib
import multiprocessing
import os
import subprocess
import sys

import torch
from PIL import Image
from torch import nn

import gensocket

COLUMNS, ZOOM = 8, 4


def train(stream: str, width: int, picture: str | None) -> None:
    """Fit a small autoencoder to whatever the stream brings."""
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv2d(3, width, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(width, 3, 4, 2, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    seen = []
    with gensocket.Consumer(stream, device="cpu", connect_timeout=300) as loader:
        for step, batch in enumerate(loader, 1):
            images = batch["image"]
            loss = nn.functional.mse_loss(model(images), images)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append(images)
            checksum = hashlib.sha1(images.contiguous().numpy()).hexdigest()[:8]
            say(f"trainer of width {width}: batch {step} ({checksum}), loss {loss.item():.3f}")
    if picture is not None:
        save_grid(torch.cat(seen), picture)


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # One write, so that two processes' lines stay whole.


def save_grid(images: torch.Tensor, path: str) -> None:
    height, width = images.shape[2:]
    grid = Image.new("RGB", (COLUMNS * width, -(-len(images) // COLUMNS) * height))
    for number, image in enumerate((images * 255).round().byte().permute(0, 2, 3, 1).numpy()):
        grid.paste(Image.fromarray(image), (number % COLUMNS * width, number // COLUMNS * height))
    grid.resize((grid.width * ZOOM, grid.height * ZOOM), Image.Resampling.NEAREST).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--out", default="samples.png")
    arguments = parser.parse_args()
    stream = f"demo-{os.getpid()}"
    command = [sys.executable, "-m", "gensocket", "producer=diffusion", f"name={stream}"]
    command += [f"producer.size={arguments.images}", "producer.batch_size=8"]
    command += ["min_consumers=2", "epochs=1"]
    context = multiprocessing.get_context("spawn")
    trainers = [
        context.Process(target=train, args=(stream, width, picture), daemon=True)
        for width, picture in ((16, arguments.out), (64, None))
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            for trainer in trainers:
                trainer.start()
            for line in server.stdout or ():
                say(line.rstrip())
            if server.wait():
                sys.exit("The server failed; see above.")
            for trainer in trainers:
                trainer.join()
        except KeyboardInterrupt:
            sys.exit("Stopped.")
        finally:
            server.terminate()
    if any(trainer.exitcode for trainer in trainers):
        sys.exit("A trainer failed; see above.")
    print(
        f"Each batch was made once, and both trainers had it. See {os.path.abspath(arguments.out)}"
    )


if __name__ == "__main__":
    main()
