"""Writing a file so that it is either whole or absent."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import FileError


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` only if the block ends without an error."""
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")
    try:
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
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Make room there, or choose a path that you may write to."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
