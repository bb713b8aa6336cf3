"""The log of a server on either engine: a line a request, and a file that cannot fill a disk."""

from __future__ import annotations

import json
import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ...handlers.errors import FileError
from ..child import FIELDS

logger = logging.getLogger("pixserve")

FILE_BYTES = 10 * 2**20
OLD_FILES = 4
_LONGEST_TEXT = 400
_TAGGED = re.compile(r"\[(?P<request_id>[^ ]+)\] (?P<message>.*)", re.DOTALL)


def log_request(
    client: str,
    method: str,
    path: str,
    status: int,
    size: int,
    milliseconds: float,
    error_type: str = "",
    message: str = "",
    request_id: str = "",
    token: str = "",
) -> None:
    """`size` is that of the reply's body, and `token` a name. The query may hold anything, so it
    is dropped.
    """
    path, error_type, message = map(_escaped, (path.split("?")[0], error_type, message))
    line = " ".join(_escaped(word).replace(" ", "%20") for word in (client, method, path))
    line += f" {status} {size}B {milliseconds:.0f}ms"
    line += f" id={request_id}" * bool(request_id) + f" token={token}" * bool(token)
    line += f" {error_type}: {message}" * bool(error_type)
    fields = {"message": f"{method} {path} {status}", "client": client, "method": method}
    fields |= {"path": path, "request_id": request_id, "token": token}
    fields |= {"error_type": error_type, "error": message}
    numbers = {"status": status, "bytes": size, "milliseconds": round(milliseconds, 1)}
    given = {name: text for name, text in fields.items() if text} | numbers
    logger.info("%s %s", timestamp(time.time()), line, extra={FIELDS: given})


class JsonLines(logging.Formatter):
    """One object a line, in ASCII."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": timestamp(record.created), "level": record.levelname.lower()}
        entry["message"] = record.getMessage()
        if tagged := _TAGGED.fullmatch(entry["message"]):
            entry |= tagged.groupdict()
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, FIELDS, {}))


def timestamp(moment: float) -> str:
    when = datetime.fromtimestamp(moment, UTC)
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _escaped(text: str) -> str:
    if (text := text[:_LONGEST_TEXT]).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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
        file.setFormatter(handler.formatter)
    logger.addHandler(file)
    try:
        yield
    finally:
        logger.removeHandler(file)
        with suppress(OSError):  # the lines that found no room
            file.close()
        for handler, level in levels.items():
            handler.setLevel(level)
