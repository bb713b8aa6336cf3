"""The request that a script is answering: its picture, and the check that no frame is lost."""

from __future__ import annotations

import base64
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from ..blobs import sniff
from ..clips.formats import VIDEO_TYPES, is_clip, moving_format
from ..core.limits import Limits
from ..core.settings import Settings
from ..core.traits import Traits
from ..errors import BadRequest
from ..images.decode import unwrapped
from ..images.picture import Picture
from ..images.reading import check_one_frame, read_picture
from ..wire.body import Blob, unwrap
from ..wire.options import Names, given_in, request_choices

_STARTS = [b"GIF", b"\x89PN", b"RIF", b"II*", b"II+", b"MM\0", b"\0\0\0"]
_MARKS = [b"\x93NUMPY", *map(base64.b64encode, _STARTS)]
"""A body that wraps a file of several frames has one of these, so others need no parsing."""


@dataclass
class ScriptRequest:
    body: Blob | str
    headers: Mapping[str, str] | None = None
    """With lower-case names. None if the hooks are called with no server around them."""
    max_pixels: int = Settings.max_pixels
    borrowed: list[str] = field(default_factory=list)
    """The calls that it has made of pixserve's own `decode`, `input_fn` and `predict_fn`."""
    trail: tuple[Picture, Any] | None = None
    """Of a clip: a copy of the last picture that those gave, and the model that made it."""

    @cached_property
    def _file(self) -> tuple[Blob, Mapping[str, object]]:
        body = self.body.encode("utf-8", "replace") if isinstance(self.body, str) else self.body
        if not sniff.image_format(bytes(body[:4096])) and not any(m in body for m in _MARKS):
            return b"", {}
        return _file_in(body)

    def clip(self, accept: str = "") -> Blob | None:
        """Its file of several frames or pages, unless the caller asks for a still or the first.

        A video does not count, since no library reads a video's first frame by accident.
        """
        file, beside = self._file
        if not (moving := moving_format(file)) or moving in VIDEO_TYPES:
            return None
        headers = {"accept": accept} if self.headers is None else self.headers
        given = given_in(beside, headers, Names())[0]
        if str(given.get("frames")).lower() == "first":
            return None
        with suppress(BadRequest):  # a script may know other formats
            asked = {"format": given.get("format")}, {"accept": headers.get("accept", "")}
            options = request_choices(*asked, moving=moving).options
            if options.format != "json" and not is_clip(moving, options):
                return None
        return file

    def check(self, reply: object, accept: str = "") -> None:
        """Raises if every frame was due, and the reply was made from one."""
        if not self.clip(accept):
            return
        is_encoded = isinstance(reply, bytes | bytearray | str | dict | list)
        file = _file_in(reply)[0] if is_encoded else b""
        is_picture = isinstance(reply, Picture | Image.Image) or sniff.image_format(file[:4096])
        saw_one = self.borrowed and self.borrowed.count("predict_fn") < 2
        if not moving_format(file) and (is_picture or saw_one):
            raise BadRequest(
                "The file has several frames or pages, and the script answers with one. To allow "
                "that, give frames=first, or accept only a still format such as image/png."
            )

    def find_clip_in(self, body: Blob | str) -> None:
        """For `decode`, which may be given only a part of the request."""
        inner = ScriptRequest(body)._file
        self._file = inner[0], {**self._file[1], **inner[1]}


CURRENT = ContextVar[ScriptRequest | None]("request", default=None)
"""SageMaker's hooks take no request, so pixserve's own find it here."""


@contextmanager
def answering(
    body: Blob | str, headers: Mapping[str, str], max_pixels: int = Settings.max_pixels
) -> Iterator[ScriptRequest]:
    """Whatever calls a script's hooks surrounds them with this, and has it check the reply."""
    token = CURRENT.set(request := ScriptRequest(body, headers, max_pixels))
    try:
        yield request
    finally:
        CURRENT.reset(token)


def decode(
    payload: Blob | str,
    max_side: int | None = None,
    *,
    frames: str | None = None,
    keep_depth: bool = False,
) -> Picture:
    """For a script: the upright sRGB picture in a request's body, as a model would get it.

    The body is any image file, npy, or base64 in JSON. The picture has 8 bits unless `keep_depth`.
    """
    request, free = CURRENT.get(), sys.maxsize
    most = request.max_pixels if request else Settings.max_pixels
    settings = Settings(max_pixels=most, max_output_pixels=free, max_bytes=free)
    picture = read_picture(unwrap({"body": payload})[0], Limits(settings, Traits("0..1")), max_side)
    if not request:
        check_one_frame(picture, frames)
    elif frames != "first":
        request.borrowed.append("decode")
        if picture.frames > 1:
            request.find_clip_in(payload)
    return picture if keep_depth else picture.with_depth(np.dtype(np.uint8))


def _file_in(body: object) -> tuple[bytes, Mapping[str, object]]:
    with suppress(BadRequest):
        file, beside = unwrap({"body": body})
        return bytes(unwrapped(file)), beside
    return b"", {}
