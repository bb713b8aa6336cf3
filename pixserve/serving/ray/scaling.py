"""Decides how many replicas a model has. Serve cannot, since most requests do not pass it."""

from __future__ import annotations

import math
from collections import deque

_UP_SECONDS, _DOWN_SECONDS = 3, 120


class Scaler:
    def __init__(self, least: int, most: int) -> None:
        self._least, self._most, self._replicas = least, most, least
        self._needs = deque[tuple[float, int]]()

    def replicas_for(self, batches: float, now: float) -> int:
        """Call it often. A need must last a while to add replicas, and any need keeps them."""
        self._needs.append((now, min(max(math.ceil(batches), self._least), self._most)))
        while self._needs[0][0] < now - _DOWN_SECONDS:
            self._needs.popleft()
        lasting = min(need for when, need in self._needs if when >= now - _UP_SECONDS)
        self._replicas = min(max(self._replicas, lasting), max(need for _, need in self._needs))
        return self._replicas
