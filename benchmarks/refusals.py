"""How soon after its last byte an input past a limit is refused, and the longest /ping meanwhile.

scripts/bench refusals [--engine ray]
"""

import argparse
import gzip
import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

from benchmarks.crowd import probe
from benchmarks.harness import photo_file, post, seconds, served
from pixserve.handlers.host.machine import cpu_name, usable_cores
from tests import bloated
from tests.codec.files import chunk, noise

FORM = {"Content-Type": "multipart/form-data; boundary=x"}
JSON = {"Content-Type": "application/json"}
LARGEST = 10**8
"""Just under the default `max_bytes`, which would refuse a larger file unread."""


def cases():
    """Yields a name, a body and headers. Each file comes just past its limit, and far past it."""
    for make, _, past, _ in bloated.FILES:
        each = (len(make(past + 1)) - len(make(past))) or 1
        most = 2**14 if "tags" in make.__name__ else LARGEST // each
        for count in (past, most):
            yield f"{make.__name__}, {count:,}", make(count), {}
    yield "10,000 scans of a 12 MP JPEG", bloated.jpeg_scans(10_000, noise(3000, 4000, 3) * 0), {}
    yield "form, 1,000,000 parts", bloated.form(10**6), FORM
    yield "form, 9,000 parameters", bloated.form(1, b"A: " + b";" * 9000), FORM
    small, sides = photo_file(8, 8), struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    yield "PNG of 3.6 gigapixels", small[:8] + chunk(b"IHDR", sides) + small[33:], {}
    yield "110 MB file", small + bytes(110 * 10**6), {}
    yield "200 MB body", bytes(200 * 10**6), {}
    yield "gzip of 1 GB", gzip.compress(bytes(10**9), 1), {"Content-Encoding": "gzip"}
    yield (
        "JSON, nested 10,000,000 deep",
        b'{"instances":' + b"[" * 10**7 + b"]" * 10**7 + b"}",
        JSON,
    )
    yield "JSON, 20,000,000 empty lists", b'{"instances":[' + b"[]," * 2 * 10**7 + b"[]]}", JSON
    yield "64 KB of headers", small, {"X-Long": "a" * 2**16}
    tiny_chunks = b"1\r\na\r\n" * 10**7 + b"0\r\n\r\n"
    yield "10,000,000 one-byte chunks", tiny_chunks, {"Transfer-Encoding": "chunked"}


def refusal(port, body, headers):
    connection = HTTPConnection("127.0.0.1", port)
    with suppress(ConnectionError):  # a refusal may come before the body's end
        connection.request("POST", "/invocations", body, headers)
    sent = time.perf_counter()
    reply = connection.getresponse()
    content, waited = reply.read(), time.perf_counter() - sent
    connection.close()
    if reply.status not in (400, 413):
        raise RuntimeError(f"It was not refused: {reply.status} {content[:200]}")
    return waited, json.loads(content)["message"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="torchserve")
    engine, finished = parser.parse_args().engine, []
    print(f"{usable_cores()} cores of {cpu_name()}")
    inputs = list(cases())  # first, since making them would hold up the thread that pings
    with served("upscale-x2", engine) as server, ThreadPoolExecutor(1) as thread:
        port, photo = urlsplit(server.url).port, photo_file(1024, 1024)
        print(f"an ordinary 1 MP photo: {1000 * seconds(lambda: post(server.url, photo)):.0f} ms")
        pings = thread.submit(probe, "GET", f"http://127.0.0.1:{port}/ping", None, lambda: finished)
        try:
            for name, body, headers in inputs:
                waited, message = refusal(port, body, headers)
                print(f"{1000 * waited:5.0f} ms  {name} ({len(body) / 1e6:.1f} MB): {message[:70]}")
        finally:
            finished.append(True)
        print(f"the longest /ping: {max(spent for _, spent in pings.result()):.0f} ms")


if __name__ == "__main__":
    main()
