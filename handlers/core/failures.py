"""Turns whatever was raised into an error that a caller may see, and says whose fault it is."""

from __future__ import annotations

import logging
import re
import sys
import sysconfig
import traceback
from pathlib import Path

from .. import errors
from ..errors import InferenceError, InternalError, OutOfMemory, PixserveError, summarise

logger = logging.getLogger("pixserve")

user_files: set[str] = set()
"""The paths of the user's Python files that this process has imported."""

ERRORS_BY_NAME = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, PixserveError)
}
"""For an error that has come from another process as JSON."""

_OURS = Path(__file__).parents[1]
_RUN_THE_MODEL = re.compile(
    r"/torch/nn/modules/|/(backends|translation|architectures)/\w+\.py$|/models/(script|toolkit)\.py$"
)
_MISDECLARED = re.compile(r"\.(__init__|initialize|preprocess|inference|postprocess)\(\) ")
"""Python raises this in the caller of a hook that has the wrong parameters."""
_PARSERS = re.compile(r"/(argparse|optparse|click|typer|fire|absl|docopt)(\.py$|/)")


def as_our_error(error: BaseException) -> PixserveError:
    if isinstance(error, PixserveError):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemory("Memory ran out on this image. Send a smaller one, or set `max_side`.")
    logger.debug("The traceback of a failed image:", exc_info=error)
    if is_ours(error):
        return own_fault(error)
    return InferenceError(
        f"The model failed on this input: {explain(error)}. "
        "Run it with `pixserve run --verbose` for the traceback."
    )


def is_ours(error: BaseException) -> bool:
    """Whether it arose in pixserve's code, with neither the model nor the user's code running."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    is_in_a_codec = bool(files) and Path(files[-1]).is_relative_to(_OURS / "clips")
    if isinstance(error, SystemExit) or (_MISDECLARED.search(str(error)) and not is_in_a_codec):
        return False
    if (isinstance(error, Exception) and is_out_of_memory(error)) or "CUDA error" in str(error):
        return False  # the machine's, wherever it shows
    users = [index for index, file in enumerate(files) if _is_the_users(file)]
    below = files[users[-1] + 1 :] if users else files
    # A hook may misuse what it calls, but cannot be blamed for what happens around the network.
    is_past_hooks = not users or any(_is_own(file) and "/execute/" in file for file in below)
    is_in_the_model = any(map(_RUN_THE_MODEL.search, below))
    return is_past_hooks and not is_in_the_model and any(map(_is_own, below))


def own_fault(error: BaseException) -> InternalError:
    """For an exception that none of our code expected. It names our last line that it passed."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_own(f.filename)]
    place = f" in {Path(frames[-1].filename).name} line {frames[-1].lineno}" if frames else ""
    return InternalError(
        f"pixserve itself failed{place} ({summarise(error)}). That is a bug of ours, so please "
        "report it, with the traceback that `--verbose` logs."
    )


def _is_own(file: str) -> bool:
    package = getattr(sys.modules.get("pixserve"), "__path__", ())  # an archive's worker has none
    folders = [_OURS, _OURS.with_name("archiver"), *package[:1]]
    return file not in user_files and any(map(Path(file).is_relative_to, folders))


def _is_the_users(file: str) -> bool:
    """Plain TorchServe imports a handler itself, so that file is in no list of ours."""
    is_library = "-packages/" in file or file.startswith(("<", sysconfig.get_path("stdlib")))
    return file in user_files or (file.startswith("/") and not (is_library or _is_own(file)))


def is_out_of_memory(error: Exception) -> bool:
    signs = ["out of memory", "can't allocate memory", "failed to allocate"]
    signs += ["alloc_failed", "allocation_failed"]  # cuDNN before and since release 9
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def explain(error: BaseException) -> str:
    """The error on one line, after the last line of the user's own code that it came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in user_files]
    place = f"{Path(frames[-1].filename).name} line {frames[-1].lineno}: " if frames else ""
    return place + (_exit(error) if isinstance(error, SystemExit) else summarise(error).rstrip("."))


def _exit(error: SystemExit) -> str:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if parser := _PARSERS.search(frame.f_code.co_filename):
            return f"it exits, because {parser[1]} reads the command line, which is the server's"
    return f"it exits with {repr(error)[:300]}"
