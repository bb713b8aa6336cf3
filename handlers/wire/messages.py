"""A request and a reply, free of any server's types."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..encode import MEDIA_TYPES, encode
from ..errors import PixserveError
from ..picture import Picture
from .options import Options


@dataclass(frozen=True)
class Request:
    fields: Mapping[str, object]
    """A form's fields, or `{"body": ...}`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """With lower-case names."""


@dataclass
class Usage:
    """What answering one request took."""

    milliseconds: dict[str, float] = field(default_factory=dict)
    input_pixels: int = 0
    output_pixels: int = 0


@dataclass
class Reply:
    body: bytes
    content_type: str
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    error: PixserveError | None = None
    usage: Usage = field(default_factory=Usage)


def image_reply(picture: Picture, options: Options, threads: int) -> Reply:
    headers = {f"X-Pixserve-{name}": text for name, text in picture.notes.items()}
    if options.format != "json":
        body = encode(picture, options.format, options.quality, threads)
        return Reply(body, MEDIA_TYPES[options.format], headers=headers)
    envelope = {
        "content_type": MEDIA_TYPES["png"],
        "width": picture.width,
        "height": picture.height,
        "image": base64.b64encode(encode(picture, "png", None, threads)).decode(),
    }
    return Reply(json.dumps(envelope).encode(), "application/json", headers=headers)


def error_reply(error: PixserveError) -> Reply:
    body = json.dumps(error.as_json()).encode()
    return Reply(body, "application/json", error.status, error=error)
