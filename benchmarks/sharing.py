"""Small images a second for one process alone, and for each of two that share the machine.

scripts/bench sharing [--commit COMMIT]
"""

import argparse
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.harness import ROOT, checkout
from pixserve.handlers.host.machine import cpu_name, usable_cores

# It works for three seconds after each line that it reads, and prints its rate.
PROGRAM = """
import sys, time, pixserve
from PIL import Image
model, image = pixserve.load("upscale-x2", runtime="native"), Image.new("RGB", (32, 32))
for line in sys.stdin:
    started, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < 3:
        model(image)
        count += 1
    print(count / spent, flush=True)
"""


def start(tree):
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def rate(processes):
    for process in processes:
        print(file=process.stdin, flush=True)
    return statistics.mean(float(process.stdout.readline()) for process in processes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="also measure this commit")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}; medians of {arguments.rounds} turns")
    with ExitStack() as stack:
        trees = {"this checkout": ROOT}
        if arguments.commit:
            trees[arguments.commit] = stack.enter_context(checkout(arguments.commit))
        pairs = {k: [stack.enter_context(start(tree)) for _ in "ab"] for k, tree in trees.items()}
        rates = {(name, count): [] for name in pairs for count in (2, 1)}
        for _ in range(arguments.rounds + 1):
            for (name, count), found in rates.items():
                found.append(rate(pairs[name][:count]))
    for name in pairs:
        alone, shared = (statistics.median(rates[name, count][1:]) for count in (1, 2))
        print(f"{name}: {alone:.0f} a second alone, {shared:.0f} each, {shared / alone:.2f}x")


if __name__ == "__main__":
    main()
