"""This checkout's time for a request against an earlier commit's, both served at once.

scripts/bench release --commit COMMIT [--engine ray] [--only NAME ...]

The cases are a tiny picture, and each network of `scripts/bench speed` at its first size.
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import ROOT, checkout, interleaved, photo_file, served, turn
from benchmarks.networks import SIZES, files_of
from pixserve.handlers.host.machine import cpu_name, usable_cores

# A photo's size, the numbers of clients, and the requests in a turn.
CASES = {"upscale-x2": ((32, 32), (1, 16), 320)}
CASES |= {name: (sizes[0], (1,), 1) for name, sizes in SIZES.items()}


def compare(name, trees, arguments, folder):
    (size, counts, requests), engine = CASES[name], arguments.engine
    weights, code = files_of(name, folder) if name in SIZES else (name, None)
    with ExitStack() as stack:
        urls = [stack.enter_context(served(weights, engine, t, code=code)).url for t in trees]
        for clients in counts:
            sides = {
                url: partial(turn, url, clients, requests, body=photo_file(*size)) for url in urls
            }
            interleaved(sides, 3)  # until Java has compiled its code
            then, now = interleaved(sides, arguments.rounds).values()
            print(
                f"{name} at {size[0]}x{size[1]}, {clients} at a time: "
                f"{1000 * then:.2f} ms then, {1000 * now:.2f} ms now, {now / then:.3f}x",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", required=True)
    parser.add_argument("--engine", default="torchserve")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}; medians of {arguments.rounds} turns")
    with checkout(arguments.commit) as earlier, tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            compare(name, (earlier, ROOT), arguments, folder)


if __name__ == "__main__":
    main()
