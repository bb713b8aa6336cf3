"""Reads a log's lines from a file in any usual form, from stdin, or from CloudWatch."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path

from ..handlers.blobs.text import as_text
from ..handlers.errors import FileError

_ENDPOINT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}")
_MOST_BYTES = 2**29


def read_log(target: str, region: str | None = None) -> list[str]:
    if not Path(target).exists() and _ENDPOINT_NAME.fullmatch(target):
        from .cloudwatch import endpoint_log

        return endpoint_log(target, region=region)
    try:
        raw = sys.stdin.buffer.read() if target == "-" else Path(target).read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(_MOST_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "it is cut off or damaged"
        raise FileError(
            f"Cannot read {target}: {reason}. Give a log file, - for stdin, or an endpoint's name."
        ) from None
    return [line for message in _messages(as_text(raw)) for line in message.splitlines()]


def _messages(text: str) -> list[str]:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        export = json.loads(text)
        events = export["events"] if isinstance(export, dict) else export
        return [str(event.get("@message") or event["message"]) for event in events]
    if re.match(r'"?@?timestamp"?,', text):
        with suppress(KeyError, csv.Error):
            rows = csv.DictReader(io.StringIO(text, newline=""))
            return [row.get("@message") or row["message"] or "" for row in rows]
    return [text]
