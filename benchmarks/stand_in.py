"""A handler whose device stands in for a GPU: its work takes no time of the host's.

It takes $STAND_IN_MS for each picture, and gives a result that is $STAND_IN_SCALE times as wide.
"""

import fcntl
import os
import time
from functools import cache
from pathlib import Path

import torch

from pixserve.handlers import ImageHandler


class Device:
    def run(self, pixels, *_):
        yield from ()
        with Path(__file__).open() as device:  # workers take turns on it
            fcntl.flock(device, fcntl.LOCK_EX)
            time.sleep(len(pixels) * float(os.environ["STAND_IN_MS"]) / 1000)
        return result(*pixels.shape[:3]), {}

    def most_together(self, *_):
        return 8


@cache
def result(count, height, width):
    scale = int(os.environ["STAND_IN_SCALE"])
    return torch.randint(256, (count, scale * height, scale * width, 3), dtype=torch.uint8)


class StandIn(ImageHandler):
    def initialize(self, context):
        super().initialize(context)
        self.pipeline._executor = Device()
        torch.set_num_threads(1)  # a GPU's tensors would not wake the others
