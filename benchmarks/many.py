"""Many models in one server: their memory, the time of a load, and how they share the cores.

scripts/bench many [memory] [cores] [--engine ray] [--models 30] [--weights FILE]

Memory is the proportional set size of all the server's processes, which counts shared pages once.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import yaml

from benchmarks.harness import MODELS, interleaved, photo_file, post, seconds
from pixserve.handlers.host.machine import cpu_name, usable_cores
from tests.servers import serve_command

LOADED = 6


@contextmanager
def serving(count, arguments, **settings):
    models = {f"m{n}": {"model": arguments.weights, **settings} for n in range(count)}
    with TemporaryDirectory() as folder:
        file = Path(folder, "server.yaml")
        file.write_text(yaml.safe_dump({"engine": arguments.engine, "models": models}))
        with serve_command(file, "--log-file", Path(folder, "log")) as server:
            server.urls = [f"{server.url}/predictions/{name}" for name in models]
            yield server


def mebibytes(server):
    total, top = 0, psutil.Process(server.pid)
    for process in top, *top.children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def steady_mebibytes(server):
    """The least of a few looks, because the collector of metrics comes and goes."""
    return min(time.sleep(0.5) or mebibytes(server) for _ in range(4))


def memory(arguments):
    began, body = time.perf_counter(), photo_file(128, 128)
    with serving(arguments.models, arguments, idle_seconds=3600) as server:
        print(f"{arguments.models} models start in {time.perf_counter() - began:.0f} s")
        print(f"idle: {(idle := steady_mebibytes(server)):.0f} MiB")
        first = [seconds(partial(post, url, body)) for url in server.urls[:LOADED]]
        print(f"first request: median {statistics.median(first):.2f} s, most {max(first):.2f} s")
        each = (steady_mebibytes(server) - idle) / LOADED * 2**20 / 1e6
        print(f"with {LOADED} loaded, each adds {each:.0f} MB, with its weights and work")


def cores(arguments):
    body, share = photo_file(512, 512), max(1, usable_cores() // LOADED)

    def one_busy(server):
        return seconds(lambda: [post(server.urls[0], body) for _ in range(4)]) / 4

    def all_busy(server):
        with ThreadPoolExecutor(LOADED) as clients:
            work = clients.map(lambda url: [post(url, body) for _ in range(3)], server.urls)
            return seconds(lambda: list(work)) / (3 * LOADED)

    with ExitStack() as stack:
        alone, six = (stack.enter_context(serving(n, arguments)) for n in (1, LOADED))
        divided = stack.enter_context(serving(LOADED, arguments, threads=share))
        sides = {
            "one model alone": partial(one_busy, alone),
            "one busy model among six": partial(one_busy, six),
            f"the same with threads={share}": partial(one_busy, divided),
            "six busy models": partial(all_busy, six),
            f"six busy models with threads={share}": partial(all_busy, divided),
        }
        times = interleaved(sides, arguments.rounds)
    for label, each in times.items():
        print(f"{label}: {1000 * each:.1f} ms a request, {each / times['one model alone']:.2f}x")


def main():
    parts = {"memory": memory, "cores": cores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="memory, cores, or by default both")
    parser.add_argument("--engine", choices=["torchserve", "ray"], default="torchserve")
    parser.add_argument("--models", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--weights", default=str(MODELS["SRVGGNetCompact"][0]))
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}; {Path(arguments.weights).name}")
    for name in arguments.parts or parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
