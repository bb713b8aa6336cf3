"""Writes results into a folder or onto S3, and remembers what each one was made from."""

from __future__ import annotations

import filecmp
import hashlib
import io
import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..handlers.host.files import content_digest, put, stamp, write_atomically
from ..s3 import S3Object
from .places import Place, real

NAME = ".pixserve-run.jsonl"
FORMAT_VERSION = 3
"""An entry of version 1 or 2 knows neither its input nor its result by content."""

_RECIPE, _INPUT, _TILED = "pixserve-recipe-1", "pixserve-input-2", "pixserve-tiled-1"
"""The keys of a result's metadata on S3, each of which ends in its format's version."""
_ROUNDING = 3
"""The levels by which two runtimes' results of one picture differ."""


@dataclass(frozen=True)
class Record:
    """What one result was made from."""

    recipe: str
    content: str | None = None
    """The input's digest."""
    tiled_in: Mapping[str, Any] | None = None
    """The memory that it had, if that made it run in tiles."""


class Journal(ABC):
    @abstractmethod
    def record_of(self, place: object) -> Record | None:
        """None unless this file is one of our results, unchanged since."""

    @abstractmethod
    def write(
        self, target: Any, content: bytes | Path, record: Record, other_names: Iterator[str]
    ) -> Place | None:
        """Returns where a file that lay in the result's place went, under one of `other_names`."""

    def adopt(self, target: Any, content: bytes | Path, record: Record) -> bool:
        """Keeps the result of an old entry as it is, if it proves to be the one just made."""
        return False

    @property
    def folders(self) -> set[Path]:
        """The local ones that it has written to."""
        return set()


class S3Journal(Journal):
    """A result's own metadata says what it was made from."""

    def __init__(self, folder: S3Object) -> None:
        self._there = {found for found, _ in folder.walk()}

    def record_of(self, place: object) -> Record | None:
        found = place.look_up() if isinstance(place, S3Object) and place in self._there else None
        if not found or _RECIPE not in (facts := found.metadata):
            return None
        return Record(facts[_RECIPE], facts.get(_INPUT), json.loads(facts.get(_TILED, "null")))

    def write(
        self, target: S3Object, content: bytes | Path, record: Record, other_names: Iterator[str]
    ) -> S3Object | None:
        kept, there = None, self._look_up(target)
        # A file is sent in parts, whose ETag is no digest of the whole.
        own = isinstance(content, bytes) and hashlib.md5(content, usedforsecurity=False).hexdigest()
        if there and there.etag != own and there.metadata.get(_INPUT) != record.content:
            places = map(target.with_name, other_names)
            kept = next(
                place for place in places if (self._look_up(place) or there).etag == there.etag
            )
            target.copy_to(kept)
        tiled = {_TILED: json.dumps(record.tiled_in)} if record.tiled_in else {}
        target.write(content, {_RECIPE: record.recipe, _INPUT: record.content or "", **tiled})
        return kept

    def _look_up(self, place: S3Object) -> S3Object | None:
        """Somebody else may have written there since the run began."""
        return place.look_up(may_be_denied=place not in self._there)


class FolderJournal(Journal):
    """One JSON object a line, appended, so that an interruption costs at most its last line."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._moving = real(folder), threading.Lock()
        self._entries: dict[str, dict[str, Any]] = {}
        with suppress(OSError):
            for line in (folder / NAME).read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    entry = json.loads(line)
                    if entry["version"] in range(1, FORMAT_VERSION + 1) and entry["recipe"]:
                        self._entries[entry["output"]] = entry

    @property
    def folders(self) -> set[Path]:
        return {self._folder, *((self._folder / str(key)).parent for key in self._entries)}

    def record_of(self, place: object) -> Record | None:
        if not (entry := self._entry(place)):
            return None
        return Record(entry["recipe"], entry.get("content"), entry.get("tiled_in"))

    def adopt(self, target: Path, content: bytes | Path, record: Record) -> bool:
        earlier = self.record_of(target)
        if not earlier or earlier.content:
            return False
        if _would_be_lost(target, content) and not _look_alike(target, content):
            return False
        self._record(target, asdict(record) | {"result": content_digest(target)})
        return True

    def write(
        self, target: Path, content: bytes | Path, record: Record, other_names: Iterator[str]
    ) -> Path | None:
        kept = None
        with write_atomically(target) as file:
            put(content, file)
            file.flush()  # so that nothing is moved for a result that finds no room
            earlier = self.record_of(target)
            is_of_this_input = earlier and earlier.content == record.content
            if not is_of_this_input and _would_be_lost(target, content):
                kept = self._move_aside(target, other_names)
        self._record(target, asdict(record) | {"result": content_digest(target)})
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

    def _record(self, path: Path, facts: dict[str, Any]) -> None:
        place = {"output": self._key(path), "written": stamp(path), "changed": _changed(path)}
        self._entries[self._key(path)] = entry = facts | {"version": FORMAT_VERSION} | place
        # Without its entry a file is only made again.
        with suppress(OSError), (self._folder / NAME).open("a") as file:
            file.write("\n" + json.dumps(entry))

    def _entry(self, path: object) -> dict[str, Any] | None:
        if not isinstance(path, Path) or not (entry := self._entries.get(self._key(path))):
            return None
        is_untouched = entry.get("written") == stamp(path)
        if not entry.get("result"):
            return entry if is_untouched else None
        # A program can set a file's time of writing, but not that of its last change.
        if is_untouched and entry.get("changed") == _changed(path):
            return entry
        return entry if not path.is_symlink() and entry["result"] == content_digest(path) else None

    def _key(self, path: Path) -> str:
        # A link in the file's own place is not the file that it points to.
        path, folder = real(path.parent) / path.name, self._folder
        return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)


def _changed(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_ctime_ns
    return None


def _look_alike(target: Path, content: bytes | Path) -> bool:
    """Whether they are one still picture, but for rounding."""
    made = content if isinstance(content, Path) else io.BytesIO(content)
    with suppress(Exception), Image.open(target) as old, Image.open(made) as new:
        kinds = [(each.size, each.mode, getattr(each, "n_frames", 1)) for each in (old, new)]
        if kinds[0] == kinds[1] and kinds[0][2] == 1 and old.mode != "P" and old.info == new.info:
            first, second = np.asarray(old), np.asarray(new)
            return bool((np.maximum(first, second) - np.minimum(first, second)).max() <= _ROUNDING)
    return False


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
