"""A call in Python, from levels to levels, beside the fastest engine's bare forward pass.

scripts/bench in_process [--only NAME ...] [--size 232x152]
"""

import argparse
import io
import os
import tempfile
from contextlib import ExitStack, suppress

import numpy as np
from PIL import Image

import pixserve
from benchmarks.engines import CannotRun, bare_engine
from benchmarks.harness import interleaved, photo_file, seconds
from benchmarks.networks import SEEDED, files_of
from pixserve.handlers.host.machine import cpu_name, usable_cores


def compare(name, photo, arguments, folder):
    weights, code = files = files_of(name, folder)
    model = pixserve.load(weights, model_file=code, device="cpu")
    pixels = np.array(Image.open(io.BytesIO(photo)))
    with ExitStack() as stack:
        sides = {"pixserve": lambda: seconds(lambda: model(pixels))}
        for engine in arguments.engines:
            with suppress(CannotRun):
                sides[engine] = stack.enter_context(bare_engine(engine, files, photo))[0]
        interleaved(sides, 2)
        medians = interleaved(sides, arguments.rounds)
    ours, best = medians.pop("pixserve"), min(medians, key=medians.get)
    chosen = "{runtime} {precision}".format(**model.describe())
    print(f"{name:<8} {1000 * ours:6.1f} ms  {chosen:<14} {medians[best] / ours:.2f}x {best}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SEEDED, default=list(SEEDED))
    parser.add_argument("--engines", nargs="+", default=["OpenVINO", "ONNX Runtime"])
    parser.add_argument("--size", default="232x152")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}; the engine's time over pixserve's")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PIXSERVE_CACHE"] = folder
        for name in arguments.only:
            compare(name, photo_file(*map(int, arguments.size.split("x"))), arguments, folder)


if __name__ == "__main__":
    main()
