"""Turns the bytes of a file that a person saved into text."""

from __future__ import annotations

_EMPTY = (b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")  # the library misreads or warns of these
_ENCODINGS = ["utf-8", "cp1252", "latin-1"]  # the last takes any bytes, so nothing is guessed


def as_text(content: bytes) -> str:
    """Decodes UTF-8, UTF-16 with a BOM, or Windows-1252. It needs pixserve's dependencies."""
    from bs4 import UnicodeDammit

    if content in _EMPTY:
        return ""
    return str(UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup)
