"""Jobs of every kind, while at random moments the server is killed and its disk is filled."""

import argparse
import io
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from PIL import Image

import pixserve
from pixserve.handlers.errors import CorruptImage, PixserveError, StoreFull
from pixserve.handlers.host import telemetry
from pixserve.serving.ports import reserve
from tests.clips.media import levels_apart, played, shown, video
from tests.contract.long_work import kill_everything
from tests.contract.small_disk import NotPermitted, SmallDisk
from tests.support import PIXSERVE, decibels, eventually, photo, saved

KINDS = {"photo": 150, "large photo": 20, "animation": 10, "video": 10, "damaged": 10}
SETTINGS = {"runtime": "native", "precision": "fp32", "segment_frames": 20}
CLIENTS = 4
DISK_MB = 1024


def make(kind, number, folder):
    """A file that no other job has, so that a result cannot pass for another job's."""
    draws = np.random.default_rng(number)
    count = {"animation": 45, "video": 130}.get(kind, 1)
    least = {"large photo": 700, "video": 100}.get(kind, 30)
    height, width = (2 * int(side) for side in draws.integers(least // 2, least, 2))
    scene = photo(height, width + 2 * count) ^ draws.integers(0, 64, 3, np.uint8)
    frames = [scene[:, 2 * n : 2 * n + width].copy() for n in range(count)]
    path = folder / (str(number) + {"video": ".mp4", "animation": ".gif"}.get(kind, ".png"))
    if kind == "video":
        return video(
            path, frames, times=np.cumsum(draws.integers(10, 90, count)).tolist(), sound="aac"
        )
    if kind == "animation":
        first, *rest = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=rest, duration=50)
    else:
        path.write_bytes(saved(frames[0])[: 200 if kind == "damaged" else None])
    return path


def is_right(kind, path, outcome, model):
    if kind == "damaged" or isinstance(outcome, PixserveError):
        return kind == "damaged" and isinstance(outcome, CorruptImage)
    if kind.endswith("photo"):
        return decibels(Image.open(io.BytesIO(outcome)), model(path)) >= 60
    model.convert(path, unbroken := path.with_stem("unbroken"))
    made, due = map(played if kind == "video" else shown, (outcome, unbroken))
    has_sound = kind == "animation" or made.sound == due.sound == played(path).sound
    return (
        has_sound
        and np.array_equal(made.times, due.times)
        and levels_apart(made.pixels, due.pixels) < 0.01
    )


def keep_filling(disk, draws, is_over, fills):
    """Some fills leave a little room, so that a write gets part of the way."""
    while not is_over.wait(draws.uniform(0.1, 3)):
        with disk.full():
            disk.free(draws.choice([1, 2**12, 2**16, 2**20]))
            fills.append(draws.uniform(0.05, 3))
            is_over.wait(fills[-1])


def main():
    parser = argparse.ArgumentParser("scripts/soak jobs", description=__doc__)
    parser.add_argument("--engine", choices=["torchserve", "ray"], default="torchserve")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1, help="of the usual number of jobs")
    parser.add_argument("--no-fills", action="store_true", help="where no tmpfs can be mounted")
    given = parser.parse_args()
    telemetry.switch_off()
    counts = Counter({kind: max(1, round(count * given.share)) for kind, count in KINDS.items()})
    draws, kinds = random.Random(given.seed), list(counts.elements())
    draws.shuffle(kinds)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS + 1))
        port, disk = reserve("127.0.0.1", 0, 0)[0], None
        try:
            if not given.no_fills:
                disk = stack.enter_context(closing(SmallDisk(folder / "disk", DISK_MB)))
        except NotPermitted as reason:
            return f"The disk cannot be filled, since {reason}. Add --no-fills."
        files = [make(kind, number, folder) for number, kind in enumerate(kinds)]
        words = [
            "serve",
            "--port",
            str(port),
            "--engine",
            given.engine,
            "--jobs-dir",
            folder / "disk/jobs",
        ]
        words += [f"--set={key}={value}" for key, value in SETTINGS.items()]
        client = pixserve.Client(f"http://127.0.0.1:{port}", retry_seconds=300)

        def start():
            server = subprocess.Popen(
                [*(disk.prefix if disk else ()), *PIXSERVE, *words],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            eventually(client.ping, 300)
            return server

        def submit(path):
            time.sleep(draws.uniform(0, 0.3))
            while True:
                try:
                    return client.submit(path, idempotency_key=path.name)
                except StoreFull:
                    refusals.append(path)
                    time.sleep(0.5)

        server, started, open_at_kills = start(), time.monotonic(), []
        is_over, fills, refusals = threading.Event(), [], []
        filling = disk and threads.submit(
            keep_filling, disk, random.Random(given.seed), is_over, fills
        )
        try:
            # Each life of the server gets its share of the submissions, and is killed among them.
            lives, submitted = given.kills + 1, {}
            for life in range(lives):
                submitted |= {path: threads.submit(submit, path) for path in files[life::lives]}
                if life < given.kills:
                    time.sleep(draws.uniform(0.05, 5))
                    jobs = [each.result() for each in submitted.values() if each.done()]
                    open_at_kills.append(sum(not client.job(job).has_ended for job in jobs))
                    kill_everything(server.pid)
                    server.wait()
                    server = start()
            outcomes = [outcome_of(client, submitted[path]) for path in files]
            stored = len(list((disk.outside if disk else folder / "disk").glob("jobs/*/")))
        finally:
            is_over.set()
            server.terminate()
            server.wait()
        if filling:
            filling.result()
        seconds, model = time.monotonic() - started, pixserve.load(**SETTINGS)
        cases = list(zip(kinds, files, outcomes, strict=True))
        wrong = [
            (kind, outcome)
            for kind, path, outcome in cases
            if not is_right(kind, path, outcome, model)
        ]
    print(f"{given.engine}: {len(files)} jobs and {given.kills} kills in {seconds:.0f} s")
    print(f"Unfinished at each kill: {open_at_kills}")
    print(f"Full disk: {len(fills)} times, {sum(fills):.0f} s, {len(refusals)} uploads refused")
    print(f"Right: {len(files) - len(wrong)}. Lost or wrong: {len(wrong)}. In the store: {stored}")
    for kind, outcome in wrong[:20]:
        print(kind, repr(outcome)[:200])
    return bool(wrong) or stored != len(files)


def outcome_of(client, submitting):
    try:
        return client.result(submitting.result())
    except PixserveError as error:
        return error


if __name__ == "__main__":
    sys.exit(main())
