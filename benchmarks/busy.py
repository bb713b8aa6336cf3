"""How much of the time one worker keeps a network busy, over HTTP.

scripts/bench busy [--engine torchserve|ray] [--clients 8] [--seconds 10]

The network stands in for one on a GPU: it waits 15 ms for each picture, and uses no CPU. The
clients send 512x512 JPEGs and get PNGs. Apart from the runtime, all settings are the defaults.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import pixserve
from benchmarks.harness import photo_file
from pixserve.handlers.host.machine import cpu_name, usable_cores
from tests.support import one_weight_model

_TOP = """
    import time
    TIMES = open({path!r}, "a", buffering=1)
"""
_FORWARD = """
    began = time.monotonic()
    time.sleep(0.015 * len(image))
    print(began, time.monotonic(), file=TIMES)
    return image
"""
_WARM_UP_SECONDS = 2


def keep_sending(port, body, until):
    connection = HTTPConnection("127.0.0.1", port)
    while time.monotonic() < until:
        connection.request("POST", "/invocations", body)
        with connection.getresponse() as reply:
            content = reply.read()
        if reply.status != 200:
            raise RuntimeError(content.decode())
    connection.close()


def measure(engine, clients, seconds):
    """Returns the share of the time that was spent inside the network, and the passes a second."""
    body = photo_file(512, 512, "JPEG")
    with TemporaryDirectory() as folder:
        times = Path(folder, "times")
        weights, code = one_weight_model(Path(folder), _FORWARD, _TOP.format(path=str(times)))
        # Any other runtime would record the network, and leave out the wait.
        options = {"model_file": code, "runtime": "torch", "range": "0..1"}
        with pixserve.serve(weights, port=0, engine=engine, **options) as server:
            start = time.monotonic() + _WARM_UP_SECONDS
            end = start + seconds
            with ThreadPoolExecutor(clients) as threads:
                list(threads.map(lambda _: keep_sending(server.port, body, end), range(clients)))
        passes = [[*map(float, line.split())] for line in times.read_text().splitlines()]
    spent = [min(last, end) - max(first, start) for first, last in passes]
    return sum(each for each in spent if each > 0) / seconds, sum(s > 0 for s in spent) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["torchserve", "ray"])
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}; {arguments.clients} clients")
    for engine in [arguments.engine] if arguments.engine else ["torchserve", "ray"]:
        share, rate = measure(engine, arguments.clients, arguments.seconds)
        print(f"{engine}: busy {share:.1%} of the time, {rate:.1f} pictures a second", flush=True)


if __name__ == "__main__":
    main()
