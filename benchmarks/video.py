"""A clip's frame rate beside the model's own, its memory by length, and what smoothing does.

scripts/bench video [rate] [memory] [flicker] [time_rate] [time_memory] [--rounds N]
"""

import argparse
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import psutil
import torch
from PIL import Image

import pixserve
from benchmarks.harness import DATA, MODELS, interleaved, peak_kilobytes, seconds, served
from pixserve.handlers import Picture
from pixserve.handlers.core.model import Control
from pixserve.handlers.core.steps import finish
from pixserve.handlers.host.machine import cpu_name, usable_cores
from pixserve.handlers.loading.binding import RECALL, Binding, Recall
from pixserve.handlers.models.files import call_for
from tests.clips import loops

ANIMEGAN = MODELS["AnimeGANv2"][0]
TEMPORALFIX = DATA / "weights/temporalfix_s2_fp16.onnx"
FILM = DATA / "video/sample_with_increasing_timestamps_320w_240h_5s.mp4"


def frames_of(path, size=()):
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            yield frame.reformat(*size, format="rgb24", interpolation="LANCZOS").to_ndarray()


def film(path, frames, crf=20):
    """A filmed scene in which every frame differs, so none is skipped as a repeat."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": str(crf), "preset": "veryfast"})
        for rgb in frames:
            if not stream.codec_context.is_open:
                stream.codec_context.height, stream.codec_context.width = rgb.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(stream.encode(None))
    return path


def client_of(server):
    return pixserve.Client(server.url.removesuffix("/invocations"))


def rate(folder, rounds):
    for name, path, count in ("AnimeGANv2", ANIMEGAN, 30), ("upscale-x2", "upscale-x2", 120):
        clip = film(folder / "in.mp4", islice(frames_of(FILM, (1280, 720)), count))
        pictures, model = list(map(Picture, frames_of(clip))), pixserve.load(path, runtime="native")
        with served(path, "torchserve") as server:
            times = rate_of(model, pictures, clip, client_of(server), rounds)
        own = times.pop("model")
        shares = ", ".join(f"{way} {own / spent:.1%}" for way, spent in times.items())
        print(
            f"{name}, {count} frames of 720p: the model alone {count / own:.2f} a second; {shares}"
        )


def rate_of(model, pictures, clip, client, rounds):
    def alone():
        for picture in pictures:
            model.complete(call_for(model, picture))

    def in_python():
        if "Repeats" in model.convert(clip, clip.with_name("out.mp4")):
            raise RuntimeError("Some frames were not computed.")

    model.complete(call_for(model, pictures[0]))
    client.predict(pictures[0].rgb)
    ways = {
        "model": alone,
        "file to file": in_python,
        "as a job": lambda: client.result(client.submit(clip)),
    }
    return interleaved({way: lambda act=act: seconds(act) for way, act in ways.items()}, rounds)


def memory(folder, _):
    scene, peaks = list(frames_of(FILM, (480, 270))), {"pixserve run": [], "a job": []}
    for count in (300, 3000):
        clip = film(folder / "in.mp4", islice(cycle(scene), count))
        words = ["run", "upscale-x2", clip, "-o", folder / "out.mp4", "--set", "runtime=native"]
        peaks["pixserve run"].append(commands_peak([sys.executable, "-m", "pixserve", *words]))
        with served("upscale-x2", "torchserve") as server:
            peaks["a job"].append(servers_peak(server, clip))
    for way, (short, long) in peaks.items():
        print(
            f"Peak memory of {way}: {short:.0f} MB for 300 frames, "
            f"{long:.0f} MB for 3,000 ({long / short:.2f}x)"
        )


def seeing_time(folder):
    """What loads each, and the size of its frames."""
    rife = loops.seeded(folder, "Rife", width=96)[1] | {"task": "interpolate"}
    rvm = loops.seeded(folder, "Rvm", width=48)[1] | {"output": 0}
    return {
        "RRN": ({"model": DATA / "weights/rrn_32.tflite", "window": [-1, 0]}, (180, 320)),
        "temporalfix": ({"model": TEMPORALFIX, "window": [-3, 3]}, (640, 360)),
        "shaped like RIFE": (rife, (640, 384)),
        "shaped like RVM": (rvm, (512, 288)),
    }


def time_rate(folder, rounds, names=None):
    for name, (keywords, size) in seeing_time(folder).items():
        if names and name not in names:
            continue
        model = pixserve.load(**keywords)
        count = 16 if name == "temporalfix" else 60
        clip = film(folder / "in.mp4", islice(frames_of(FILM, size), count))
        ways = {
            "model": plain_loop(model, list(frames_of(clip))),
            "file": lambda model=model, clip=clip: model.convert(clip, folder / "out.mp4"),
        }
        ways["file"]()
        sides = {way: partial(seconds, act) for way, act in ways.items()}
        model.convert(clip, folder / "out.mkv", codec="lossless")
        sides["codecs"] = bare_codecs(clip, folder / "out.mkv")
        times = interleaved(sides, rounds)
        print(
            f"{name}, {count} frames of {size[0]}x{size[1]}, {model.choice.target.label}: "
            f"the model alone {count / times['model']:.2f} a second; file to file "
            f"{times['model'] / times['file']:.1%}; the codecs alone would leave "
            f"{times['model'] / (times['model'] + times['codecs']):.1%}"
        )


def bare_codecs(clip, result):
    """The seconds that the decoder and x264 would take if they kept every core busy."""
    with av.open(str(result)) as container:
        frames = [frame.reformat(format="yuv420p") for frame in container.decode(video=0)]

    def timed():
        encoder, start = av.CodecContext.create("libx264", "w"), time.process_time()
        encoder.width, encoder.height, encoder.pix_fmt = (
            frames[0].width,
            frames[0].height,
            "yuv420p",
        )
        encoder.time_base, encoder.framerate = Fraction(1, 30), 30
        encoder.options = {"crf": "8", "preset": "veryfast", "bf": "0"}
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, 30), 0
            encoder.encode(frame)
        encoder.encode(None)
        with av.open(str(clip)) as container:
            deque(container.decode(video=0), 0)
        return (time.process_time() - start) / usable_cores()

    return timed


def plain_loop(model, frames):
    """The chosen executable on frames that are decoded and stacked already, with its state."""
    wiring, executable = model.network.wiring, model.choice.executable
    planes = tuple(each for each in model.network.further if each.name in wiring.frames)
    steps = [n for n in range(-wiring.reach.before, wiring.reach.after + 1) if n]
    numbers = np.arange(len(frames) - wiring.reach.interpolates)[:, None] + [0, *steps]
    stacks = [np.dstack([frames[n] for n in row]) for row in numbers.clip(0, len(frames) - 1)]

    def run():
        recall = Recall({})
        for stack in stacks:
            values = {RECALL: (recall := Recall(recall.later))} if wiring.state else {}
            binding = Binding(planes=planes, values=values)
            finish(executable.run(torch.from_numpy(stack[None]), binding, Control()))

    return run


def time_memory(folder, _, names=None):
    for name, (keywords, _) in seeing_time(folder).items():
        if names and name not in names:
            continue
        words = [sys.executable, "-m", "pixserve", "run", keywords.pop("model")]
        words += ["--model-file", keywords.pop("model_file")] if "model_file" in keywords else []
        words += [word for key, value in keywords.items() for word in ("--set", f"{key}={value}")]
        scene, peaks = list(frames_of(FILM, (160, 96))), []
        for count in (30, 300, 3000):  # the first run times the runtimes
            clip = film(folder / "in.mp4", islice(cycle(scene), count))
            peaks.append(commands_peak([*words, clip, "-o", folder / f"{count}{name}.mp4"]))
        _, short, long = peaks
        print(
            f"Peak memory of {name}: {short:.0f} MB for 300 frames, "
            f"{long:.0f} MB for 3,000 ({long / short:.2f}x)"
        )


def commands_peak(words):
    """It is watched while it runs, because `wait4` would report at least this process's peak."""
    peak = 0
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as running:
        while running.poll() is None:
            with suppress(IndexError):  # it has just ended
                peak = peak_kilobytes(running.pid)
            time.sleep(0.02)
    if running.returncode:
        raise RuntimeError("`pixserve run` failed.")
    return peak * 1024 / 1e6


def servers_peak(server, clip):
    """The sum of the peaks of its processes, the collector of host metrics aside."""
    client, root, peaks = client_of(server), psutil.Process(server.pid), {}

    def look():
        for process in [root, *root.children(recursive=True)]:
            try:
                if "handlers.metrics" not in " ".join(process.cmdline()):
                    peaks[process.pid] = peak_kilobytes(process.pid)
            except (OSError, IndexError, psutil.Error):
                continue

    job = client.submit(clip)
    while not client.job(job).has_ended:
        look()
        time.sleep(0.1)
    client.result(job, clip.with_name("out.mp4"))
    look()
    alive = {process.pid for process in [root, *root.children(recursive=True)]}
    cutter = max(size for pid, size in peaks.items() if pid not in alive)
    return (cutter + sum(size for pid, size in peaks.items() if pid in alive)) * 1024 / 1e6


def flicker(folder, _):
    """A camera on a tripod: the right of the picture stands still while things move in the left."""
    with Image.open(DATA / "images/photos/coffee.png") as photo:
        still = np.array(photo.convert("RGB").resize((640, 360)))
    with Image.open(DATA / "images/photos/astronaut.png") as photo:
        figure = np.array(photo.convert("RGB").resize((220, 300)))

    def screen(inset):
        frame = still.copy()
        frame[60:300, :320] = inset
        return frame

    def walking(number):
        frame, shown = still.copy(), round(110 + 109 * np.sin(number / 30 * 2 * np.pi))
        frame[60:, :shown] = figure[:, -shown:]
        return frame

    scenes = {
        "a screen that shows a film": map(screen, islice(frames_of(FILM), 0, 180, 2)),
        "a figure that steps in and out": map(walking, range(90)),
    }
    model = pixserve.load(ANIMEGAN, runtime="native")
    for name, frames in scenes.items():
        clip, changes = film(folder / "in.mp4", frames, crf=0), []
        for smoothing in ("off", "on"):
            model.convert(clip, folder / "out.png", smoothing=smoothing)
            made = np.array([frame[:, 480:] for frame in frames_of(folder / "out.png")], np.int16)
            changes.append(np.abs(np.diff(made, axis=0)).mean())
        print(
            f"Change from frame to frame beside {name}: {changes[0]:.3f} levels, and "
            f"{changes[1]:.3f} with smoothing ({changes[1] / changes[0]:.2f}x)"
        )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (rate, memory, flicker, time_rate, time_memory)}
    parser = argparse.ArgumentParser("scripts/bench video", description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}")
    for part in given.parts:
        with TemporaryDirectory() as scratch:
            parts[part](Path(scratch), given.rounds)
