"""Turns whatever a model or a hook raised into an error that a caller may see."""

from __future__ import annotations

import logging
import traceback
from pathlib import Path

from ..errors import InferenceError, OutOfMemory, PixserveError, summarise

logger = logging.getLogger("pixserve")

user_files: set[str] = set()
"""The paths of the user's Python files that this process has imported."""


def as_our_error(error: BaseException) -> PixserveError:
    if isinstance(error, PixserveError):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemory("Memory ran out on this image. Send a smaller one, or set `max_side`.")
    logger.debug("The traceback of a failed image:", exc_info=error)
    return InferenceError(
        f"The model failed on this input: {explain(error)}. "
        "Run it with `pixserve run --verbose` for the traceback."
    )


def is_out_of_memory(error: Exception) -> bool:
    signs = ["out of memory", "can't allocate memory", "failed to allocate"]
    signs += ["alloc_failed", "allocation_failed"]  # cuDNN before and since release 9
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def explain(error: BaseException) -> str:
    """The error on one line, after the last line of the user's own code that it came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in user_files]
    place = f"{Path(frames[-1].filename).name} line {frames[-1].lineno}: " if frames else ""
    return place + summarise(error).rstrip(".")
