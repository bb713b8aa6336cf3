"""Marks our lines in a worker's output, and keeps users' text from starting a line of its own."""

from __future__ import annotations

import logging
import sys

PREFIX = "pixserve: "


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.getMessage())
        trace = self.formatException(record.exc_info).splitlines() if record.exc_info else []
        start = "" if record.levelno == logging.DEBUG else PREFIX
        return "\n  | ".join([start + text, *trace])


def start() -> None:
    logger = logging.getLogger("pixserve")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(_OneLine())
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
