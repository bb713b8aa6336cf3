"""Encodes a result on the GPU that has made it, so that only the file's bytes come to the host.

The thread that runs the model calls this. No other launches a kernel, so all use one stream.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch

from ...core.failures import is_out_of_memory
from ...core.options import Options
from ...errors import summarise
from ..frames import Frames
from ..picture import Picture
from . import Encoding, Finish, gpu_jpeg, gpu_png

logger = logging.getLogger("pixserve")

Writer = Callable[[Frames, int | None], Finish | None]
"""It takes the quality too. It returns None for a picture that the CPU should write."""

_WRITERS: dict[str, Callable[[torch.device], Writer]] = {
    "png": gpu_png.Writer,
    "jpeg": gpu_jpeg.Writer,
}
"""Each compares itself with the CPU's when it is made, and raises if they differ."""
_made: dict[tuple[str, torch.device], Writer | None] = {}


def begin(frames: Frames, options: Options) -> Picture | Encoding:
    """Gives the picture itself where the CPU has to encode it."""
    format = "png" if options.format == "json" else options.format
    if format in _WRITERS and not options.target_bytes:
        key = format, frames.device
        try:
            with torch.cuda.device(frames.device):
                write = _made[key] = _made[key] if key in _made else _WRITERS[format](frames.device)
                if write and (finish := write(frames, options.quality)):
                    return Encoding(frames.width, frames.height, frames.notes, finish)
        except Exception as error:
            if not is_out_of_memory(error):
                _made[key], cause = None, summarise(error)
                logger.warning("The CPU will write %s, which is slower: %s", format.upper(), cause)
    return frames.picture()
