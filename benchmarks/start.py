"""The time to load a model with an empty cache, and with a full one.

The third figure is for an empty cache, and lasts until a photo of 1 MP has its answer.

scripts/bench start [--commit COMMIT] [--rounds 3] [--cold-only]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import pixserve
from benchmarks.engines import exported
from benchmarks.harness import MODELS, ROOT, checkout, interleaved, photo_file, seconds
from benchmarks.networks import SEEDED, files_of
from pixserve.handlers.host.machine import cpu_name

AS_ONNX = "AnimeGANv2 as ONNX"


def files_for(model, folder):
    if model != AS_ONNX:
        return files_of(model, folder)
    module = pixserve.load(
        MODELS["AnimeGANv2"][0], runtime="torch", precision="fp32"
    ).network.module
    path = Path(folder, "export.onnx")
    path.write_bytes(exported(module, torch.rand(1, 3, 64, 96), {2: "height", 3: "width"}))
    return path, None


def compare(model, trees, rounds, folder, is_cold_only):
    weights, code = files_for(model, folder)
    given = {"range": "-1..1"} if model == AS_ONNX else {"model_file": code and str(code)}
    caches, photo = {}, Path(folder, "photo.png")
    photo.write_bytes(photo_file(1152, 864))

    def start(tree, is_cold, then):
        caches[tree] = tempfile.mkdtemp(dir=folder) if is_cold else caches[tree]
        environment = os.environ | {"PYTHONPATH": str(tree), "PIXSERVE_CACHE": caches[tree]}
        environment["TMPDIR"] = folder
        # Python takes half a second to end after importing torch, which is no part of a start.
        program = f"import os, pixserve; pixserve.load({str(weights)!r}, **{given}){then}"
        words = [sys.executable, "-c", f"{program}; os._exit(0)"]
        options = {"cwd": tree, "env": environment, "check": True, "capture_output": True}
        return seconds(lambda: subprocess.run(words, **options))

    cases = [("cold", True, ""), ("cached", False, ""), ("with a photo", True, f"({str(photo)!r})")]
    figures = []
    for label, is_cold, then in cases[:1] if is_cold_only else cases:
        sides = {tree: partial(start, tree, is_cold, then) for tree in trees}
        times = interleaved(sides, rounds).values()
        figures.append(f"{label} " + " to ".join(f"{each:5.1f} s" for each in times))
    print(f"{model:<20} {'; '.join(figures)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="also measure this commit, whose times come first")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold-only", action="store_true", help="give only the first figure")
    everything = [*MODELS, *SEEDED, AS_ONNX]
    parser.add_argument("--models", nargs="+", choices=everything, default=[*MODELS, AS_ONNX])
    arguments = parser.parse_args()
    print(f"{cpu_name()}; medians of {arguments.rounds}")
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        trees = [stack.enter_context(checkout(arguments.commit))] if arguments.commit else []
        trees.append(ROOT)
        # As installing does, so that no start has to compile the kernels or Python's files.
        for tree in trees:
            kernels = next(Path(tree, "handlers").rglob("kernels.h")).parent
            module = "build" if (kernels / "build.py").exists() else "compiler"
            build = f"import {module} as c; c.compile_library(c.FOLDER / c.LIBRARY_NAME)"
            subprocess.run([sys.executable, "-c", build], cwd=kernels, check=True)
            subprocess.run(
                [sys.executable, "-m", "compileall", "-q", f"{tree}/handlers"], check=True
            )
        for model in arguments.models:
            compare(model, trees, arguments.rounds, folder, arguments.cold_only)


if __name__ == "__main__":
    main()
