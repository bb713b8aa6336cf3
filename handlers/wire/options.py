"""What one request may choose: format, quality and max_side."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress

from ..core import values
from ..core.model import Options
from ..errors import BadRequest, NotAcceptable
from ..images.encode import MEDIA_TYPES

_PARSERS = {
    "format": values.one_of(*MEDIA_TYPES, "json", jpg="jpeg"),
    "quality": values.whole_number(1, 100),
    "max_side": values.whole_number(1),
}
OPTION_NAMES = frozenset(_PARSERS)

_HEADER_PREFIX = "x-pixserve-"
_SAGEMAKER_HEADER = "x-amzn-sagemaker-custom-attributes"
_ALSO_CALLED = {"image/jpg": "image/jpeg", "application/octet-stream": "image/png"}


def parse_options(given: Mapping[str, object]) -> Options:
    parsed = {}
    for name, value in given.items():
        if name not in _PARSERS:
            raise BadRequest(
                f"There is no option {values.quoted(name)}. {values.nearest(name, _PARSERS)}"
            )
        if isinstance(value, bytes | bytearray):
            value = value[:100].decode("utf-8", "replace")
        if value is None or value == "":  # an empty box in a form
            continue
        try:
            parsed[name] = _PARSERS[name](value)
        except ValueError as expected:
            raise BadRequest(
                f"The option {name} is {values.quoted(value)}, but must be {expected}."
            ) from None
    return Options(**parsed)


def request_options(in_body: Mapping[str, object], headers: Mapping[str, str]) -> Options:
    """`headers` has lower-case names. The body outranks headers, and both outrank Accept."""
    attributes = re.findall(r"([\w-]+)\s*=\s*([^,;&\s]*)", headers.get(_SAGEMAKER_HEADER, ""))
    # Custom attributes also carry the caller's own data, so unknown names there are left alone.
    given = {values.key_name(k): v for k, v in attributes if values.key_name(k) in OPTION_NAMES}
    for name, value in headers.items():
        if name.startswith(_HEADER_PREFIX):
            given[values.key_name(name.removeprefix(_HEADER_PREFIX))] = value
    given |= in_body
    if not given.get("format"):
        given["format"] = _negotiate(headers.get("accept", ""))
    return parse_options(given)


def accept_rank(accept: str, media_type: str) -> tuple[float, bool]:
    """The weight that Accept gives a type, and whether it names that very type."""
    weights = {}
    for entry in filter(str.strip, accept.lower().split(",")):
        named, *parameters = (part.strip() for part in entry.split(";"))
        weights[named] = 1.0
        for parameter in (p for p in parameters if p.startswith("q=")):
            with suppress(ValueError):
                weights[named] = float(parameter[2:])
    patterns = (media_type, f"{media_type.split('/')[0]}/*", "*/*", "*")
    return next(
        (weights[p] for p in patterns if p in weights), float(not weights)
    ), media_type in weights


def _negotiate(accept: str) -> str:
    plain = accept.lower()
    for other, media_type in _ALSO_CALLED.items():
        plain = plain.replace(other, media_type)
    ranks = {name: accept_rank(plain, media_type) for name, media_type in MEDIA_TYPES.items()}
    best = max(ranks, key=ranks.__getitem__)
    if ranks[best][0] > 0:
        return best
    # Many clients list JSON first out of habit, so it is used only when no image will do.
    if accept_rank(plain, "application/json")[0] > 0:
        return "json"
    raise NotAcceptable(
        f"Accept is {values.quoted(accept)}, which allows no format that the server makes. "
        f"Accept one of {', '.join(MEDIA_TYPES.values())} or application/json."
    )
