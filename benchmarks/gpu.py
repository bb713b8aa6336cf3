"""pixserve's GPU kernels beside `torch.compile` and eager torch, both in fp16.

python -m benchmarks.gpu [--only NAME ...] [--warm] [--zoo]

scripts/test-gpu runs this. The weights are seeded, so nothing is fetched. torch's sides have
channels last, cuDNN's benchmark mode, a CUDA graph and pinned buffers. `--warm` only fills the
cache of `torch.compile`. `--zoo` sets the rest of spandrel against eager torch, which takes long.
"""

import argparse
import copy
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

import pixserve
from benchmarks.harness import ROOT, interleaved, seconds
from benchmarks.networks import files_of
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.architectures.compact import Compact
from pixserve.handlers.core.model import Call
from pixserve.handlers.core.traits import RANGES
from pixserve.handlers.host.machine import cpu_name
from pixserve.handlers.images.picture import Picture
from pixserve.handlers.samples import PORTRAIT, sample

DEVICE, SIDE, LARGE, TURNS = "cuda", 512, (3000, 4000), 7
RLFN = ROOT / "examples/rlfn.py"
OUR_OWN = {
    "AnimeGANv2": AnimeGANv2,
    "SRVGGNetCompact": lambda: Compact(64, 16, 2),
    "RLFN": lambda: runpy.run_path(str(RLFN))["RLFN"](),
}
SPANDRELS = {"SPAN": {}, "ESRGAN": {"num_blocks": 23}, "SwinIR": {}}


def seeded(name, folder):
    """The weights' file, and the options that load it."""
    if name in SPANDRELS:
        return files_of(name, folder, **SPANDRELS[name])[0], {}
    torch.manual_seed(0)
    torch.save(OUR_OWN[name]().state_dict(), path := Path(folder, f"{name}.pt"))
    return path, {"model_file": str(RLFN), "range": "0..1"} if name == "RLFN" else {}


def through(model, pixels):
    return model.complete(Call({"image": Picture(pixels)}))["image"]


def in_torch(network, pixels, compiled):
    """Returns a run from host to host, and its graph."""
    mixes = "fp16" in network.traits.unfit_precisions  # then it gets autocast
    dtype = torch.float32 if mixes else torch.float16
    module = copy.deepcopy(network.module).to(dtype, memory_format=torch.channels_last)
    low, high = RANGES[network.traits.range]

    def forward(levels):
        image = levels[None].permute(0, 3, 1, 2).to(dtype) * ((high - low) / 255) + low
        # SwinIR builds its masks on the default device.
        with levels.device, torch.autocast(DEVICE, torch.float16, mixes, cache_enabled=False):
            result = (module(image) - low) * (255 / (high - low))
        return result.clamp(0, 255).round().byte().permute(0, 2, 3, 1).contiguous()

    work, given = torch.compile(forward) if compiled else forward, torch.tensor(pixels)
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        work(levels := given.to(DEVICE))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = work(levels)
    given, taken = given.pin_memory(), result.cpu().pin_memory()

    @torch.inference_mode()
    def run(_=module):
        levels.copy_(given, non_blocking=True)
        graph.replay()
        taken.copy_(result)

    return run, graph


def milliseconds(actions, repeats=5):
    def turn(action):
        action()  # the GPU has been idle
        torch.cuda.synchronize()
        return seconds(lambda: ([action() for _ in range(repeats)], torch.cuda.synchronize()))

    medians = interleaved({name: partial(turn, each) for name, each in actions.items()}, TURNS)
    return {name: 1000 * spent / repeats for name, spent in medians.items()}


def compare(name, model, peers):
    pixels = sample(PORTRAIT, *model.network.traits.fixed_size or (SIDE, SIDE)).copy()
    runs, graphs = {"pixserve": partial(through, model, pixels)}, {}
    notes = [runs["pixserve"]().notes for _ in range(3)][-1]
    if (recordings := model.choice.executable._recordings) and recordings._kept:
        graphs["pixserve"] = list(recordings._kept.values())[-1].graph.replay
    for peer in peers:
        runs[peer], graph = in_torch(model.network, pixels, peer == "torch.compile")
        graphs[peer] = graph.replay
    print(f"{name}, with {notes['Runtime']}")
    for title, actions in ("host to host", runs), ("GPU alone", graphs):
        if ours := (times := milliseconds(actions)).pop("pixserve", None):
            others = (
                f"{peer} {spent:.2f} ms ({spent / ours:.2f}x)" for peer, spent in times.items()
            )
            print(f"  {title:<13} {ours:6.2f} ms; {', '.join(others)}", flush=True)


def other_sizes(model):
    tall = sample(PORTRAIT, 2 * SIDE, SIDE)
    heights = itertools.count(SIDE - SIDE // 8, 4)
    pictures = [tall[: next(heights)].copy() for _ in range(4 * TURNS)]
    spent = statistics.median(seconds(partial(through, model, each)) for each in pictures)
    print(f"  a new size each time: {1000 * spent:.2f} ms")
    large = sample(PORTRAIT, *LARGE).copy()
    for title, budget in ("", model.memory_bytes), (" within 3,000 MB", 3000 * 2**20):
        model.memory_bytes = budget
        torch.cuda.reset_peak_memory_stats()
        spent = statistics.median(seconds(partial(through, model, large)) for _ in range(3))
        peak = torch.cuda.max_memory_allocated() >> 20
        print(f"  12 MP{title}: {1000 * spent:.0f} ms, with a peak of {peak:,} MB", flush=True)


def starts(weights):
    """With default settings, and an empty cache at first."""
    with tempfile.TemporaryDirectory() as cache:
        own = {k: v for k, v in os.environ.items() if k != "TRITON_CACHE_DIR"}
        run = partial(subprocess.run, check=True, env=own | {"PIXSERVE_CACHE": cache})
        load = f"import pixserve; print('   ', pixserve.load({str(weights)!r}).choice)"
        first, second, bare = (
            seconds(partial(run, [sys.executable, "-c", code]))
            for code in (load, load, "import torch")
        )
    print(f"  starts: {first:.1f} s, and then {second:.1f} s; torch's import takes {bare:.1f} s")


def measure(name, folder, arguments):
    if arguments.zoo:
        from tests.architectures.spandrel_zoo import save

        return compare(name, pixserve.load(save(name, Path(folder)), device=DEVICE), ["eager"])
    weights, options = seeded(name, folder)
    load = partial(pixserve.load, weights, device=DEVICE, **options)
    if arguments.warm:
        network = load(runtime="torch", precision="fp32").network
        return in_torch(network, sample(PORTRAIT, SIDE, SIDE), compiled=True)
    compare(name, model := load(runtime="triton"), ["torch.compile", "eager"])
    if name == "AnimeGANv2":
        other_sizes(model)
        starts(weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--zoo", action="store_true")
    arguments, failures = parser.parse_args(), 0
    names = [*OUR_OWN, *SPANDRELS]
    if arguments.zoo:
        from tests.architectures.spandrel_zoo import ARGUMENTS as names
    print(f"{torch.cuda.get_device_name()}, {cpu_name()}, torch {torch.__version__}")
    for name in arguments.only or names:
        if name not in OUR_OWN and not find_spec("spandrel"):
            print(f"{name} is left out, because spandrel is not installed")
            continue
        try:  # time on a GPU is too short to lose the other networks' figures
            with tempfile.TemporaryDirectory() as folder:
                measure(name, folder, arguments)
        except Exception:
            traceback.print_exc()
            failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main() if torch.cuda.is_available() else "This needs a CUDA GPU and torch for CUDA.")
