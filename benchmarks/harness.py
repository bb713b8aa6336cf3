"""What the benchmarks share: photos, servers, interleaved timing, and memory figures."""

import io
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil
import urllib3
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data"
MODELS = {
    "AnimeGANv2": (DATA / "weights/animeganv2_hayao.pt", None),
    "SRVGGNetCompact": (DATA / "weights/realesr-animevideov3.pth", None),
    "RLFN": (DATA / "weights/rlfn_x4.pth", ROOT / "examples/rlfn.py"),
}


def photo_file(width, height, format="PNG"):
    with Image.open(DATA / "images/photos/astronaut.png") as source:
        photo = source.resize((width, height), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    photo.save(file, format, quality=92)
    return file.getvalue()


@contextmanager
def checkout(commit):
    """Yields a folder with this commit's files."""
    with TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", folder], input=files, check=True)
        yield folder


@contextmanager
def served(model, engine, tree=ROOT, runtime="native", code=None, flags=()):
    """Yields `pixserve serve`, run from this source tree, with its `url`."""
    words = ["serve", model, "--port", "0", "--engine", engine, "--set", f"runtime={runtime}"]
    words += ["--model-file", code] if code else []
    words += flags
    with subprocess.Popen(
        [sys.executable, "-m", "pixserve", *words],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as server:
        try:
            server.url = re.match(r"Ready at (\S+),", server.stdout.readline())[1] + "/invocations"
            yield server
        finally:
            server.terminate()


@contextmanager
def stock_torchserve(handler, weights):
    """Yields its URL. It has one worker, which gives a single client its best latency."""
    from tests.servers import plain_torchserve

    with TemporaryDirectory() as store:
        folder = Path(store, "stock")
        (folder / "MAR-INF").mkdir(parents=True)
        shutil.copy(handler, folder / "handler.py")
        shutil.copy(weights, folder / "model.pt")
        model = {"modelName": "stock", "modelVersion": "1"}
        model |= {"handler": "handler.py", "serializedFile": "model.pt"}
        manifest = json.dumps({"runtime": "python", "model": model})
        (folder / "MAR-INF/MANIFEST.json").write_text(manifest)
        config = "disable_token_authorization=true\ndefault_workers_per_model=1"
        with plain_torchserve(store, "stock=stock", config) as server:
            yield f"{server.url}/predictions/stock"


@contextmanager
def litserve(words_for):
    """Yields a LitServe server with its `url`. `words_for` gives Python's arguments for a port."""
    from pixserve.serving.ports import reserve
    from tests.support import eventually

    (port,) = reserve("127.0.0.1", 0, 0)
    url, words = f"http://127.0.0.1:{port}", [sys.executable, *map(str, words_for(port))]

    def is_ready():
        if server.poll() is not None:
            raise RuntimeError("LitServe has ended.")
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"{url}/health", retries=False).status == 200

    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.DEVNULL) as server:
        try:
            eventually(is_ready, 300)
            server.url = f"{url}/predict"
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                    process.kill()


def described(server):
    url = f"{server.management_url}/models/{server.names[0]}?customized=true"
    return urllib3.request("GET", url).json()[0]["customizedMetadata"]


def post(url, body):
    """One whole request on a new connection."""
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc)
    connection.request("POST", url.partition(parts.netloc)[2], body)
    reply = connection.getresponse()
    content = reply.read()
    connection.close()
    if reply.status != 200:
        raise RuntimeError(content.decode())
    return content


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def turn(url, clients, requests, **request):
    """The seconds that a request takes, over connections that are kept open."""

    def send(_):
        with urllib3.PoolManager(retries=False) as pool:
            for _ in range(requests // clients):
                if (reply := pool.request("POST", url, **request)).status != 200:
                    raise RuntimeError(reply.data)

    with ThreadPoolExecutor(clients) as threads:
        return seconds(lambda: list(threads.map(send, range(clients)))) * clients / requests


def interleaved(sides, rounds):
    """Each side returns its own seconds. They take turns, a different one first each round."""
    names, samples = list(sides), {name: [] for name in sides}
    for first in range(rounds):
        for name in names[first % len(names) :] + names[: first % len(names)]:
            time.sleep(0.1)  # until the side before has stopped spinning
            samples[name].append(sides[name]())
    return {name: statistics.median(values) for name, values in samples.items()}


def peak_kilobytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def peak_megabytes(frontend_pid):
    """The peak memory of a server's worker, and of its frontend and gateway. Linux only."""
    frontend = psutil.Process(frontend_pid)
    worker = next(p for p in frontend.children() if "model_service_worker" in " ".join(p.cmdline()))
    peaks = [peak_kilobytes(p.pid) * 1024 / 1e6 for p in (worker, frontend, frontend.parent())]
    return peaks[0], sum(peaks[1:])
