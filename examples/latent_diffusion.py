"""Train a small text-to-image latent diffusion model from a stream of latents.

    python -m gensocket producer=latents producer.root=photos producer.resolution=256 \\
        producer.model=stable-diffusion-v1-5/stable-diffusion-v1-5
    python examples/latent_diffusion.py --lr 3e-4 --out fast &
    python examples/latent_diffusion.py --lr 1e-4 --out slow

The server runs the VAE and the text encoder once for any number of these trainers. Each saves its
UNet, and samples.png: pictures for the captions of its last batch, which are in captions.json.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoModel, DDIMScheduler, UNet2DConditionModel
from PIL import Image
from torch import Tensor, nn

import gensocket

PICTURES = 8


def build_unet(batch: dict[str, Any], width: int) -> UNet2DConditionModel:
    _, channels, side, _ = batch["latent"].shape
    return UNet2DConditionModel(
        sample_size=side,
        in_channels=channels,
        out_channels=channels,
        cross_attention_dim=batch["hidden"].shape[-1],
        block_out_channels=(width, 2 * width),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=4,
        norm_num_groups=4,
    )


def predict(unet: nn.Module, noisy: Tensor, times: Tensor, batch: dict[str, Any]) -> Tensor:
    hidden, mask = batch["hidden"][: len(noisy)].float(), batch["attention_mask"][: len(noisy)]
    return unet(noisy, times, hidden, encoder_attention_mask=mask).sample


def loss_of(unet: nn.Module, scheduler: DDIMScheduler, batch: dict[str, Any]) -> Tensor:
    clean = batch["latent"].float()
    noise = torch.randn_like(clean)
    times = torch.randint(len(scheduler), (len(clean),), device=clean.device)
    guess = predict(unet, scheduler.add_noise(clean, noise, times), times, batch)
    return nn.functional.mse_loss(guess, scheduler.get_velocity(clean, noise, times))


@torch.no_grad()
def draw(unet: nn.Module, scheduler: DDIMScheduler, batch: dict[str, Any], about: Any) -> Tensor:
    """Pictures in [-1, 1] for the batch's first captions. `about` describes the stream's VAE."""
    latent = torch.randn_like(batch["latent"][:PICTURES].float())
    scheduler.set_timesteps(25, latent.device)
    for time in scheduler.timesteps:
        latent = scheduler.step(predict(unet, latent, time, batch), time, latent).prev_sample
    vae = AutoModel.from_pretrained(
        about["model"], subfolder=about["subfolder"], revision=about["revision"]
    )
    scale, shift = (latent.new_tensor(about[key]).reshape(-1, 1, 1) for key in ("scale", "shift"))
    return vae.to(latent.device).decode(latent / scale + shift).sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stream", default="default")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--width", type=int, default=64, help="the UNet's first channel count")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("latent-diffusion"))
    args = parser.parse_args()
    if args.steps < 1 or args.width < 4 or args.width % 4:
        parser.error("--steps must be at least 1, and --width a positive multiple of 4")

    torch.manual_seed(args.seed)
    args.out.mkdir(parents=True, exist_ok=True)
    # Predicting velocity keeps a briefly trained model accurate at high noise.
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
    )
    with gensocket.Consumer(args.stream, device=args.device) as loader:
        encoders = loader.info.get("encoders", {})
        if not {"latent", "hidden"} <= encoders.keys():
            parser.error(f"{args.stream!r} must be a stream of producer=latents, with captions")
        epochs = itertools.chain.from_iterable(itertools.repeat(loader))
        batches = (batch for batch in epochs if len(batch["latent"]))
        first = next(batches)
        unet = build_unet(first, args.width).to(args.device)
        optimizer = torch.optim.AdamW(unet.parameters(), args.lr)
        losses = []
        for step, batch in zip(range(args.steps), itertools.chain([first], batches), strict=False):
            loss = loss_of(unet, scheduler, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            if len(losses) >= args.steps / 10 or step + 1 == args.steps:
                print(f"step {step + 1}: loss {torch.stack(losses).mean():.4f}", flush=True)
                losses = []

    unet.save_pretrained(args.out / "unet")
    scheduler.save_pretrained(args.out / "scheduler")
    pictures = draw(unet.eval(), scheduler, batch, encoders["latent"])
    row = torch.cat(list(pictures), dim=2).permute(1, 2, 0).clamp(-1, 1)
    Image.fromarray((row * 127.5 + 128).byte().cpu().numpy()).save(args.out / "samples.png")
    (args.out / "captions.json").write_text(json.dumps(batch["caption"][:PICTURES], indent=0))
    print(f"Saved the model and its samples in {args.out}")


if __name__ == "__main__":
    main()
