"""Images a second on a GPU: pixserve beside eager fp32 with Pillow's PNG, both without HTTP.

scripts/bench gpu
"""

import io
import sys

import numpy as np
import torch
from PIL import Image

import pixserve
from benchmarks.harness import MODELS, interleaved, photo_file, seconds
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker
from tests.support import decibels

BATCH = 8


def main(device):
    pipeline = pixserve.load(MODELS["AnimeGANv2"][0], device=device)
    photo, module = photo_file(512, 512), pipeline.network.module
    image = torch.from_numpy(np.array(Image.open(io.BytesIO(photo)))).permute(2, 0, 1).contiguous()

    def forward():
        with torch.inference_mode():
            output = module((image[None] / 127.5 - 1).to(device)).cpu()
        return ((output[0] + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()

    def by_hand():
        Image.open(io.BytesIO(photo)).load()
        Image.fromarray(forward()).save(io.BytesIO(), "PNG")

    def ours():
        return Worker(pipeline).answer([Request({"body": photo})] * BATCH)

    print(
        f"{pipeline.choice}\n{decibels([ours(), ours()][-1][0].body, forward()):.1f} dB from fp32"
    )
    sides = {
        "eager fp32, forward pass only": lambda: seconds(lambda: [forward() for _ in range(BATCH)]),
        "eager fp32, PNG in and out": lambda: seconds(lambda: [by_hand() for _ in range(BATCH)]),
        "pixserve, PNG in and out": lambda: seconds(ours),
    }
    medians = interleaved(sides, rounds=9 if device == "cuda" else 1)
    for name, spent in medians.items():
        lead = spent / medians["pixserve, PNG in and out"]
        print(f"{name:<30} {BATCH / spent:7.1f} images a second; pixserve is {lead:.2f}x that")


if __name__ == "__main__":
    if sys.argv[1:] == ["--on-cpu"]:  # checks this script where there is no GPU
        main("cpu")
    elif torch.cuda.is_available():
        print(torch.cuda.get_device_name(), "torch", torch.__version__)
        main("cuda")
    else:
        sys.exit("This needs a CUDA GPU and a CUDA build of torch.")
