"""A model whose work a test can make as long as it likes, and ways to slow or kill a server."""

import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from tests.servers import is_alive
from tests.support import eventually, one_weight_model

HELD, CRASHES, SLOW = 201, 202, 203
"""By its first level, a picture stays in the network, ends its process, or takes a while."""

_TOP = """
    import os, pathlib, time
    FOLDER, LAYER = pathlib.Path({folder!r}), torch.nn.Identity()
"""
_FORWARD = """
    mark = round(255 * float(image[0, 0, 0, 0])) if float(image[0, :, :2, :2].std()) < 1e-4 else 0
    with (FOLDER / "calls").open("a") as file:
        print(os.getpid(), mark, file=file)
    if mark == {crashes}:
        os._exit(1)
    if mark == {slow} and not (FOLDER / "open").exists():
        time.sleep(0.5)
    self.width = image.shape[-1]
    while mark == {held} and not (FOLDER / "open").exists():
        time.sleep(0.01)
        LAYER(image)
    return image[..., : self.width] * self.gain
"""


class Holding:
    """It returns its picture. Like some real networks, it keeps the picture's size in itself."""

    def __init__(self, folder):
        self._folder = Path(folder)
        body = _FORWARD.format(held=HELD, crashes=CRASHES, slow=SLOW)
        top = _TOP.format(folder=str(folder))
        self.weights, self.code = one_weight_model(self._folder, body, top)
        self.settings = {"runtime": "torch", "precision": "fp32", "range": "0..1"}
        self.close()

    def close(self):
        """Also forgets the calls so far."""
        (self._folder / "open").unlink(missing_ok=True)
        (self._folder / "calls").write_text("")

    def open(self):
        (self._folder / "open").touch()

    def calls(self):
        """The process and the mark of each."""
        lines = (self._folder / "calls").read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    def held(self, times=1, mark=HELD):
        eventually(lambda: [each for _, each in self.calls()].count(mark) >= times, 300)


def marked(mark, height=40, width=56, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    pixels[:2, :2] = mark
    return pixels


@contextmanager
def starved(pid):
    """As on a crowded machine: the process runs only in short turns."""
    process, is_over = psutil.Process(pid), threading.Event()

    def starve():
        while not is_over.wait(0.003):
            process.suspend()
            time.sleep(0.04)
            process.resume()

    (thread := threading.Thread(target=starve)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def kill_everything(pid):
    """As a power cut would: none of them sees another die."""
    family = [root := psutil.Process(pid)]
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            process.suspend()
    family += root.children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    eventually(lambda: not any(map(is_alive, family)))


@contextmanager
def paused(pid):
    """As a machine that is frozen: the process and all below it."""
    family = [root := psutil.Process(pid)]
    root.suspend()
    family += root.children(recursive=True)
    try:
        for process in family:
            with suppress(psutil.Error):
                process.suspend()
        yield
    finally:
        for process in family:
            with suppress(psutil.Error):
                process.resume()
