"""Every other architecture of spandrel: a whole request beside the fastest bare forward pass.

scripts/bench architectures [--only NAME ...]

The networks are the small ones of the tests, with seeded weights. Each gets a picture for which
eager torch needs about a second, so that the request's own cost does not decide the result.
"""

import argparse
import math
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pixserve
from benchmarks.engines import ENGINES, CannotRun, bare_engine
from benchmarks.harness import described, interleaved, photo_file, post, seconds
from benchmarks.networks import SEEDED
from pixserve.handlers.core.machine import cpu_name
from tests.architectures import spandrel_zoo

OURS = "pixserve"
_WARM_UP_SECONDS = 8
"""Long enough for a network whose Python depends on the size to be exported for this one."""


def side_for(path):
    model = pixserve.load(path, runtime="torch", precision="fp32", device="cpu")
    if fixed := model.network.traits.fixed_size:
        return fixed[0]
    photo = photo_file(128, 128)
    spent = min(seconds(lambda: model(photo)) for _ in range(2))
    return min(max(round(2 / math.sqrt(spent)), 2), 8) * 64


def compare(name, folder, rounds):
    path = spandrel_zoo.save(name, folder)
    photo, failed = photo_file(side := side_for(path), side), []
    with ExitStack() as stack:
        server = stack.enter_context(pixserve.serve(path, port=0, device="cpu", tune_seconds=120))
        url, started = server.prediction_url(), time.monotonic()
        runtime = described(server)
        while runtime["runtime"] != "native" and time.monotonic() - started < _WARM_UP_SECONDS:
            post(url, photo)
        post(url, photo)
        sides = {OURS: lambda: seconds(lambda: post(url, photo))}
        for engine in ENGINES:
            try:
                sides[engine] = stack.enter_context(bare_engine(engine, (path, None), photo))[0]
            except CannotRun:
                failed.append(engine)
        medians = interleaved(sides, rounds)
    ours, best = medians.pop(OURS), min(medians, key=medians.get, default=None)
    lead = f"{medians[best] / ours:5.2f}x {best}" if best else "no engine runs it"
    unable = f"; not on {', '.join(failed)}" if best and failed else ""
    chosen = "{runtime} {precision}".format(**runtime)
    print(f"{name:<22} {side:>4} px {ours:6.2f} s  {chosen:<17} {lead}{unable}", flush=True)


def main():
    others = [name for name in spandrel_zoo.ARGUMENTS if name not in {*SEEDED, "Compact"}]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=others, default=others)
    arguments = parser.parse_args()
    print(f"{cpu_name()}; the fastest engine's time over pixserve's, medians of {arguments.rounds}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PIXSERVE_CACHE"] = folder
        for name in arguments.only:
            compare(name, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
