"""This checkout's time for a request against an earlier commit's, both served at once.

scripts/bench release --commit COMMIT [--engine ray]
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import MODELS, ROOT, checkout, interleaved, photo_file, served, turn
from pixserve.handlers.core.machine import cpu_name, usable_cores

# A model, the side of its photo, the numbers of clients, and the requests in a turn.
CASES = [("upscale-x2", 32, (1, 16), 320), (MODELS["AnimeGANv2"][0], 512, (1,), 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", required=True)
    parser.add_argument("--engine", default="torchserve")
    parser.add_argument("--rounds", type=int, default=41)
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}; medians of {arguments.rounds} turns")
    with checkout(arguments.commit) as earlier:
        for model, side, counts, requests in CASES:
            with ExitStack() as stack:
                trees = (earlier, ROOT)
                urls = [stack.enter_context(served(model, arguments.engine, t)).url for t in trees]
                for clients in counts:
                    body = photo_file(side, side)
                    sides = {url: partial(turn, url, clients, requests, body=body) for url in urls}
                    interleaved(sides, 3)  # until Java has compiled its code
                    then, now = interleaved(sides, arguments.rounds).values()
                    print(
                        f"{Path(model).stem} at {side}x{side}, {clients} at a time: "
                        f"{1000 * then:.2f} ms then, {1000 * now:.2f} ms now, {now / then:.3f}x",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
