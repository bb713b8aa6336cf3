"""Says what a result is made from, so that a later run can tell whether it still holds."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..handlers.core.settings import Settings
from ..handlers.host.files import content_digest
from ..handlers.host.machine import host_memory
from ..handlers.loading.source import Source
from .journal import Record
from .plan import RunItem, RunPlan


class Recipes:
    """An input is known by its content. Its path, size and time may all be another file's."""

    def __init__(self, plan: RunPlan, source: Source, settings: Settings) -> None:
        # A parameter may be the path of a file whose name does not say so.
        paths = (Path(value) for value in plan.params.values() if isinstance(value, str))
        given = sorted(plan.params.items()), list(map(content_digest, paths))
        self.follows_script = bool(source.script and plan.is_format_open)
        """Whether each result has the format that a script gives it."""
        fingerprint = source.fingerprint(settings)
        self._setup = _digest(fingerprint, plan.options, self.follows_script, given)
        self._as_found = {item: _status(item.source) for item in plan.items}
        self._contents: dict[RunItem, str] = {}
        share = f"{host_memory() / 2**30:.0f} GiB for {settings.workers or 'all'} workers"
        self.room = {"memory_mb": settings.memory_mb or share, "tiles": settings.tiles}
        """What decides whether a picture runs in tiles."""

    def record(self, item: RunItem, is_tiled: bool = False) -> Record:
        content = self._content(item)
        recipe = _digest(self._setup, item.format, item.is_clip, content)
        return Record(recipe, content, self.room if is_tiled else None)

    def holds(self, earlier: Record | None, item: RunItem) -> bool:
        if not (earlier and earlier.content) or self.may_be_exact_now(earlier.tiled_in):
            return False
        return earlier.recipe == self.record(item).recipe

    def may_be_exact_now(self, room: Mapping[str, Any] | None) -> bool:
        """Whether what ran in tiles with that room must run again."""
        if not room:
            return False
        then, now = room.get("memory_mb"), self.room["memory_mb"]
        has_more = now > then if isinstance(now, int) and isinstance(then, int) else now != then
        return has_more or bool(room.get("tiles") and not self.room["tiles"])

    def _content(self, item: RunItem) -> str:
        """It is read when it is first needed, so a first run starts at once."""
        if not isinstance(item.source, Path):
            return item.source.etag
        if item not in self._contents:
            digest = content_digest(item.source)
            is_sure = digest and _status(item.source) == self._as_found[item]
            # A pipe, or a file that changed during the run, must equal no later input.
            self._contents[item] = digest if digest and is_sure else secrets.token_hex(16)
        return self._contents[item]


def is_tiled(notes: Mapping[str, str]) -> bool:
    """A chain joins its steps' notes with semicolons."""
    return any(fit.startswith("tiles") for fit in notes.get("Fit", "").split("; "))


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _status(source: object) -> object:
    if isinstance(source, Path):
        with suppress(OSError):
            status = source.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
