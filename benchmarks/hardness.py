"""What steering adds to a batch of `class_diffusion`. The time does not depend on the weights."""

import time
from collections.abc import Callable

import diffusers
import torch
from torch import nn

from benchmarks.harness import Row, alternate
from gensocket.producers.class_diffusion import ClassDiffusion

STEERED, PLAIN = "steered", "plain"


def classifier(width: int) -> nn.Module:
    """Eight 3x3 convolutions in four stages, as in a small ResNet."""
    layers, channels = [], 3
    for stage in range(4):
        for stride in (2 if stage else 1, 1):
            wide = width * 2**stage
            layers += [nn.Conv2d(channels, wide, 3, stride, 1), nn.BatchNorm2d(wide), nn.ReLU()]
            channels = wide
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def cost(
    device: torch.device, repeats: int, width: int = 128, learner_width: int = 56, **options: int
) -> Row:
    """At the usual `width`, the UNet is that of google/ddpm-cifar10-32, with classes."""
    unet = diffusers.UNet2DModel(
        sample_size=32,
        num_class_embeds=10,
        block_out_channels=(width, *[2 * width] * 3),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
    )
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(prediction_type="v_prediction"))
    learner = classifier(learner_width)

    def milliseconds(**more: nn.Module) -> Callable[[], float]:
        producer = ClassDiffusion(model=pipeline, **options, **more)
        producer.setup(device, 0)

        def measure() -> float:
            began = time.perf_counter()
            images = producer.make(list(range(producer.batch_size)), 0)["image"]
            images.sum().item()  # Waits for a GPU.
            return (time.perf_counter() - began) / len(images) * 1e3

        measure()
        return measure

    contenders = {STEERED: milliseconds(learner=learner), PLAIN: milliseconds()}
    ours, theirs = (sum(map(torch.numel, one.parameters())) / 1e6 for one in (learner, unet))
    work = f"`hardness`, with a CNN of {ours:.1f} M weights and a UNet of {theirs:.1f} M"
    return Row(work, "ms an image", alternate(contenders, repeats), PLAIN, at_most=1.3)


def run(repeats: int) -> list[Row]:
    """A learner with a tenth of the UNet's weights, and one with a tenth of its operations."""
    return [cost(torch.device("cpu"), repeats, learner_width=width) for width in (56, 112)]
