"""The default diffusion producer's error on a CPU, beside that of the stock 50-step DDIM pipeline.

Error is the RMS pixel difference, on images in [0, 1], from 150 steps of DPM-Solver++ with Karras
sigmas and no clipping, which is neither contender's solver. That and the stock pipeline run on a
GPU if there is one. On 2 cores, each set of images takes 20 minutes.
"""

import argparse
import sys
from typing import Any

import torch
from diffusers import DDIMPipeline, DDPMPipeline, DPMSolverMultistepScheduler

from benchmarks.diffusion import CPU, MODEL, SEED, SPLIT
from gensocket.producers._diffusion.noise import sample_generators
from gensocket.producers._diffusion.tuning import error_of
from gensocket.producers.diffusion import Diffusion

IMAGES = 128


def solved(pipeline: Any, indices: list[int], steps: int) -> torch.Tensor:
    pipeline.set_progress_bar_config(disable=True)
    noise = sample_generators(SEED, SPLIT, indices)
    output = pipeline(len(indices), generator=noise, num_inference_steps=steps, output_type="np")
    return torch.from_numpy(output.images).permute(0, 3, 1, 2)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.diffusion_error", description=__doc__)
    parser.add_argument("--sets", type=int, default=1, help=f"how many sets of {IMAGES} images")
    sets = parser.parse_args().sets
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock, fine = (kind.from_pretrained(MODEL).to(device) for kind in (DDIMPipeline, DDPMPipeline))
    config = fine.scheduler.config
    fine.scheduler = DPMSolverMultistepScheduler.from_config(config, use_karras_sigmas=True)
    producer = Diffusion(split=SPLIT)
    producer.setup(CPU, SEED)
    lost = 0
    for rows in torch.arange(sets * IMAGES).split(IMAGES):
        reference = solved(fine, rows.tolist(), 150)
        made = [producer.make(some.tolist(), 0)["image"] for some in rows.split(8)]
        ours = error_of(torch.cat(made), reference)
        theirs = error_of(solved(stock, rows.tolist(), 50), reference)
        print(f"gensocket: {ours}, stock pipeline: {theirs}", flush=True)
        lost += not ours.within(theirs)
    return int(lost > 0)


if __name__ == "__main__":
    sys.exit(main())
