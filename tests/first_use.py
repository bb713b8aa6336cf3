"""Uses an installed pixserve as a new user would: `python tests/first_use.py`.

It needs nothing but pixserve with its `video` extra, so that it can run in any environment.
"""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import av
import numpy as np
import torch
import urllib3
from PIL import Image
from torch.jit._trace import trace

import pixserve
from pixserve.handlers.samples import COFFEE

FRAMES = 12


def write_clip(path, photo):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, width=96, height=64)
        for left in range(FRAMES):
            frame = av.VideoFrame.from_image(photo.crop((left, 0, left + 96, 64)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def post(url, source, target):
    reply = urllib3.request("POST", url, body=source.read_bytes(), timeout=300)
    assert reply.status == 200, reply.data
    target.write_bytes(reply.data)
    return reply.headers


def decibels(result, photo):
    """From the photo, once the result has been shrunk to its size."""
    shrunk = np.asarray(result.resize(photo.size, Image.Resampling.LANCZOS), float)
    return 10 * np.log10(255**2 / (np.mean((shrunk - np.asarray(photo)) ** 2) + 1e-9))


def load_old_formats(folder, photo):
    """torch is giving up both, and many published models have one of them."""
    model = pixserve.load(runtime="torch", precision="fp32", device="cpu")
    network, settings = model.network.module.inner, {"runtime": "native", "precision": "fp32"}
    torch.save(network.state_dict(), folder / "old.pth", _use_new_zipfile_serialization=False)
    trace(network, torch.rand(1, 3, 40, 56)).save(folder / "traced.pt")
    for name in ("old.pth", "traced.pt"):
        assert decibels(pixserve.load(folder / name, **settings)(photo), model(photo)) > 60


def main(folder):
    photo = Image.open(COFFEE)
    write_clip(folder / "in.mp4", photo)
    words = [Path(sys.executable).with_name("pixserve"), "serve", "--port", "0"]
    # The runtime is named, since on a busy machine another may win the timing.
    words += ["--set", "runtime=native", "--jobs-dir", folder / "jobs"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, cwd=folder) as server:
        try:
            address = re.match(r"Ready at (\S+),", server.stdout.readline())[1]
            url = f"{address}/predictions/upscale-x2"
            runtime = post(url, COFFEE, folder / "out.png")["X-Pixserve-Runtime"]
            post(url, folder / "in.mp4", folder / "out.mp4")
        finally:
            server.terminate()
    result = Image.open(folder / "out.png")
    assert runtime.startswith("native"), runtime
    assert result.width == 2 * photo.width and decibels(result, photo) > 35
    with av.open(folder / "out.mp4") as container:
        frames = [frame.to_image() for frame in container.decode(video=0)]
    assert [frame.size for frame in frames] == [(192, 128)] * FRAMES
    assert decibels(frames[-1], photo.crop((FRAMES - 1, 0, FRAMES + 95, 64))) > 25
    load_old_formats(folder, photo)
    releases = ", ".join(f"{name} {version(name)}" for name in ("torch", "av", "numpy", "Pillow"))
    print(f"Python {sys.version.split()[0]}, {releases}: a photo on {runtime}, and a clip.")


if __name__ == "__main__":
    assert Path(pixserve.__file__).is_relative_to(sys.prefix), "pixserve is not installed here"
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
