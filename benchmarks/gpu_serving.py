"""What a GPU delivers with default settings: over HTTP beside LitServe, for clips and for folders.

python -m benchmarks.gpu_serving [http] [stock] [files] [--data FOLDER] [--rehearse]

`scripts/test-gpu serving` runs this. Each server has 4 cores, and its 16 clients have the others.
Weights that are not in FOLDER/weights are seeded, so nothing is fetched. `--rehearse` runs all of
it on a CPU, at sizes whose figures mean nothing.
"""

import argparse
import io
import itertools
import multiprocessing
import os
import random
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import psutil
import torch
import urllib3
from PIL import Image

import pixserve
from benchmarks.gpu_peer import NETWORKS
from benchmarks.harness import DATA, MODELS, interleaved, litserve, seconds, served
from benchmarks.video import film, frames_of
from pixserve.files.plan import plan_run
from pixserve.files.runner import run_locally
from pixserve.handlers.core.model import Call
from pixserve.handlers.host.machine import cpu_name
from pixserve.handlers.images.frames import Frames
from pixserve.handlers.images.picture import Picture
from pixserve.handlers.samples import PORTRAIT, sample
from tests.servers import plain_torchserve
from tests.support import command, decibels, eventually

ANIMEGAN, UPSCALER = NETWORKS
TRAINED = {ANIMEGAN: MODELS[ANIMEGAN][0].name, UPSCALER: MODELS["SRVGGNetCompact"][0].name}
ROWS = [
    # The network, the reply's format, whether each size is new, and the lead to reach.
    (ANIMEGAN, "png", False, 6),
    (ANIMEGAN, "png", True, 15),
    (UPSCALER, "png", False, 30),
    (UPSCALER, "jpeg", False, 3),
]
REAL = {"device": "cuda", "side": 512, "clients": 16, "turn": 2.5, "rounds": 3}
REAL |= {"frame": (720, 1280), "frames": 600, "pictures": 600}
REHEARSED = {"device": "cpu", "side": 32, "clients": 2, "turn": 0.2, "rounds": 1}
REHEARSED |= {"frame": (36, 64), "frames": 6, "pictures": 6}
CORES = sorted(os.sched_getaffinity(0))
SERVERS, CLIENTS = CORES[:4], CORES[4:] or CORES


def verdict(figure, least):
    return f"{'reaches' if figure >= least else 'MISSES'} {least:g}"


def weights_of(name, given):
    if not (path := given.data / "weights" / TRAINED[name]).exists():
        print(f"{name} has seeded weights, so its files' sizes are not the trained network's")
        torch.manual_seed(0)
        torch.save(NETWORKS[name][0]().state_dict(), path := given.folder / f"{name}.pt")
    return path


@cache
def scene():
    return sample(PORTRAIT, 1400, 2000)


def jpeg(height, width):
    Image.fromarray(scene()[:height, :width]).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


@lru_cache(1)
def form(size, **fields):
    body, kind = urllib3.encode_multipart_formdata({"image": ("a.jpg", jpeg(*size)), **fields})
    return {"body": body, "headers": {"Content-Type": kind}}


def ask(url, size, **fields):
    if (reply := urllib3.request("POST", url, timeout=300, **form(size, **fields))).status != 200:
        raise RuntimeError(reply.data)
    return reply


def client(url, fields, deadline, sizes):
    """Returns how many requests it has had answered."""
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, sizes)
    return sum(bool(ask(url, size, **fields)) for size in in_time)


def rate(url, given, sizes, **fields):
    """Requests a second in one turn. Each client is a process, since replies are large."""
    started = time.monotonic()
    send = partial(client, url, fields, started + given.turn)
    answered = sum(given.pool.map(send, [next(sizes) for _ in range(given.clients)]))
    return answered / (time.monotonic() - started)


def sizes_for(given, are_new):
    """Each client's sizes for one turn. New ones differ by more than any padding."""
    if not are_new:
        return itertools.repeat(itertools.repeat((given.side, given.side)))
    sides = range(given.side * 3 // 4, given.side * 5 // 4 + 1, 4)
    sizes = random.Random(0).sample(list(itertools.product(sides, sides)), len(sides) ** 2)
    shares = given.clients * 2 * (given.rounds + 1)
    return (sizes[share::shares] for share in range(shares))


@contextmanager
def on(cores):
    """A process that is started meanwhile keeps these."""
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


def peer(stack, name, given):
    """It compiles on the clients' cores, and then moves to the servers'."""
    words = "-m", "benchmarks.gpu_peer", name, given.weights[name], given.device, given.side
    with on(CLIENTS):
        server = stack.enter_context(litserve(lambda port: [*words, port]))
    for process in [parent := psutil.Process(server.pid), *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, SERVERS)
    return server.url


def compare(title, ours, theirs, given, format, are_new, least):
    wait(given.peers.values())  # one that still compiles would slow the clients
    reply, peers = (ask(url, (given.side,) * 2, format=format) for url in (ours, theirs))
    if (agreement := decibels(reply.data, peers.data)) < 28:  # the peer's JPEG is 4:2:0
        raise RuntimeError(f"The two servers' pictures are {agreement:.0f} dB apart.")
    own, other = (sizes_for(given, are_new) for _ in range(2))
    sides = {
        "pixserve": partial(rate, ours, given, own, format=format),
        "the peer": partial(rate, theirs, given, other, format=format),
    }
    if are_new:
        sides["the peer without cuDNN's benchmark mode"] = partial(sides["the peer"], untuned="1")
    interleaved(sides, 1)
    rates = interleaved(sides, given.rounds)
    lead, listed = rates["pixserve"] / rates["the peer"], (f"{k} {v:.0f}" for k, v in rates.items())
    print(f"{title}: {', '.join(listed)} a second; {lead:.2f}x, which {verdict(lead, least)}x")
    notes = ask(ours, (given.side,) * 2, format=format).headers
    print(f"  {len(reply.data):,} bytes; {notes['X-Pixserve-Runtime']}; {notes['Server-Timing']}")


def http(given):
    for name, rows in itertools.groupby(ROWS, lambda row: row[0]):
        with ExitStack() as stack:
            with on(SERVERS):
                ours = stack.enter_context(served(given.weights[name], "torchserve", **given.ours))
            for _, format, are_new, least in rows:
                title = f"{name}, {format.upper()}{', a new size each time' * are_new}"
                compare(title, ours.url, given.peers[name].result(), given, format, are_new, least)


def stock(given):
    words = "-o", given.folder / "batched.mar", "--set", "batch_size=8"
    words += "--set", f"runtime={given.ours['runtime']}"
    command("build", given.weights[ANIMEGAN], *words, check=True)
    with ExitStack() as stack:
        with on(SERVERS):
            server = stack.enter_context(plain_torchserve(given.folder, "batched=batched.mar"))
        eventually(lambda: urllib3.request("GET", f"{server.url}/ping").status == 200, 300)
        urls = f"{server.url}/predictions/batched", given.peers[ANIMEGAN].result()
        compare(f"{ANIMEGAN} on stock TorchServe, in batches of 8", *urls, given, "png", False, 2)


def encoder_alone(picture, frames):
    """Frames a second. `picture` makes each one's pixels, of which a few take turns."""
    made = [
        av.VideoFrame.from_ndarray(picture(n), "rgb24").reformat(format="yuv420p")
        for n in range(30)
    ]

    def encode():
        coder = av.CodecContext.create("libx264", "w")
        coder.width, coder.height, coder.pix_fmt = made[0].width, made[0].height, "yuv420p"
        coder.thread_type, coder.max_b_frames, coder.framerate = "FRAME", 0, 30
        coder.options = {"preset": "veryfast", "crf": "8"}
        for number, frame in zip(range(frames), itertools.cycle(made + made[-2:0:-1])):
            frame.pts = number
            coder.encode(frame)
        coder.encode(None)

    return frames / seconds(encode)


def clip(name, model, source, given):
    device = model.network.device
    shown = [Frames.of(Picture(rgb)).to(device) for rgb in itertools.islice(frames_of(source), 30)]

    def result(number):
        return model.complete(Call({"image": shown[number % len(shown)]}))["image"]

    def convert():
        if "Repeats" in model.convert(source, given.folder / "out.mp4"):
            raise RuntimeError("Some frames were not computed.")

    encoder = encoder_alone(lambda number: result(number).picture().rgb, given.frames)
    network = given.frames / seconds(lambda: [result(n).width for n in range(given.frames)])
    ours = given.frames / min(seconds(convert) for _ in range(2))
    share = 100 * ours / min(network, encoder)
    print(
        f"A 720p clip, {name}: {ours:.0f} frames a second, the network alone {network:.0f}, x264 "
        f"alone {encoder:.0f}; {share:.0f}%, which {verdict(share, 85)}%"
    )


def folder(model, given):
    (photos := given.folder / "photos").mkdir()
    choose = partial(random.Random(0).randint, given.side // 2, given.side * 3 // 2)
    for number in range(given.pictures):
        (photos / f"{number}.jpg").write_bytes(jpeg(choose(), choose()))
    plan = plan_run([photos], f"{given.folder}/results/", None, None)
    ours = given.pictures / seconds(partial(run_locally, model, plan, progress=False))
    if len(list(given.folder.glob("results/*.png"))) != given.pictures:
        raise RuntimeError("Some pictures have no result.")
    print(f"A folder of mixed sizes, {ANIMEGAN}: {ours:.0f} a second, which {verdict(ours, 250)}")


def files(given):
    height, width = given.frame
    moving = (scene()[n : n + height, n : n + width].copy() for n in range(given.frames))
    source = film(given.folder / "in.mp4", moving)
    for name, weights in ("upscale-x2", "upscale-x2"), (ANIMEGAN, given.weights[ANIMEGAN]):
        clip(name, model := pixserve.load(weights, **given.ours), source, given)
    model.complete(Call({"image": Picture(scene()[:64, :64])}, is_for_a_file=True))
    folder(model, given)


def main():
    parts = {each.__name__: each for each in (http, stock, files)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--rehearse", action="store_true")
    given, failures = parser.parse_args(), 0
    vars(given).update(REHEARSED if given.rehearse else REAL)
    given.ours = {"runtime": "torch" if given.rehearse else "auto"}
    if not (given.rehearse or torch.cuda.is_available()):
        return "This needs a CUDA GPU and torch for CUDA, or `--rehearse`."
    gpu = "No GPU" if given.rehearse else torch.cuda.get_device_name()
    print(f"{gpu}, {len(CORES)} cores of {cpu_name()}, torch {torch.__version__}")
    with ExitStack() as stack:
        given.folder = Path(stack.enter_context(TemporaryDirectory()))
        given.weights = {name: weights_of(name, given) for name in NETWORKS}
        given.pool = stack.enter_context(
            ProcessPoolExecutor(
                given.clients,
                multiprocessing.get_context("fork"),
                os.sched_setaffinity,
                (0, CLIENTS),
            )
        )
        given.pool.submit(int).result()  # which forks them all, before there is any thread
        peers, starting = map(stack.enter_context, (ExitStack(), ThreadPoolExecutor()))
        wanted = NETWORKS if "http" in given.parts else [ANIMEGAN] * ("stock" in given.parts)
        given.peers = {name: starting.submit(peer, peers, name, given) for name in wanted}
        for part in given.parts:
            try:  # time on a GPU is too short to lose the other parts' figures
                parts[part](given)
            except Exception:
                traceback.print_exc()
                failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main())
