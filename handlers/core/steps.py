"""Work that can be put aside, so that one thread can take turns between requests.

Such work is a generator. It yields only where another request may run on the same model, and it
holds none of the thread's state while it is put aside.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]

SLICE_SECONDS = 0.02
"""Leaving and entering a context takes a tenth of a millisecond, after a kernel has run."""


def finish(steps: Steps[T]) -> T:
    """Runs the work to its end, and lets nothing else in."""
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        return finished.value


def within(context: Callable[[], AbstractContextManager[object]], steps: Steps[T]) -> Steps[T]:
    """Runs the work in slices, each inside a new `context()`, and yields between them."""
    with closing(steps):
        while True:
            with context():
                end = time.perf_counter() + SLICE_SECONDS
                try:
                    next(steps)
                    while time.perf_counter() < end:
                        next(steps)
                except StopIteration as finished:
                    return finished.value
            yield
