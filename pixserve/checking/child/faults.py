"""Describes an exception to the parent: what it says, where it came from, and if it was meant."""

from __future__ import annotations

import re
import traceback
from itertools import takewhile
from typing import Any

from .journal import Journal
from .servers import Failure

_READERS = {"input_fn", "default_input_fn", "preprocess"}
_ABOUT_FORMATS = re.compile(r"content.?type|accept|support|application/|image/", re.IGNORECASE)


def original(error: BaseException) -> BaseException:
    """TorchServe hides a handler's failed import behind its search for a built-in handler."""
    masking = isinstance(error, ImportError) and "ts.torch_handler." in str(error)
    return error.__context__ if masking and error.__context__ else error


def describe(error: BaseException, journal: Journal) -> dict[str, Any]:
    frames = list(traceback.extract_tb(error.__traceback__))
    place = journal.place(frames)
    if isinstance(error, SyntaxError):
        place = journal.place_in(error.filename or "", error.lineno) or place
    elif isinstance(error, Failure):
        place = journal.place_of(error.culprit)
    elif error.__cause__ and not place:
        place = journal.place(traceback.extract_tb(error.__cause__.__traceback__))
    outside_the_network = takewhile(lambda frame: "torch/nn/" not in frame.filename, frames)
    reading = any(frame.name in _READERS for frame in frames)
    by_hand = journal.place(frames[-1:]) and (frames[-1].line or "").startswith(("raise", "assert"))
    status = getattr(error, "status", None) or getattr(error, "error_code", None)
    about_formats = reading or _ABOUT_FORMATS.search(f"{error} {frames[-1].line}")
    return {
        "type": error.kind if isinstance(error, Failure) else type(error).__name__,
        "message": str(error)[:20_000],
        "place": place,
        "caller": journal.place(list(outside_the_network)) or place,
        "reading": reading,
        "refused": bool(by_hand and about_formats)
        or type(error).__name__ == "UnsupportedFormatError"
        or (isinstance(status, int) and 400 <= status < 500),
    }
