"""Drops the requests that waited in TorchServe's queue for longer than SageMaker waits for them.

TorchServe does not tell a worker when a request came. But its queue is first in, first out. So if N
requests were waiting at some moment, the next N that the model's only worker gets came before it.
"""

from __future__ import annotations

import json
import time
from collections import deque
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import quote

from ..errors import Overloaded
from . import frontend

_SECONDS_BETWEEN_LOOKS = 1


class Backlog:
    def __init__(self, model: str, seconds: float) -> None:
        self._model, self._seconds = model, seconds
        self._taken, self._looked_at = 0, float("-inf")
        self._sightings: deque[tuple[int, float]] = deque()
        """The number of the last request that was waiting at a moment, and that moment."""

    def take(self, count: int) -> Overloaded | None:
        """Counts a batch's requests. Returns their refusal if all their callers have given up."""
        self._taken += count
        if time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            waiting, self._looked_at = self._waiting(), time.monotonic()
            self._sightings.append((self._taken + waiting, self._looked_at))
        while self._sightings and self._sightings[0][0] < self._taken:
            self._sightings.popleft()
        if self._sightings and time.monotonic() - self._sightings[0][1] > self._seconds:
            return Overloaded(
                f"The request waited for over {self._seconds} s, after which this endpoint cuts "
                "requests off, so it was not run. Add instances, or send fewer requests at once."
            )
        return None

    def _waiting(self) -> int:
        """0 if it is unknown, or if other workers take from the same queue."""
        with suppress(OSError, HTTPException, ValueError, LookupError):
            link = HTTPConnection("127.0.0.1", frontend.management_port(), timeout=2)
            with closing(link):
                link.request("GET", f"/models/{quote(self._model)}")
                model = json.load(link.getresponse())[0]
            return model["jobQueueStatus"]["pendingRequests"] * (len(model["workers"]) == 1)
        return 0
