"""What the host spends round a network that costs it nothing, as one on a GPU does.

scripts/bench host [--engine torchserve|ray] [--commit COMMIT] [--only bodies|requests]

`bodies` gives the rate at which 2048x2048 replies in npy reach 4 clients, beside a bare uvicorn.
`requests` gives each process's CPU time for a 512x512 JPEG from 16 clients, with a GPU's defaults.
Its replies are npy too, because a GPU encodes its own pictures.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil

from benchmarks.harness import ROOT, checkout, interleaved, photo_file, served
from pixserve.handlers.core.settings import GPU_BATCH
from pixserve.handlers.host.machine import cpu_name, usable_cores
from tests.support import one_weight_model

_PHOTO = photo_file(512, 512, "JPEG")
_LARGE_BYTES = 3 * 2048**2
_BARE = f"""
import os, sys, uvicorn
body = os.urandom({_LARGE_BYTES})
async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-length", b"%d" % len(body))]
    await send(dict(type="http.response.start", status=200, headers=headers))
    await send(dict(type="http.response.body", body=body))
uvicorn.run(app, fd=int(sys.argv[1]), lifespan="off", log_level="warning")
"""
_FLOATS = "PICTURE = torch.rand(1, 3, 2048, 2048)"
_AT_ONCE = "return PICTURE[..., : 4 * image.shape[2], : 4 * image.shape[3]]"


def rate(url, clients, least_bytes, seconds=1.0):
    """Returns the replies a second. Each client reads into one buffer, so it copies nothing."""

    def keep_asking(_):
        connection, buffer, count = HTTPConnection(urlsplit(url).netloc), bytearray(2**24), 0
        while time.monotonic() < began + seconds:
            connection.request("POST", "/invocations?format=npy", _PHOTO)
            if (size := connection.getresponse().readinto(buffer)) < least_bytes:
                raise RuntimeError(buffer[:size][:1000])
            count += 1
        connection.close()
        return count

    began = time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(keep_asking, range(clients))) / (time.monotonic() - began)


def stand_in(engine, tree, milliseconds, scale, *flags):
    os.environ.update(STAND_IN_MS=str(milliseconds), STAND_IN_SCALE=str(scale))
    handler = "--handler", Path(__file__).with_name("stand_in.py"), "--set", "precision=fp32"
    return served("upscale-x2", engine, tree, "torch", flags=[*handler, *flags])


@contextmanager
def bare_uvicorn():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        words = [sys.executable, "-c", _BARE, str(listening.fileno())]
        with subprocess.Popen(words, pass_fds=[listening.fileno()]) as server:
            try:
                yield f"http://127.0.0.1:{listening.getsockname()[1]}"
            finally:
                server.terminate()


def bodies(engine, tree):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        weights, code = one_weight_model(folder, _AT_ONCE, _FLOATS)
        floats = served(weights, engine, tree, "auto", code, ["--set", "range=0..1"])
        urls = {
            "levels from a device": stack.enter_context(stand_in(engine, tree, 0, 4)).url,
            "floats on the CPU": stack.enter_context(floats).url,
            "bare uvicorn": stack.enter_context(bare_uvicorn()),
        }
        sides = {name: partial(rate, url, 4, _LARGE_BYTES) for name, url in urls.items()}
        rates = interleaved(sides, 5).items()
    print(f"{engine}:", ", ".join(f"{k} {v * _LARGE_BYTES / 1e9:.2f} GB/s" for k, v in rates))


def cpu_seconds(server):
    command = psutil.Process(server.pid)
    gateway, *others = command.children(recursive=True)
    spent = Counter(gateway=sum(gateway.cpu_times()[:2]), log=sum(command.cpu_times()[:2]))
    for process in others:
        is_worker = any(w in " ".join(process.cmdline()) for w in ("service_worker", "Replica"))
        spent["workers" if is_worker else "engine"] += sum(process.cpu_times()[:2])
    return spent


def requests(engine, tree, seconds=4):
    for milliseconds, workers in (1, 1), (2.5, 1), (2.5, 2):
        flags = "--set", f"batch_size={GPU_BATCH}", "--workers", str(workers)
        with stand_in(engine, tree, milliseconds, 1, *flags) as server:
            rate(server.url, 16, 3 * 512**2)
            before, answered = cpu_seconds(server), rate(server.url, 16, 3 * 512**2, seconds)
            spent = (cpu_seconds(server) - before).items()
        print(
            f"{engine}, {workers} on a device that takes {milliseconds} ms: {answered:.0f} a "
            f"second, busy {answered * milliseconds / 1000:.0%}; µs for each:",
            ", ".join(f"{name} {1e6 * total / answered / seconds:.0f}" for name, total in spent),
        )


def main():
    parser, parts = argparse.ArgumentParser(description=__doc__), (bodies, requests)
    parser.add_argument("--engine", choices=["torchserve", "ray"])
    parser.add_argument("--commit", help="serve this commit, and not the checkout")
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}, which the clients share")
    with ExitStack() as stack:
        tree = stack.enter_context(checkout(arguments.commit)) if arguments.commit else ROOT
        for part in (part for part in parts if arguments.only in (None, part.__name__)):
            for engine in [arguments.engine] if arguments.engine else ["torchserve", "ray"]:
                part(engine, tree)


if __name__ == "__main__":
    main()
