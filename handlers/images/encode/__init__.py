"""A `Picture` in, a file's bytes out. The files carry no profile, which viewers take as sRGB."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...core.options import FORMATS
from ...errors import BadRequest
from ..picture import Picture
from . import lossy, npy, png

__all__ = ["MEDIA_TYPES", "Encoding", "encode"]

MEDIA_TYPES = {name: FORMATS[name] for name in ("png", "jpeg", "webp", "npy")}

Finish = Callable[[int, Callable[[], None]], bytes]
"""It takes `encode`'s `threads` and `pause`."""


@dataclass(frozen=True)
class Encoding:
    """A result whose file a GPU has begun, in the format and quality of its call's options."""

    width: int
    height: int
    notes: Mapping[str, str]
    finish: Finish


def encode(
    picture: Picture | Encoding,
    format: str,
    quality: int | None = None,
    threads: int = 1,
    pause: Callable[[], None] = lambda: None,
) -> bytes:
    """`quality` (1 to 100) is for JPEG and WebP.

    `threads` and `pause`, which is called now and then, are for PNG and JPEG. They change no byte.
    """
    if format not in MEDIA_TYPES:
        raise BadRequest(f"That output format is unknown. Ask for {', '.join(MEDIA_TYPES)}.")
    if quality is not None and not 1 <= quality <= 100:
        raise BadRequest(f"The quality is {quality}. Ask for 1 to 100.")
    if isinstance(picture, Encoding):
        return picture.finish(threads, pause)
    if format == "png":
        return png.write(picture, threads, pause)
    if format == "npy":
        return npy.write(picture)
    if format == "jpeg":
        return lossy.write_jpeg(picture, quality or lossy.DEFAULT_QUALITY, threads, pause)
    return lossy.write_webp(picture, quality or lossy.DEFAULT_QUALITY)
