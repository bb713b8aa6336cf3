"""Images a second on a GPU: pixserve beside eager fp32, eager fp16 and torch.compile.

scripts/test-gpu runs this. pixserve's time is from PNG to PNG without HTTP. The others' is a
forward pass with the copies to and from the GPU. The weights are seeded, so nothing is fetched.
"""

import copy
import io
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

import pixserve
from benchmarks.harness import interleaved, seconds
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.images.tensors import to_tensor
from pixserve.handlers.samples import PORTRAIT, sample
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker

NETWORKS = {"AnimeGANv2": AnimeGANv2, "SRVGGNetCompact x2": lambda: Compact(64, 16, 2)}
OURS = "pixserve, PNG in and out"


def compare(path, device, side, batch, rounds):
    pipeline, pixels = pixserve.load(path, device=device), sample(PORTRAIT, side, side)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    module, worker = pipeline.network.module, Worker(pipeline)
    half = copy.deepcopy(module).to(torch.float16, memory_format=torch.channels_last)

    def forward(network, dtype):
        with torch.inference_mode():
            for _ in range(batch):
                image = to_tensor(pixels, pipeline.network.traits.range, torch.device(device))
                network(image.to(dtype)).mul(255).byte().cpu()

    def ours():
        replies = worker.answer([Request({"body": file.getvalue()})] * batch)
        assert all(reply.status == 200 for reply in replies), replies[0].body

    compiled = torch.compile(half)
    actions = {
        "eager fp32": lambda: forward(module, torch.float32),
        "eager fp16": lambda: forward(half, torch.float16),
        "torch.compile fp16": lambda: forward(compiled, torch.float16),
        OURS: ours,
    }
    for action in [*actions.values()] * 3:
        action()
    medians = interleaved({k: lambda v=v: seconds(v) for k, v in actions.items()}, rounds)
    print(f"\n{path.stem} at {side}x{side} {pipeline.choice}")
    for name, spent in medians.items():
        lead = spent / medians[OURS]
        print(f"  {name:<26} {batch / spent:7.1f} a second; pixserve is {lead:.2f}x that")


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
        print(torch.cuda.get_device_name(), "torch", torch.__version__)
        main("cuda", 512, 8, 9)
    else:
        sys.exit("This needs a CUDA GPU and a CUDA build of torch.")
