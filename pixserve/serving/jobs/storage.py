"""Where jobs' files lie: the interface, and a folder. Every method blocks.

A key is a job's id, a slash and a file's name. One that does not exist raises `FileNotFoundError`.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol

from ...handlers.host.files import put, write_atomically
from .record import Stamp


class Storage(Protocol):
    def put(self, key: str, source: Path) -> None:
        """Returns once the file would outlive a power cut. No one ever sees a part of it."""

    def open(self, key: str, start: int = 0) -> IO[bytes]: ...

    def stat(self, key: str) -> Stamp: ...

    def names(self, prefix: str) -> list[str]:
        """Those of a job's files or, for an empty prefix, the jobs' ids."""

    def remove(self, prefix: str, names: Collection[str] | None = None) -> None:
        """Removes these files of a job, or else all."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def put(self, key: str, source: Path) -> None:
        target = self.root / key
        if source == target:
            flush(target)
        else:
            target.parent.mkdir(0o700, exist_ok=True)
            with write_atomically(target) as file:
                put(source, file)
        flush(target.parent, self.root)

    def open(self, key: str, start: int = 0) -> IO[bytes]:
        (file := (self.root / key).open("rb")).seek(start)
        return file

    def stat(self, key: str) -> Stamp:
        status = (self.root / key).stat()
        return Stamp(status.st_size, status.st_mtime_ns)

    def names(self, prefix: str) -> list[str]:
        with suppress(FileNotFoundError):
            return [path.name for path in (self.root / prefix).iterdir()]
        return []

    def remove(self, prefix: str, names: Collection[str] | None = None) -> None:
        for name in names or ():
            (self.root / prefix / name).unlink(missing_ok=True)
        if names is None:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.root / prefix)
                flush(self.root)


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
