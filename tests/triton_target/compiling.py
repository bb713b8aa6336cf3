"""Compiles a network's kernels for a GPU that need not be there: CAPABILITY [--all].

It prints a line of JSON for each way that it tries. That is the first way of each kernel, unless it
is asked for all. It is a program, because Triton cannot compile where it also interprets.
"""

import json
import sys

import torch
from torch import nn

from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.devices.gpu import Cuda
from pixserve.handlers.images.encode import gpu_png
from pixserve.handlers.targets.cuda.target import TritonTarget
from pixserve.handlers.targets.interface import Values
from tests import networks
from tests.core.running import NETWORK, Planned


class Absent(Cuda):
    """It compiles what it is to launch."""

    def __init__(self, capability):
        super().__init__("absent", capability)
        self.seen = set()

    def load(self, function):
        if function not in self.seen:
            self.seen.add(function)
            kernel = self.compiled(function)
            ptx, facts = kernel.asm["ptx"], {"name": function.name, "text": function.text}
            facts |= {"shared": kernel.metadata.shared, "tensor_cores": "mma" in ptx}
            facts |= {"prefetches": "cp.async" in ptx, "scalar_loads": "ld.global.b16" in ptx}
            print(json.dumps(facts))
        return lambda blocks, arguments: None


class Dense(nn.Module):
    """A block of ESRGAN, with RLFN's pooling and an upscaler's shuffle."""

    def __init__(self):
        super().__init__()
        self.first, self.last = networks.conv(3, 64), networks.conv(128, 48)
        self.layers = nn.ModuleList([networks.conv(64, 32), networks.conv(96, 32)])

    def forward(self, image):
        parts = [self.first(image)]
        for layer in self.layers:
            parts.append(layer(torch.cat(parts, 1)).relu())
        return torch.pixel_shuffle(torch.max_pool2d(self.last(torch.cat(parts, 1)), 7, 3), 4)


def main(capability, every_way=None):
    torch.manual_seed(0)
    target = TritonTarget(NETWORK, "fp16", 1, gpu := Absent(int(capability)))

    def choose(kernel, ways, *_):
        for way in ways if every_way else ways[:1]:
            for function in way.functions:
                gpu.load(function)
        return ways[0]

    target.tuner.choose = choose
    swin, among = networks.Windowed(8, 6, 10, 4), networks.Windowed(8, 4, 16, by_channel=True)
    # The largest network is left to the slow tests, but for one GPU.
    normed = nn.Sequential(networks.conv(3, 32), nn.GroupNorm(1, 32), networks.conv(32, 3))
    normed = AnimeGANv2() if every_way or capability == "90" else normed
    for module in normed, Dense(), swin, among, networks.Gated():
        planned = Planned(module.eval(), (32, 32), target)
        planned(torch.rand(1, 3, 32, 32))
    band = target.empty_band((12, 2, 2), torch.float16)
    for dtype in torch.uint8, torch.uint16:
        values = Values(target.tally())
        target.read_pixels(
            torch.empty(2, 2, 3, dtype=dtype), target.empty_band((3, 2, 2), torch.float16), values
        )
        target.write_pixels(band, 2, torch.empty(4, 4, 3, dtype=dtype), values)
    for function in gpu_png.FUNCTIONS:
        gpu.load(function)


if __name__ == "__main__":
    main(*sys.argv[1:])
