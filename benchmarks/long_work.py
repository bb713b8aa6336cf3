"""With one worker: how long a thumbnail waits behind long work, and how soon that work stops.

scripts/bench long_work [--engine torchserve|ray]
"""

import argparse
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from benchmarks.harness import MODELS, photo_file, post, seconds, served
from benchmarks.video import FILM, client_of, film, frames_of
from pixserve.handlers.host.machine import cpu_name, usable_cores

THUMBNAIL = photo_file(72, 72)
ONLY_FOR_A_FREE_WORKER = THUMBNAIL + bytes(5 * 2**20)
"""Long work pauses for no body of this size."""
SHARES = (0.02, 0.2, 0.5, 0.8, 0.95)
"""Of its time alone, after which the work is given up."""


def waits_during(url, work, pause):
    """Returns the seconds of the work, and those of each thumbnail that was sent meanwhile."""
    with ThreadPoolExecutor(1) as thread:
        running, waits = thread.submit(seconds, work), []
        while not running.done():
            time.sleep(pause)
            waits.append(seconds(lambda: post(url, THUMBNAIL)))
        return running.result(), waits


def abandon(url, body, after):
    place = urlsplit(url)
    with socket.create_connection((place.hostname, place.port)) as link:
        head = f"POST {place.path} HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(body)}\r\n\r\n"
        link.sendall(head.encode() + body)
        time.sleep(after)
    return seconds(lambda: post(url, ONLY_FOR_A_FREE_WORKER))


def cancel(url, client, body, after):
    job = client.submit(body)
    time.sleep(after)
    return seconds(lambda: (client.cancel(job), post(url, ONLY_FOR_A_FREE_WORKER)))


def measure(server, name, body, as_a_job):
    url, client = server.url, client_of(server)

    def work():
        return client.result(client.submit(body)) if as_a_job else post(url, body)

    post(url, THUMBNAIL)
    alone = seconds(work)
    idle = statistics.median(seconds(lambda: post(url, THUMBNAIL)) for _ in range(9))
    _, waits = waits_during(url, work, pause=0.2)
    crowded, stream = waits_during(url, work, pause=0)
    abandoned = max(abandon(url, body, share * alone) for share in SHARES)
    cancelled = max(cancel(url, client, body, share * alone) for share in SHARES)
    print(
        f"{name}: {alone:.1f} s alone, and {crowded / alone:.2f}x under {len(stream):,} thumbnails "
        f"with no pause.\n  A thumbnail: {1000 * idle:.0f} ms idle; meanwhile a median of "
        f"{1000 * statistics.median(waits):.0f} ms, and {max(waits + stream):.2f} s at worst.\n"
        f"  The worker is free, at worst, {abandoned:.2f} s after its caller leaves and "
        f"{cancelled:.2f} s after a cancel.",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/bench long_work", description=__doc__)
    parser.add_argument("--engine", choices=["torchserve", "ray"], default="torchserve")
    engine = parser.parse_args().engine
    print(f"{engine} on {usable_cores()} cores of {cpu_name()}")
    photo = photo_file(4032, 3024, "JPEG")
    with TemporaryDirectory() as folder:
        clip = film(Path(folder, "in.mp4"), islice(frames_of(FILM, (1280, 720)), 10)).read_bytes()
    with served(MODELS["AnimeGANv2"][0], engine) as running:
        measure(running, "AnimeGANv2, a 12 MP photo", photo, as_a_job=False)
        measure(running, "AnimeGANv2, a video job in 720p", clip, as_a_job=True)
    with served("upscale-x2", engine) as running:
        measure(running, "upscale-x2, a 12 MP photo", photo, as_a_job=False)
