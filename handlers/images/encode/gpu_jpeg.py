"""Writes JPEG on a GPU with nvJPEG, which comes with torchvision."""

from __future__ import annotations

import io
from importlib import import_module

import numpy as np
import torch
from PIL import Image

from ...devices.transfers import download
from ...errors import InternalError
from ..backgrounds import WHITE, over
from ..frames import Frames
from ..picture import Picture
from . import Finish, encode
from .lossy import DEFAULT_QUALITY

_SIDES = range(64, 2**14)
"""A smaller picture gains nothing."""
_MOST_PIXELS = 2**24
"""nvJPEG keeps the memory for its largest picture, outside any budget of ours."""
_MOST_ERROR = 1.25
"""As a multiple of the CPU's squared error, which makes 1 dB."""


class Writer:
    def __init__(self, device: torch.device) -> None:
        self._encode = import_module("torchvision.io").encode_jpeg
        rows, columns = np.mgrid[:67, :99]
        pixels = np.dstack([rows * 3, columns * 2, columns % 2 * 99 + rows]).astype(np.uint8)
        finish = self(Frames.of(Picture(pixels)).to(device), None)
        assert finish
        ours, cpus = (
            np.square(np.asarray(Image.open(io.BytesIO(file)), float) - pixels).mean()
            for file in (finish(1, lambda: None), encode(Picture(pixels), "jpeg"))
        )
        if ours > _MOST_ERROR * cpus:
            raise InternalError("nvJPEG's trial picture is worse than the CPU's.")

    def __call__(self, frames: Frames, quality: int | None) -> Finish | None:
        """torchvision writes no metadata, and never halves the chroma, as lower qualities do."""
        quality, width, height = quality or DEFAULT_QUALITY, frames.width, frames.height
        fits = width in _SIDES and height in _SIDES and width * height <= _MOST_PIXELS
        if frames.metadata or quality < DEFAULT_QUALITY or not fits:
            return None
        if frames.alpha is not None:
            frames = over(frames, WHITE)
        planes = frames.with_depth(torch.uint8).rgb[0].permute(2, 0, 1).contiguous()
        # It works on a stream of its own, which some releases do not order with ours.
        torch.cuda.synchronize(frames.device)
        file = self._encode(planes, quality)
        torch.cuda.synchronize(frames.device)
        arrived = download(file)
        return lambda threads, pause: arrived().numpy().tobytes()
