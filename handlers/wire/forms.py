"""Takes a multipart form apart, so that TorchServe's own decoder never has to."""

from __future__ import annotations

import re
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value
from itertools import pairwise
from typing import NamedTuple, Protocol

from ..errors import BadRequest

_MOST_PARTS = 100
_MOST_PARAMETERS = 32
_LONGEST_HEAD = 16 * 2**10
_BLANK_LINE = re.compile(rb"\r?\n\r?\n")


class Part(NamedTuple):
    name: str
    content_type: str
    content: bytes


class Span(NamedTuple):
    """Where a part's content lies in the body."""

    name: str
    content_type: str
    start: int
    end: int


class Body(Protocol):
    """Bytes, or a file that is too large for memory."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> bytes: ...
    def find(self, wanted: bytes, start: int, end: int, /) -> int: ...


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


def parts_of(body: bytes, content_type: str) -> list[Part]:
    """Returns a form's fields, or else the whole body as one part called `body`."""
    return [Part(name, kind, body[a:b]) for name, kind, a, b in spans_of(body, content_type)]


def spans_of(body: Body, content_type: str) -> list[Span]:
    whole = Span("body", content_type.partition(";")[0].strip(), 0, len(body))
    if not is_form(content_type):
        return [whole]
    try:
        parts = _split(body, whole._replace(name=""), _parsed(f"Content-Type: {content_type}"))
    except (ValueError, TypeError):  # what the email package raises on a broken `name*=`
        raise BadRequest(
            "A header of the form cannot be read. Let your HTTP client write the form, or send "
            "the image as the body."
        ) from None
    last = {part.name: index for index, part in enumerate(parts)}
    # A handler sees fields by name, and a repeated name must not hide the file before it.
    return [
        part if last[part.name] == index else part._replace(name=f"{part.name}[{index}]")
        for index, part in enumerate(parts)
    ]


def fields_of(parts: list[Part]) -> dict[str, bytes]:
    return {part.name: part.content for part in parts}


def _split(body: Body, outer: Span, head: Message) -> list[Span]:
    """The email package reads only the headers: it takes seconds over a large file's lines."""
    mark = b"--" + (head.get_boundary() or "\0").encode("latin-1", "replace")

    def is_at(place: int, text: bytes) -> bool:
        return body[place : min(place + len(text), outer.end)] == text

    starts, at = [outer.start] if is_at(outer.start, mark) else [], outer.start
    while len(starts) < _MOST_PARTS + 2 and (at := body.find(b"\n" + mark, at, outer.end) + 1):
        starts.append(at)
    parts: list[Span] = []
    for start, end in pairwise([*starts, 0]):
        if is_at(start, mark + b"--"):
            return parts
        lines = body[start : min(end, start + _LONGEST_HEAD)]
        if not (gap := _BLANK_LINE.search(lines)):
            break
        head = _parsed(lines[: gap.start()].partition(b"\n")[2].decode("utf-8", "replace"))
        name = collapse_rfc2231_value(head.get_param("name", outer.name, "content-disposition"))
        is_file = head.get_filename() is not None
        kind = head.get_content_type() if is_file and head["content-type"] else ""
        first = start + gap.end()
        part = Span(name, kind, first, max(first, end - 1 - is_at(end - 2, b"\r")))
        if head.get_content_maintype() == "multipart" and name and not outer.name:
            parts += _split(body, part, head)  # how older clients send several files as one
        else:
            parts.append(part)
        if len(parts) > _MOST_PARTS:
            raise BadRequest(f"The form has over {_MOST_PARTS} fields. Send one image a request.")
    raise BadRequest(
        "The multipart form is cut off, or lacks the boundary that Content-Type names. "
        "Let your HTTP client set that header, or send the image as the body."
    )


def _parsed(headers: str) -> Message:
    # The email package takes quadratic time over parameters.
    if headers.count(";") + headers.count("\n") > _MOST_PARAMETERS:
        raise BadRequest(
            f"A header of the form has over {_MOST_PARAMETERS} parameters or lines. Let your HTTP "
            "client write the form, or send the image as the body."
        )
    return HeaderParser().parsestr(headers)
