"""The log of a server on either engine: a line a request, and a file that cannot fill a disk."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ...handlers.errors import FileError

logger = logging.getLogger("pixserve")

FILE_BYTES = 10 * 2**20
OLD_FILES = 4
_LONGEST_TEXT = 400


def log_request(
    client: str,
    method: str,
    path: str,
    status: int,
    size: int,
    milliseconds: float,
    error_type: str = "",
    message: str = "",
) -> None:
    """`size` is that of the reply's body. The query is dropped: it may hold anything."""
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    words = [_escaped(word).replace(" ", "%20") for word in (client, method, path.split("?")[0])]
    error = f" {_escaped(error_type)}: {_escaped(message)}" if error_type else ""
    logger.info("%s %s %d %dB %.0fms%s", now, " ".join(words), status, size, milliseconds, error)


def _escaped(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_LONGEST_TEXT])


class _LogFile(RotatingFileHandler):
    """Says once that it cannot write, where the stock one prints a traceback for each line."""

    _complained = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._complained:
            self._complained = True
            with suppress(OSError):
                print(
                    f"Cannot write {self.baseFilename} ({sys.exc_info()[1]}). Serving goes on, "
                    "and the log resumes when there is room.",
                    file=sys.stderr,
                )


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """In place of the terminal, which still gets warnings."""
    try:
        file = _LogFile(path, "a", FILE_BYTES, OLD_FILES, "utf-8", errors="backslashreplace")
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}. Check `--log-file`.") from None
    levels = {handler: handler.level for handler in logger.handlers}
    for handler in levels:
        handler.setLevel(logging.WARNING)
    logger.addHandler(file)
    try:
        yield
    finally:
        logger.removeHandler(file)
        with suppress(OSError):  # the lines that found no room
            file.close()
        for handler, level in levels.items():
            handler.setLevel(level)
