"""Pictures a second on a GPU: pixserve beside eager fp32, eager fp16 and torch.compile.

scripts/test-gpu runs this. Each side takes pixels in the CPU's memory and leaves pixels there. One
more row adds reading and writing PNG, without HTTP. The weights are seeded, so nothing is fetched.
"""

import copy
import io
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image

import pixserve
from benchmarks.harness import interleaved, seconds
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.core.model import Call
from pixserve.handlers.host.machine import cpu_name
from pixserve.handlers.images.picture import Picture
from pixserve.handlers.images.tensors import to_tensor
from pixserve.handlers.samples import PORTRAIT, sample
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker

NETWORKS = {"AnimeGANv2": AnimeGANv2, "SRVGGNetCompact x2": lambda: Compact(64, 16, 2)}
OURS = "pixserve"


def sides_of(pipeline):
    """Each takes one picture's pixels."""
    network = pipeline.network
    half = copy.deepcopy(network.module).to(torch.float16, memory_format=torch.channels_last)

    @torch.inference_mode()
    def forward(module, dtype, pixels):
        image = to_tensor(pixels, network.traits.range, network.device)
        module(image.to(dtype)).mul(255).byte().cpu()

    return {
        "eager fp32": partial(forward, network.module, torch.float32),
        "eager fp16": partial(forward, half, torch.float16),
        "torch.compile fp16": partial(forward, torch.compile(half), torch.float16),
        OURS: lambda pixels: pipeline.complete(Call({"image": Picture(pixels)})),
    }


def report(title, actions, pictures, rounds):
    for action in [*actions.values()] * 3:
        action()
    medians = interleaved({k: partial(seconds, v) for k, v in actions.items()}, rounds)
    print(f"  {title}")
    for name, spent in medians.items():
        lead = spent / medians[OURS]
        print(f"    {name:<28} {pictures / spent:7.1f} a second; pixserve is {lead:.2f}x that")


def compare(path, device, side, batch, rounds):
    pipeline, pixels = pixserve.load(path, device=device), sample(PORTRAIT, side, side)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    sides, worker = sides_of(pipeline), Worker(pipeline)
    print(f"\n{path.stem} {pipeline.choice}")

    def requests():
        replies = worker.answer([Request({"body": file.getvalue()})] * batch)
        assert all(reply.status == 200 for reply in replies), replies[0].body

    alike = {
        name: lambda run=run: [run(pixels) for _ in range(batch)] for name, run in sides.items()
    }
    report(f"Always {side}x{side}", alike | {"pixserve, PNG in and out": requests}, batch, rounds)

    # No two sides share a size, or one would find cuDNN's plans made by another. torch.compile
    # is left out, because it takes a minute to compile again for free sizes.
    del sides["torch.compile fp16"]
    tall, heights = sample(PORTRAIT, 3 * side, side), itertools.count(side + 4, 4)
    fresh = {name: lambda run=run: run(tall[: next(heights)]) for name, run in sides.items()}
    report("A new size each time, 4 rows higher than the last", fresh, 1, rounds)


def main(*how):
    with tempfile.TemporaryDirectory() as folder:
        for name, build in NETWORKS.items():
            torch.manual_seed(0)
            torch.save(build().state_dict(), path := Path(folder, f"{name}.pt"))
            compare(path, *how)


if __name__ == "__main__":
    if sys.argv[1:] == ["--on-cpu"]:  # checks this script where there is no GPU
        main("cpu", 32, 1, 1)
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, {cpu_name()}, torch {torch.__version__}")
        main("cuda", 512, 8, 9)
    else:
        sys.exit("This needs a CUDA GPU and a CUDA build of torch.")
