"""Writing files so that they are whole or absent, and the cache that holds some of them."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from ..errors import FileError

_CLUTTER = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints", ".venv"}
_PARTIAL = re.compile(r"\..{1,50}\.[0-9a-f]{8}\.part", re.DOTALL)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` only if the block ends without an error."""
    with writing(path):
        if path.exists() and not path.is_file() and not path.is_dir():
            with path.open("wb") as device:  # /dev/null or a pipe must not be replaced
                yield device
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers_once(path.parent)
        with _partial_file(path) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)


@contextmanager
def _partial_file(path: Path) -> Iterator[BinaryIO]:
    """It is locked while its writer lives, which tells it from a leftover."""
    while True:
        partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")
        try:
            with partial.open("xb") as file:
                with suppress(OSError):  # some network disks have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # or it was taken for a leftover just before the lock
                    yield file
                    return
        finally:
            with suppress(OSError):
                partial.unlink()


def remove_leftovers(folder: Path) -> None:
    """Removes the partial files of writers that were killed."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _PARTIAL.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(OSError), open(entry, "r+b") as file:  # noqa: PTH123
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    Path(entry).unlink()


_remove_leftovers_once = lru_cache(256)(remove_leftovers)


def put(content: bytes | Path, file: BinaryIO) -> None:
    """Writes bytes, or else a file that may be too large for memory."""
    if isinstance(content, Path):
        with content.open("rb") as source:
            shutil.copyfileobj(source, file, 2**20)
    else:
        file.write(content)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Make room there, or choose a path that you may write to."
        ) from error


def cache_folder() -> Path:
    if chosen := os.environ.get("PIXSERVE_CACHE"):
        return Path(chosen)
    # Unlike Path.home, this cannot raise for a container's user who has no home.
    home_cache = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or home_cache, "pixserve")


def report_damage(path: Path) -> None:
    """Call it on finding no usable copy at `path`. Says nothing if there is none at all."""
    if os.path.lexists(path):
        logging.getLogger("pixserve").warning(
            "%s in the cache is damaged, and is being made again.", path
        )


def stamp(path: Path) -> list[int] | None:
    """A file's size and time of writing. None if it is absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def content_digest(path: Path) -> str | None:
    """None for a file that cannot be read, and for a pipe, which could be read only once."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def files_in(path: Path) -> list[Path]:
    """The file itself, or every file in the folder apart from caches and the like."""
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    return [f for f in found if f.is_file() and not _CLUTTER & set(f.relative_to(path).parts)]
