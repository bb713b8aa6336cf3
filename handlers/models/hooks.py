"""Calls a handler's hooks. A hook gets only a picture, so it finds the rest of its run here."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace

from ..core.model import Control, Values
from ..errors import InferenceError
from ..images.frames import Frames
from ..images.picture import Picture
from ..images.reading import as_picture

HOOKS = ("preprocess", "inference", "postprocess")


@dataclass(frozen=True)
class HookRun:
    parameters: Values
    """The call's further inputs, with the defaults filled in."""
    control: Control


_running = ContextVar[HookRun | None]("hook", default=None)
"""Set only while a hook runs, which is never put aside."""


def call_hook(hook: Callable[[Picture], object], frames: Frames, run: HookRun) -> Frames:
    token = _running.set(run)
    try:
        result = as_picture(hook(frames.picture()))
    finally:
        _running.reset(token)
    return replace(Frames.of(result), notes={**frames.notes, **result.notes})


def parameters() -> Values:
    """Raises outside a hook, where defaults would give a plausible but wrong picture."""
    if not (run := _running.get()):
        raise InferenceError(
            "A request's inputs are known only inside a hook, on the hook's own thread. To use "
            "them on another, call your function through `contextvars.copy_context().run`."
        )
    return run.parameters


def control() -> Control:
    return run.control if (run := _running.get()) else Control()
