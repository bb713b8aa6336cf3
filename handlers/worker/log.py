"""Marks our lines in a worker's output, and keeps users' text from starting a line of its own."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ..wire.headers import tag_for

if TYPE_CHECKING:  # this file must import nothing heavy
    from ..wire.messages import Request

PREFIX = "pixserve: "

_TAG = ContextVar("tag", default="")


@contextmanager
def about(*requests: Request) -> Iterator[None]:
    """Starts whatever this thread logs meanwhile with the ids of these requests."""
    token = _TAG.set(tag_for(request.headers for request in requests))
    try:
        yield
    finally:
        _TAG.reset(token)


def _tagged(record: logging.LogRecord) -> bool:
    if tag := _TAG.get():
        record.msg, record.args = tag + record.getMessage(), ()
    return True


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
        logger.addFilter(_tagged)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
