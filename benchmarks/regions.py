"""What `task=mask` and `region=faces` add to a 12 MP photo's time, and the memory that they take.

scripts/bench regions
"""

import inspect
import io
import multiprocessing
import resource
import statistics
import time

import psutil
from PIL import Image

import pixserve
from benchmarks.harness import DATA, MODELS
from pixserve.handlers.core.steps import finish
from pixserve.handlers.host.machine import cpu_name, usable_cores
from pixserve.handlers.wire.messages import Request
from pixserve.handlers.worker.worker import Worker

SIZE, ROUNDS = (4032, 3024), 5
FACES = {"region": "faces", "face_detector": DATA / "weights/yunet_n_dynamic.onnx"}
ASTRONAUT = DATA / "images/photos/astronaut.png"
# The model, its settings, and the part of the photo that is enlarged to 12 MP.
CASES = {
    "task=mask": (DATA / "weights/selfie_segmentation.tflite", {"task": "mask"}, (0, 0, 512, 384)),
    "region=faces, a portrait": (MODELS["AnimeGANv2"][0], FACES, (0, 0, 512, 384)),
    "region=faces, a close-up": (MODELS["AnimeGANv2"][0], FACES, (90, 20, 350, 215)),
}


def at_once(result):
    yield
    return result


def timed(owner, name, spent):
    method = getattr(owner, name)

    def call(*arguments):
        started = time.perf_counter()
        result = method(*arguments)
        result = at_once(finish(result)) if inspect.isgenerator(result) else result
        spent.append(1000 * (time.perf_counter() - started))
        return result

    setattr(owner, name, call)


def measure(name):
    """It runs in a process of its own, so that the peak of memory is this case's."""
    path, settings, box = CASES[name]
    Image.open(ASTRONAUT).resize(SIZE, box=box).save(photo := io.BytesIO(), "JPEG", quality=92)
    is_faces = "region" in settings
    model, in_model = (
        pixserve.load(path, **settings, **{"runtime": "native"} if is_faces else {}),
        [],
    )
    timed(*((model.inner, "outputs_of") if is_faces else (model.backend, "run")), in_model)
    idle, rounds = psutil.Process().memory_info().rss, []
    for _ in range(1 + ROUNDS):
        in_model.clear()
        (reply,) = Worker(model).answer([Request({"body": photo.getvalue()})])
        if reply.status != 200 or len(in_model) != 1:
            raise RuntimeError(f"The model ran {len(in_model)} times: {reply.error}")
        stages = reply.usage.milliseconds
        own = {"decode": stages["decode"], "model": in_model[0], "encode": stages["encode"]}
        rounds.append(own | {"added": sum(stages.values()) - sum(own.values())})
    *others, added = medians = [statistics.median(r[key] for r in rounds[1:]) for key in rounds[0]]
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle) / 1e6
    times = ", ".join(
        f"{key} {spent:.0f} ms" for key, spent in zip(rounds[0], medians, strict=True)
    )
    return f"{name}: {times} ({added / sum(others):.2f}x the rest); {peak:.0f} MB over idle"


if __name__ == "__main__":
    print(f"{usable_cores()} cores of {cpu_name()}; medians of {ROUNDS}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for line in pool.imap(measure, CASES):
            print(line)
