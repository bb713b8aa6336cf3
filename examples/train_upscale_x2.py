"""Trains the built-in `upscale-x2` on a CPU.

    pip install scikit-image
    python examples/train_upscale_x2.py archiver/weights/upscale-x2.pt

The photos are the public-domain and CC0 ones in scikit-image's wheel. Set5 is never seen, and
neither is the cat that the manual shows it on.
"""

import argparse
import random
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pixserve.handlers.architectures.compact import Compact

# Name and share of the patches. Ordinary colour scenes count most.
PHOTOS = {
    "astronaut.png": 8,
    "coffee.png": 6,
    "camera.png": 4,
    "rocket.jpg": 2,
    "ihc.png": 1,
    "brick.png": 1,
    "grass.png": 1,
    "gravel.png": 1,
    "coins.png": 1,
    "text.png": 1,
}
ZOOMS = (1.0, 0.85, 0.7, 0.55, 0.45)
PATCH, MARGIN, BATCH = 64, 4, 16


def pyramid(name: str) -> list[Tensor]:
    with (files("skimage") / "data" / name).open("rb") as file:
        photo = Image.open(file).convert("RGB")
    # At full size a JPEG would teach the network its block artefacts.
    zooms = ZOOMS[2:] if name.endswith(".jpg") else ZOOMS
    sizes = [(round(photo.width * zoom), round(photo.height * zoom)) for zoom in zooms]
    levels = [photo.resize(size, Image.Resampling.LANCZOS) for size in sizes]
    return [torch.from_numpy(np.array(level)).permute(2, 0, 1) / 255 for level in levels]


def random_patch(levels: list[Tensor]) -> Tensor:
    photo, side = random.choice(levels), PATCH + 2 * MARGIN
    top, left = (random.randrange(extent - side + 1) for extent in photo.shape[1:])
    patch = photo[torch.randperm(3), top : top + side, left : left + side]
    patch = patch.rot90(random.randrange(4), (1, 2))
    patch = patch.flip(2) if random.random() < 0.5 else patch
    patch = 1 - patch if random.random() < 0.2 else patch
    return patch * (0.6 + 0.4 * torch.rand(3, 1, 1)) if random.random() < 0.3 else patch


def training_pair(photos: list[list[Tensor]]) -> tuple[Tensor, Tensor]:
    chosen = random.choices(photos, list(PHOTOS.values()), k=BATCH)
    sharp = torch.stack([random_patch(levels) for levels in chosen])
    small = functional.interpolate(sharp, scale_factor=0.5, mode="bicubic", antialias=True)
    small = (small.clamp(0, 1) * 255).round() / 255
    edge = MARGIN // 2
    return small[..., edge:-edge, edge:-edge], sharp[..., MARGIN:-MARGIN, MARGIN:-MARGIN]


def train(steps: int) -> Compact:
    random.seed(0)
    torch.manual_seed(0)
    photos = [pyramid(name) for name in PHOTOS]
    network = Compact(width=32, depth=6, scale=2)
    with torch.no_grad():
        # A plain stack converges far sooner when each layer starts near the identity.
        for layer in network.body[2:-1:2]:
            layer.weight.mul_(0.5).add_(torch.nn.init.dirac_(torch.empty_like(layer.weight)))
        network.body[-1].weight.mul_(0.1)
        network.body[-1].bias.zero_()
    network.to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    for step in range(steps):
        small, sharp = training_pair(photos)
        error = network(small.contiguous(memory_format=torch.channels_last)) - sharp
        loss = (error.square() + 1e-4).sqrt().mean()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1)
        optimiser.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step}: loss {loss.item():.5f}", flush=True)
    return network.to(memory_format=torch.contiguous_format)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the built-in upscale-x2.")
    parser.add_argument("output")
    parser.add_argument("--steps", type=int, default=8000)
    arguments = parser.parse_args()
    torch.save(train(arguments.steps).state_dict(), arguments.output)
