"""Writes results into an output folder, and remembers what each one was made from."""

from __future__ import annotations

import filecmp
import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..handlers.core.files import put, stamp, write_atomically

NAME = ".pixserve-run.jsonl"
FORMAT_VERSION = 2
"""An entry of version 1 lacks `input`."""


class Journal:
    """One JSON object a line, appended, so that an interruption costs at most its last line."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._moving = folder, threading.Lock()
        self._entries: dict[str, dict[str, object]] = {}
        with suppress(OSError):
            for line in (folder / NAME).read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    entry = json.loads(line)
                    if entry["version"] in {1, FORMAT_VERSION}:
                        self._entries[entry["output"]] = entry

    def wrote(self, path: object) -> bool:
        """Whether this file is one of our results, unchanged since."""
        return self._entry(path) is not None

    def is_current(self, target: object, recipe: str) -> bool:
        return (self._entry(target) or {}).get("recipe") == recipe

    def write(
        self,
        target: Path,
        content: bytes | Path,
        source: Any,
        recipe: str,
        other_names: Iterator[str],
    ) -> Path | None:
        """Returns where a file that lay in the result's place went, under one of `other_names`."""
        origin, kept = self._origin(source), None
        with write_atomically(target) as file:
            put(content, file)
            file.flush()  # so that nothing is moved for a result that finds no room
            is_earlier_result = (self._entry(target) or {}).get("input") == origin
            if not is_earlier_result and _would_be_lost(target, content):
                kept = self._move_aside(target, other_names)
        self._record(target, {"input": origin, "recipe": recipe})
        return kept

    def _move_aside(self, target: Path, other_names: Iterator[str]) -> Path:
        entry = self._entry(target)
        with self._moving:
            places = map(target.with_name, other_names)
            # Runs that take turns in one folder would otherwise pile up copies.
            kept = next(p for p in places if not os.path.lexists(p) or _are_equal(p, target))
            if not os.path.lexists(kept):
                target.rename(kept)
                if entry:  # it is still a result, and so no input
                    self._record(kept, entry)
        return kept

    def _record(self, path: Path, facts: dict[str, object]) -> None:
        entry = facts | {
            "version": FORMAT_VERSION,
            "output": self._key(path),
            "written": stamp(path),
        }
        # Without its entry a file is only made again.
        with suppress(OSError), (self._folder / NAME).open("a") as file:
            file.write("\n" + json.dumps(entry))

    def _entry(self, path: object) -> dict[str, object] | None:
        if not isinstance(path, Path):
            return None
        entry = self._entries.get(self._key(path))
        return entry if entry and entry.get("written") == stamp(path) else None

    def _origin(self, source: Any) -> str:
        """Relative, so that it still holds when the inputs and the results are moved together."""
        if not isinstance(source, Path):
            return str(source)
        return os.path.relpath(source.resolve(), self._folder.resolve())

    def _key(self, path: Path) -> str:
        # A link in the file's own place is not the file that it points to.
        path, folder = path.parent.resolve() / path.name, self._folder.resolve()
        return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)


def _would_be_lost(target: Path, content: bytes | Path) -> bool:
    if target.is_symlink():
        return True
    if isinstance(content, Path):
        return target.is_file() and not _are_equal(target, content)
    try:
        status = target.stat()
        return target.is_file() and (
            status.st_size != len(content) or target.read_bytes() != content
        )
    except OSError:
        return os.path.lexists(target)


def _are_equal(first: Path, second: Path) -> bool:
    with suppress(OSError):
        are_links = first.is_symlink() or second.is_symlink()
        return not are_links and filecmp.cmp(first, second, shallow=False)
    return False
