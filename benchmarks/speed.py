"""pixserve's whole HTTP request beside bare engines and a hand-written handler, in one run.

scripts/bench speed [--rounds 7] [--plot docs/images/speed.png]
"""

import argparse
import ctypes
import io
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import pixserve
from benchmarks.engines import ENGINES, THREADS, CannotRun, bare_engine, exported
from benchmarks.harness import (
    described,
    interleaved,
    peak_megabytes,
    photo_file,
    post,
    seconds,
    stock_torchserve,
)
from benchmarks.networks import SIZES, files_of
from pixserve.handlers.host.machine import cpu_name
from pixserve.handlers.host.memory import release_freed_memory
from pixserve.handlers.targets.cpu.library import Library, load_library
from pixserve.handlers.tuning.fidelity import Measurement
from tests.support import by_hand, decibels

OURS, BY_HAND = "pixserve", "hand-written handler"
HANDLER = Path(__file__).with_name("handwritten_handler.py")


def peak_gigaflops():
    """It shows how much of the CPU the machine's neighbours leave."""
    peak = Library(load_library()).function("peak")
    peak.restype = ctypes.c_double

    def one_core(_):
        return peak(ctypes.c_int64(10**8), (ctypes.c_float * 3)())

    rates = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(3):
            started = time.perf_counter()
            rates.append(sum(pool.map(one_core, range(THREADS))) / (time.perf_counter() - started))
    return max(rates) / 1e9


def compare(model, files, size, url, network, settings, rounds):
    photo = photo_file(*size)
    low, high = map(float, network.traits.range.split(".."))
    fidelity = decibels(
        post(url, photo),
        by_hand(network.module, np.asarray(Image.open(io.BytesIO(photo))), low, high),
    )
    sides, notes = (
        {OURS: lambda: seconds(lambda: post(url, photo))},
        {OURS: f"whole request, {fidelity:.0f} dB"},
    )
    release_freed_memory()  # the reference run's gigabytes
    names = [*ENGINES, *[BY_HAND] * (model == "AnimeGANv2")]
    # At 1280×720 ncnn takes 15 GB, so there it takes its turns with pixserve alone.
    crowded = size[0] * size[1] > 500_000
    groups = [[name for name in names if name != "ncnn"], ["ncnn"]] if crowded else [names]
    medians, failures = {}, {}
    for group in groups:
        with ExitStack() as stack:
            sides = {OURS: sides[OURS]}
            for name in group:
                if name == BY_HAND:
                    stock = stack.enter_context(stock_torchserve(HANDLER, files[0]))
                    post(stock, photo)
                    sides[name] = lambda stock=stock: seconds(lambda: post(stock, photo))
                    notes[name] = "whole request"
                    continue
                bare = bare_engine(name, files, photo, settings.get(name))
                try:
                    sides[name], settings[name], faithful = stack.enter_context(bare)
                except CannotRun as reason:
                    failures[name] = reason
                    continue
                notes[name] = f"forward pass, {faithful:.0f} dB, {settings[name]}"
            timed = interleaved(sides, rounds)
        # Each ratio is to pixserve's time in the same turns.
        ours = medians.get(OURS, timed[OURS])
        medians |= {name: spent * ours / timed[OURS] for name, spent in timed.items()}

    print(f"\n{model} at {size[0]}x{size[1]}")
    for name, spent in medians.items():
        print(f"  {name:<21} {spent:6.3f} s {spent / medians[OURS]:6.2f}x  {notes[name]}")
    for name, reason in failures.items():
        print(f"  {name:<21} cannot run it: {reason}")
    best = min(medians[name] for name in ENGINES if name in medians)
    print(f"  lead over the fastest engine: {best / medians[OURS]:.2f}x", flush=True)
    return medians


def throughput(url, rounds):
    photo, requests = photo_file(512, 512), 8

    def with_clients(count):
        with ThreadPoolExecutor(count) as clients:
            return seconds(lambda: list(clients.map(post, [url] * requests, [photo] * requests)))

    medians = interleaved({n: lambda n=n: with_clients(n) for n in (1, 4)}, rounds)
    one, four = (requests / medians[n] for n in (1, 4))
    print(f"  images a second: {one:.2f} with 1 client, {four:.2f} with 4: {four / one:.2f}x")


def as_onnx(url, network, rounds, folder):
    """The same weights as an ONNX file, on a second server."""
    path, photo = Path(folder, "export.onnx"), photo_file(512, 512)
    free = {2: "height", 3: "width"}
    path.write_bytes(exported(network.module.inner, torch.rand(1, 3, 64, 96), free))
    with pixserve.serve(path, port=0, device="cpu", range=network.traits.range) as server:
        urls = {".pt": url, "ONNX": server.prediction_url()}
        fidelity = decibels(*(post(each, photo) for each in urls.values()))
        sides = {k: lambda v=v: seconds(lambda: post(v, photo)) for k, v in urls.items()}
        medians = interleaved(sides, rounds)
    print(f"  as an ONNX file: {medians['ONNX'] / medians['.pt']:.2f}x the time, {fidelity:.0f} dB")


def measure(model, rounds, folder):
    weights, code = files = files_of(model, folder)
    options, starts = {"model_file": code, "device": "cpu"}, []
    network = pixserve.load(weights, runtime="torch", precision="fp32", **options).network
    starts.append(seconds(lambda: pixserve.serve(weights, port=0, **options).stop()))
    started = time.perf_counter()
    with pixserve.serve(weights, port=0, **options) as server:
        starts.append(time.perf_counter() - started)
        url, settings, results = server.prediction_url(), {}, {}
        for size in SIZES[model]:
            label = f"{model}\n{size[0]}×{size[1]}"
            results[label] = compare(model, files, size, url, network, settings, rounds)
            print(
                "  peak memory: worker {:.0f} MB, frontend and gateway {:.0f} MB".format(
                    *peak_megabytes(server.pid)
                )
            )
        print(f"\n{model}\n  start-up: {starts[0]:.1f} s cold, {starts[1]:.1f} s cached")
        facts = described(server)
        timed = (Measurement(**trial) for trial in facts["trials"] if "milliseconds" in trial)
        print("  runs with {runtime} {precision}, of".format(**facts), "; ".join(map(str, timed)))
        if model == "AnimeGANv2":
            throughput(url, rounds)
            as_onnx(url, network, rounds, folder)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--plot", help="where to write a chart")
    arguments = parser.parse_args()
    peak, results = peak_gigaflops(), {}
    print(
        f"{cpu_name()}, {THREADS} threads, measured peak {peak:.0f} GFLOP/s; "
        f"medians of {arguments.rounds}"
    )
    print(
        f"torch {torch.__version__},",
        ", ".join(f"{p} {version(p)}" for p in ("onnxruntime", "openvino", "ncnn")),
    )
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PIXSERVE_CACHE"] = cache
        for model in arguments.models:
            results |= measure(model, arguments.rounds, cache)
    if arguments.plot:
        from benchmarks.plot import draw

        draw(results, OURS, f"{cpu_name()}, {THREADS} cores", arguments.plot)


if __name__ == "__main__":
    main()
