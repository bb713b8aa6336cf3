"""Remembers, in an output folder, what each finished file was made from."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from ..handlers.core.files import stamp

NAME = ".pixserve-run.jsonl"
FORMAT_VERSION = 1


class Journal:
    """One JSON object a line, appended, so that an interruption costs at most its last line."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, dict[str, object]] = {}
        with suppress(OSError):
            for line in (folder / NAME).read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    if entry["version"] == FORMAT_VERSION:
                        self._entries[entry["output"]] = entry

    def wrote(self, path: object) -> bool:
        """Whether this file is one of our results, unchanged since."""
        return self._entry(path) is not None

    def is_current(self, target: object, recipe: str) -> bool:
        return (self._entry(target) or {}).get("recipe") == recipe

    def record(self, target: Path, recipe: str) -> None:
        entry = {
            "version": FORMAT_VERSION,
            "output": self._key(target),
            "recipe": recipe,
            "written": stamp(target),
        }
        # Without its entry a file is only made again.
        with suppress(OSError), (self._folder / NAME).open("a") as file:
            file.write("\n" + json.dumps(entry))

    def _entry(self, path: object) -> dict[str, object] | None:
        if not isinstance(path, Path):
            return None
        entry = self._entries.get(self._key(path))
        return entry if entry and entry.get("written") == stamp(path) else None

    def _key(self, path: Path) -> str:
        path, folder = path.resolve(), self._folder.resolve()
        return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else ""
