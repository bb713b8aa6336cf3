"""Decides whether a soak went as it must."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tests.soak.cases import Case
from tests.support import decibels

MEMORY_BAND = 0.10
LOSSY_DECIBELS = 27
"""A right JPEG or WebP is well above this, and another request's picture far below."""
NOTICE_SECONDS = 1.0
"""Until the server has noticed a death, it may still hand the dead worker a request."""


@dataclass(frozen=True)
class Outcome:
    case: Case
    through_client: bool
    started: float
    ended: float
    pixels: np.ndarray | None = None
    error: str | None = None
    """The type in the server's error. With no pixels either, the request had no answer."""
    message: str = ""


@dataclass(frozen=True)
class Kill:
    model: str
    sent: float
    gone: float
    capacity: int
    """How many requests one worker can have in flight."""


def verdicts(outcomes, kills, right_result):
    """A word or two for each outcome. Those in `ALLOWED` are no breach."""
    room = Counter({kill: kill.capacity for kill in kills})
    return [_verdict(outcome, room, right_result) for outcome in outcomes]


ALLOWED = ("right", "rightly refused", "in flight on a killed worker")


def breaches(count, outcomes, words, kills, memory):
    """`memory` is the long-lived worker's resident bytes after warm-up; None once it is dead."""
    found = [
        f"request {o.case.number} ({o.case.model}, {o.case.envelope}): {word}. {o.message}"
        for o, word in zip(outcomes, words, strict=True)
        if word not in ALLOWED
    ]
    if sorted(outcome.case.number for outcome in outcomes) != list(range(count)):
        found.append(f"{len(outcomes)} outcomes do not match {count} requests")
    if not kills:
        found.append("no worker was killed")
    if not memory or None in memory:
        found.append("the long-lived worker did not live")
    elif spread(memory) > MEMORY_BAND:
        found.append(f"the worker's memory moved by {spread(memory):.1%}")
    return found


def spread(memory):
    return (max(memory) - min(memory)) / min(memory)


def _verdict(outcome, room, right_result):
    case = outcome.case
    if outcome.pixels is None and outcome.error is None:
        return "unanswered"
    if outcome.error == "WorkerDied" and not outcome.through_client:
        for kill in room:
            overlaps = outcome.started <= kill.gone + NOTICE_SECONDS and outcome.ended >= kill.sent
            if kill.model == case.model and overlaps and room[kill]:
                room[kill] -= 1
                return "in flight on a killed worker"
    if case.error:
        is_right = outcome.error == case.error and case.words in outcome.message
        return "rightly refused" if is_right else f"got {outcome.error} for {case.error}"
    if outcome.error:
        return f"failed with {outcome.error}"
    expected = right_result(case)
    if outcome.pixels.shape != expected.shape:
        return "wrong size"
    if case.options.get("format") in ("jpeg", "webp"):
        return "right" if decibels(outcome.pixels, expected) > LOSSY_DECIBELS else "wrong"
    return "right" if np.abs(outcome.pixels.astype(int) - expected).max() <= 1 else "wrong"
