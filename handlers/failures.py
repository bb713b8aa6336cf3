"""Turns whatever a model or a hook raised into an error that a caller may see."""

from __future__ import annotations

import logging

from .errors import InferenceError, OutOfMemory, PixserveError
from .loading.user_code import explain

logger = logging.getLogger("pixserve")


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
    signs = ("out of memory", "can't allocate memory", "failed to allocate", "alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
