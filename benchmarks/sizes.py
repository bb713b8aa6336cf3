"""What a new size and a new value of a parameter cost, beside the same again.

scripts/bench sizes [--only NAME ...]

Pictures have about 240×160 pixels, and run in this process with the default settings. Each new
picture or value is run twice in a row, and the ratio is that of the two sums of times.
"""

import argparse
import itertools
import os
import random
import tempfile
from pathlib import Path

import torch

import pixserve
from benchmarks.harness import MODELS, seconds
from benchmarks.networks import SEEDED, files_of
from pixserve.handlers.host.machine import cpu_name
from tests.support import photo
from tests.viewer import DATA

REQUESTS, WARM_UP = 24, 4
DIALS = {
    "a float that blends": (
        "float",
        "image + level * self.body(torch.cat([image, image[:, :1]], 1))",
    ),
    "a float as a plane": (
        "float",
        "self.body(torch.cat([image, torch.full((1, 1, *image.shape[2:]), level)], 1))",
    ),
    "a tensor as a plane": (
        "torch.Tensor",
        "self.body(torch.cat([image, level.view(1, 1, 1, 1).expand(1, 1, *image.shape[2:])], 1))",
    ),
}
DIAL = """
import torch
from torch import nn

class Dial(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(4, 32, 3, padding=1)]
        for outputs in (32, 32, 32, 32, 32, 32, 3):
            layers += [nn.ReLU(), nn.Conv2d(32, outputs, 3, padding=1)]
        self.body = nn.Sequential(*layers)

    def forward(self, image, level: {}):
        return {}
"""


def report(name, model, requests):
    pairs = [[seconds(request), seconds(request)] for request in requests][WARM_UP:]
    new, again = map(sum, zip(*pairs, strict=True))
    runtime = "{runtime} {precision}".format(**model.describe())
    print(
        f"  {name:<22} {new / again:5.2f}x of {1000 * again / len(pairs):6.1f} ms  {runtime}",
        flush=True,
    )


def sizes(name, model):
    chosen = random.Random(0).sample(
        [*itertools.product(range(130, 190), range(200, 280))], REQUESTS
    )
    report(name, model, [lambda p=photo(*size): model(p) for size in chosen])  # noqa: B008


def values(name, model, parameter):
    pixels, levels = photo(160, 240), [0.02 + n / 200 for n in range(REQUESTS)]
    report(name, model, [lambda v=level: model(pixels, **{parameter: v}) for level in levels])


def dial(name, folder):
    (code := Path(folder, f"dial{len(name)}.py")).write_text(DIAL.format(*DIALS[name]))
    exec(code.read_text(), scope := {})
    torch.manual_seed(0)
    torch.save(scope["Dial"]().state_dict(), weights := code.with_suffix(".pt"))
    inputs = {"level": {"kind": "float", "default": 0.5}}
    return pixserve.load(weights, model_file=code, range="0..1", inputs=inputs, device="cpu")


def main():
    everything = ["upscale-x2", *MODELS, *SEEDED, "FFDNet", *DIALS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    print(f"{cpu_name()}; the time of a new one over that of the same again")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PIXSERVE_CACHE"] = folder
        for name in parser.parse_args().only:
            if name in DIALS:
                values(name, dial(name, folder), "level")
            elif name == "FFDNet":
                model = pixserve.load(DATA / "weights/ffdnet_color.onnx", inputs={"sigma": 0.1})
                sizes("FFDNet (ONNX)", model)
                values("FFDNet's sigma", model, "sigma")
            else:
                weights, code = (name, None) if name == "upscale-x2" else files_of(name, folder)
                sizes(name, pixserve.load(weights, model_file=code, device="cpu"))


if __name__ == "__main__":
    main()
