"""Writing files so that they are whole or absent, and the cache that holds some of them."""

from __future__ import annotations

import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import FileError

_CLUTTER = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints", ".venv"}


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` only if the block ends without an error."""
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")
    try:
        with writing(path):
            if path.exists() and not path.is_file() and not path.is_dir():
                with path.open("wb") as device:  # /dev/null or a pipe must not be replaced
                    yield device
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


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
    """A file's size and time of writing, which change when it does. None if it is absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def files_in(path: Path) -> list[Path]:
    """The file itself, or every file in the folder apart from caches and the like."""
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    return [f for f in found if f.is_file() and not _CLUTTER & set(f.relative_to(path).parts)]
