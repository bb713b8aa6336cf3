"""Trims what TorchServe's own code does in a worker for each request, which tiny pictures feel.

It applies only under our launcher, whose TorchServe is always 0.12.0.
"""

from __future__ import annotations

import logging
import socket
from functools import cache
from io import BufferedReader

from ts.protocol import otf_message_handler as protocol

_GAUGES = ("HandlerTime.", "PredictionTime.")
_SECONDS_BETWEEN_GAUGES = 0.25


def trim() -> None:
    protocol._retrieve_buffer = _read
    for handler in logging.getLogger().handlers:
        handler.addFilter(_FewerLines())


def _read(connection: socket.socket, size: int) -> bytearray:
    """TorchServe makes a system call for each length, name and value."""
    content = bytearray(size)
    if _buffered(connection).readinto(content) < size:
        raise SystemExit(0)  # the frontend has gone
    return content


@cache
def _buffered(connection: socket.socket) -> BufferedReader:
    return connection.makefile("rb")


class _FewerLines(logging.Filter):
    """Each line wakes the frontend. A gauge shows only its last value, so a few a second do."""

    def __init__(self) -> None:
        self._sent_at = dict.fromkeys(_GAUGES, 0.0)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.module == "otf_message_handler":
            return record.levelno > logging.INFO
        line = record.getMessage() if record.module == "caching_metric" else ""
        for gauge, sent_at in self._sent_at.items():
            if line.startswith(f"[METRICS]{gauge}"):
                if 0 <= record.created - sent_at < _SECONDS_BETWEEN_GAUGES:
                    return False
                self._sent_at[gauge] = record.created
        return True
