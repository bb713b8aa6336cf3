"""Models that are given as a URL."""

from __future__ import annotations

from pathlib import Path

from ..handlers.errors import ModelError
from ..handlers.values import quoted


def is_remote(text: str) -> bool:
    return "://" in text


def fetch(text: str) -> Path:
    raise ModelError(f"{quoted(text)} is a URL. Download the file, and give its path.")
