"""A photo in a quarter of the memory that a whole run takes, beside that whole run.

scripts/bench little_memory

The whole run is eager fp32, or ONNX Runtime for the ONNX file. Memory is the peak of a fresh
process over what it held before the photo came.
"""

import io
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import pixserve
from benchmarks.engines import exported
from benchmarks.harness import MODELS, photo_file
from benchmarks.networks import files_of
from pixserve.handlers.host.machine import cpu_name
from pixserve.handlers.host.memory import release_freed_memory
from pixserve.handlers.models.files import call_for
from tests.support import decibels


def megabytes(field):
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) / 1024


def run(path, size, settings):
    model = pixserve.load(path, device="cpu", **settings)
    call = call_for(model, np.asarray(Image.open(io.BytesIO(photo_file(*size)))))
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    idle, started = megabytes("VmRSS:"), time.perf_counter()
    (result,) = model.complete(call).values()
    return result, megabytes("VmHWM:") - idle, time.perf_counter() - started


def compare(name, path, size, whole_runtime, settings):
    def apart(**more):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(run, path, size, settings | more).result()

    whole, needed, slow = apart(runtime=whole_runtime, precision="fp32", memory_mb=16_000)
    assert whole.notes["Fit"] == "whole"
    print(f"{name} at {size[0]}x{size[1]}: whole in {needed:.0f} MB and {slow:.1f} s")
    for precision in "fp32", "int16":
        result, used, spent = apart(
            runtime="native", precision=precision, memory_mb=int(needed / 4)
        )
        print(
            f"  {precision:<5} {result.notes['Fit']}: {decibels(result.rgb, whole.rgb):.1f} dB, "
            f"{used:.0f} MB ({used / needed:.2f}x), {spent:.1f} s",
            flush=True,
        )


def main():
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        module = pixserve.load(
            MODELS["AnimeGANv2"][0], runtime="torch", precision="fp32"
        ).network.module
        path = Path(folder, "export.onnx")
        path.write_bytes(exported(module, torch.rand(1, 3, 64, 96), {2: "height", 3: "width"}))
        compare("AnimeGANv2 as ONNX", path, (1415, 1061), "onnxruntime", {"range": "-1..1"})
        for name, size in ("SwinIR", (480, 400)), ("SAFMN", (1001, 750)):
            compare(name, files_of(name, folder)[0], size, "torch", {})


if __name__ == "__main__":
    main()
