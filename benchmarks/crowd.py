"""What a crowd of heavy, stalled or deaf clients does to /ping, to small requests and to memory.

scripts/bench crowd [--engine ray] [--commit COMMIT]

Run it under a memory cap, for example with `systemd-run --user --scope -p MemoryMax=4G` in front.
"""

import argparse
import asyncio
import io
import multiprocessing
import socket
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import urllib3
from PIL import Image

from benchmarks.harness import ROOT, checkout, photo_file, served
from pixserve.handlers.host.machine import cpu_name, host_memory, usable_cores

CLIENTS, LEAST_SECONDS = 100, 15


def noise(side, format):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


async def client(port, query, body, unsent, connections):
    """Sends all but `unsent` bytes, and reads no more of the reply than its status."""
    loop, head = asyncio.get_running_loop(), f"Host: x\r\nContent-Length: {len(body)}\r\n\r\n"
    connections.append(connection := socket.socket())
    connection.setblocking(False)
    try:
        await loop.sock_connect(connection, ("127.0.0.1", port))
        await loop.sock_sendall(connection, f"POST /invocations{query} HTTP/1.1\r\n{head}".encode())
        with suppress(ConnectionError):  # a refusal may come before the body's end
            await loop.sock_sendall(connection, memoryview(body)[: len(body) - unsent])
        status = await asyncio.wait_for(loop.sock_recv(connection, 12), 30 if unsent else 600)
    except (TimeoutError, ConnectionError) as error:
        return type(error).__name__
    return status[-3:].decode() or "closed"


def crowd(port, kinds):
    """Counts the statuses that each kind of client got. It runs in a process of its own."""
    large = noise(3652, "BMP")  # 40 MB
    requests = {
        "uploads": [("?max_side=256", large, 0)],
        "stalled": [("", large, unsent) for unsent in (1, len(large) // 2, len(large))],
        "unread": [("", noise(1024, "PNG"), 0)],  # its reply has 12 MB
    }

    async def everyone():
        connections = []
        clients = [
            client(port, *requests[kind][n % len(requests[kind])], connections)
            for n in range(CLIENTS)
            for kind in kinds
        ]
        _, *statuses = await asyncio.gather(asyncio.sleep(LEAST_SECONDS), *clients)
        await asyncio.sleep(3)  # with every reply still unread
        for connection in connections:
            connection.close()
        return {kind: dict(Counter(statuses[n :: len(kinds)])) for n, kind in enumerate(kinds)}

    return asyncio.run(everyone())


def probe(method, url, body, is_over):
    """Returns the status and the milliseconds of each request, each on a new connection."""
    found = []
    while not is_over():
        started = time.perf_counter()
        with urllib3.PoolManager(retries=False) as pool:
            status = pool.request(method, url, body=body).status
        found.append((status, 1000 * (time.perf_counter() - started)))
        time.sleep(0.05)
    return found


def peak_memory(server, is_over):
    """The most anonymous memory that the server's processes held together, in MB."""
    peak = 0
    while not is_over():
        total = 0
        for process in [server, *server.children(recursive=True)]:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += int(status.partition("RssAnon:")[2].split()[0])
        peak = max(peak, total * 1024 / 1e6)
        time.sleep(0.5)
    return peak


def summary(probes):
    statuses, times = zip(*probes, strict=True)
    return (
        f"{dict(Counter(statuses))}, median {statistics.median(times):.0f} ms, "
        f"worst {max(times):.0f} ms"
    )


def main():
    everything = ["uploads", "stalled", "unread"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="torchserve")
    parser.add_argument("--commit", help="serve this commit, and not the checkout")
    parser.add_argument("--only", nargs="+", choices=everything, help="run one crowd, of these")
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}, {host_memory() / 2**30:.1f} GiB")
    crowds = [arguments.only] if arguments.only else [[], *zip(everything), everything]
    with (
        checkout(arguments.commit) if arguments.commit else nullcontext(ROOT) as tree,
        multiprocessing.Pool(1) as other,
        served("upscale-x2", arguments.engine, tree) as server,
        ThreadPoolExecutor(3) as threads,
    ):
        port, small = urlsplit(server.url).port, photo_file(32, 32)
        for kinds in crowds:
            running = other.apply_async(crowd, (port, kinds))
            ping_url = f"http://127.0.0.1:{port}/ping"
            pings = threads.submit(probe, "GET", ping_url, None, running.ready)
            smalls = threads.submit(probe, "POST", server.url, small, running.ready)
            memory = threads.submit(peak_memory, psutil.Process(server.pid), running.ready)
            print(f"crowd: {running.get() or 'none'}")
            print(f"  /ping: {summary(pings.result())}")
            print(f"  small requests: {summary(smalls.result())}")
            print(f"  the server's memory: {memory.result():.0f} MB at most", flush=True)


if __name__ == "__main__":
    main()
