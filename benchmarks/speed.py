"""pixserve's whole HTTP request beside bare engines and a hand-written handler, in one run.

scripts/bench speed [--rounds 7] [--plot docs/speed.png]
"""

import argparse
import ctypes
import io
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import urllib3
from PIL import Image

import pixserve
from benchmarks.engines import CPU, ENGINES, THREADS, bare_engine
from benchmarks.harness import MODELS, interleaved, peak_megabytes, photo_file, post, seconds
from pixserve.handlers.core.machine import cpu_name
from pixserve.handlers.core.memory import release_freed_memory
from pixserve.handlers.graph.capture import capture
from pixserve.handlers.native.library import Kernels, load_library
from pixserve.handlers.native.methods import tiling_for
from tests.servers import plain_torchserve
from tests.support import by_hand, decibels

SIZES = {
    "AnimeGANv2": [(512, 512), (600, 400), (1280, 720)],
    "SRVGGNetCompact": [(512, 512)],
    "RLFN": [(512, 512)],
}
OURS, BY_HAND = "pixserve", "hand-written handler"


@contextmanager
def handwritten_server():
    """Stock TorchServe with one worker, which gives a single client its best latency."""
    with tempfile.TemporaryDirectory() as store:
        folder = Path(store, "stock")
        (folder / "MAR-INF").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("handwritten_handler.py"), folder / "handler.py")
        shutil.copy(MODELS["AnimeGANv2"][0], folder / "model.pt")
        model = {
            "modelName": "stock",
            "modelVersion": "1",
            "handler": "handler.py",
            "serializedFile": "model.pt",
        }
        (folder / "MAR-INF/MANIFEST.json").write_text(
            json.dumps({"runtime": "python", "model": model})
        )
        config = "disable_token_authorization=true\ndefault_workers_per_model=1"
        with plain_torchserve(store, "stock=stock", config) as server:
            yield f"{server.url}/predictions/stock"


def peak_gigaflops():
    peak = Kernels(load_library(), THREADS).function("peak")
    peak.restype = ctypes.c_double

    def one_core(_):
        return peak(ctypes.c_int64(10**8), (ctypes.c_float * 3)())

    rates = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(3):
            started = time.perf_counter()
            rates.append(sum(pool.map(one_core, range(THREADS))) / (time.perf_counter() - started))
    return max(rates) / 1e9


def gigaflops(network, width, height):
    """What direct convolution needs, and what is left of that in Winograd's products."""
    direct = products = 0
    for conv in (
        p for p in capture(network.module, height, width, CPU).feature_maps if hasattr(p, "weight")
    ):
        work, tiling = (
            2 * conv.weight.numel() * conv.shape[1] * conv.shape[2] / 1e9,
            tiling_for(conv),
        )
        direct += work
        products += work * (tiling.points / tiling.tile / conv.reach) ** 2 if tiling else work
    return direct, products


def compare(model, size, url, network, settings, rounds, peak):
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
    medians = {}
    for group in groups:
        with ExitStack() as stack:
            sides = {OURS: sides[OURS]}
            for name in group:
                if name == BY_HAND:
                    stock = stack.enter_context(handwritten_server())
                    post(stock, photo)
                    sides[name] = lambda stock=stock: seconds(lambda: post(stock, photo))
                    notes[name] = "whole request"
                    continue
                bare = bare_engine(name, model, photo, settings.get(name))
                sides[name], settings[name], faithful = stack.enter_context(bare)
                notes[name] = f"forward pass, {faithful:.0f} dB, {settings[name]}"
            timed = interleaved(sides, rounds)
        # Each ratio is to pixserve's time in the same turns.
        ours = medians.get(OURS, timed[OURS])
        medians |= {name: spent * ours / timed[OURS] for name, spent in timed.items()}

    print(f"\n{model} at {size[0]}x{size[1]}")
    for name, spent in medians.items():
        print(f"  {name:<21} {spent:6.2f} s {spent / medians[OURS]:6.2f}x  {notes[name]}")
    direct, products = (work / medians[OURS] / peak for work in gigaflops(network, *size))
    print(
        f"  share of peak: {products:.0%} in products; "
        f"{direct:.0%} if counted as direct convolution",
        flush=True,
    )
    return medians


def throughput(url, rounds):
    photo, requests = photo_file(512, 512), 8

    def with_clients(count):
        with ThreadPoolExecutor(count) as clients:
            return seconds(lambda: list(clients.map(post, [url] * requests, [photo] * requests)))

    medians = interleaved({n: lambda n=n: with_clients(n) for n in (1, 4)}, rounds)
    one, four = (requests / medians[n] for n in (1, 4))
    print(f"  images a second: {one:.2f} with 1 client, {four:.2f} with 4: {four / one:.2f}x")


def measure(model, rounds, peak):
    weights, code = MODELS[model]
    options, starts = {"model_file": code, "device": "cpu"}, []
    network = pixserve.load(weights, runtime="torch", precision="fp32", **options).network
    starts.append(seconds(lambda: pixserve.serve(weights, port=0, **options).stop()))
    started = time.perf_counter()
    with pixserve.serve(weights, port=0, **options) as server:
        starts.append(time.perf_counter() - started)
        url, settings, results = server.prediction_url(), {}, {}
        for size in SIZES[model]:
            label = f"{model}\n{size[0]}×{size[1]}"
            results[label] = compare(model, size, url, network, settings, rounds, peak)
            print(
                "  peak memory: worker {:.0f} MB, frontend and gateway {:.0f} MB".format(
                    *peak_megabytes(server.pid)
                )
            )
        print(f"\n{model}\n  start-up: {starts[0]:.1f} s cold, {starts[1]:.1f} s cached")
        described = f"{server.management_url}/models/{server.names[0]}?customized=true"
        facts = urllib3.request("GET", described).json()[0]["customizedMetadata"]
        print("  runs with {runtime} {precision}, of {trials}".format(**facts))
        if model == "AnimeGANv2":
            throughput(url, rounds)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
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
            results |= measure(model, arguments.rounds, peak)
    if arguments.plot:
        from benchmarks.plot import draw

        draw(results, OURS, f"{cpu_name()}, {THREADS} cores", arguments.plot)


if __name__ == "__main__":
    main()
