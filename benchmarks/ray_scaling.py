"""Throughput of two one-core replicas on Ray against one, on AnimeGANv2.

Both models are in one server and take turns, so the gateway and the clients cost each the same.

scripts/bench ray_scaling
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pixserve
from benchmarks.harness import MODELS, interleaved, photo_file, post, seconds
from pixserve.handlers.host.machine import cpu_name, usable_cores

REPLICAS = {"one": 1, "two": 2}
CLIENTS = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--requests", type=int, default=16, help="in each turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runtime", default="native", help="the same for both sides")
    arguments = parser.parse_args()
    body = photo_file(arguments.side, arguments.side, "JPEG")
    settings = {"threads": 1, "runtime": arguments.runtime, "precision": "fp32"}

    with TemporaryDirectory() as folder, ThreadPoolExecutor(CLIENTS) as clients:
        weights = MODELS["AnimeGANv2"][0]
        models = {
            name: pixserve.build(weights, Path(folder, f"{name}.mar"), workers=count, **settings)
            for name, count in REPLICAS.items()
        }
        with pixserve.serve(models, engine="ray", port=0) as server:

            def turn(name):
                send = partial(post, server.prediction_url(name))
                return seconds(lambda: list(clients.map(send, [body] * arguments.requests)))

            sides = {name: partial(turn, name) for name in REPLICAS}
            interleaved(sides, 1)
            times = interleaved(sides, arguments.rounds)
    print(
        f"AnimeGANv2, {arguments.side}x{arguments.side}, on {usable_cores()} cores of {cpu_name()}"
    )
    for name, spent in times.items():
        print(f"{name}: {arguments.requests / spent:.2f} images a second")
    print(f"two / one: {times['one'] / times['two']:.2f}x")


if __name__ == "__main__":
    main()
