"""A `Picture` in, a file's bytes out. The files carry no profile, which viewers take as sRGB."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...core.options import FORMATS, Options
from ...errors import BadRequest
from ..picture import Picture
from . import lossy, npy, png, sizing, tiff

__all__ = ["MEDIA_TYPES", "Encoding", "encode", "encode_as"]

MEDIA_TYPES = {name: FORMATS[name] for name in ("png", "jpeg", "webp", "npy", "avif", "tiff")}

Finish = Callable[[int, Callable[[], None]], bytes]
"""It takes `encode`'s `threads` and `pause`."""


@dataclass(frozen=True)
class Encoding:
    """A result whose file its model has begun, in the format and quality of its call's options."""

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
    """`quality` (1 to 100) is for the lossy formats.

    `threads` and `pause`, which is called now and then, change no byte.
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
    if format == "tiff":
        return tiff.write(picture, threads, pause)
    if format == "avif":
        return lossy.write_avif(picture.to_pil(), quality, threads, **lossy.kept(picture))
    if format == "jpeg":
        return lossy.write_jpeg(picture, quality or lossy.DEFAULT_QUALITY, threads, pause)
    return lossy.write_webp(picture, quality or lossy.DEFAULT_QUALITY)


def encode_as(
    picture: Picture | Encoding,
    options: Options,
    threads: int = 1,
    pause: Callable[[], None] = lambda: None,
) -> tuple[bytes, Mapping[str, str]]:
    """The file that a request's options ask for, and the notes for the caller."""
    format = "png" if options.format == "json" else options.format
    if not options.target_bytes:
        return encode(picture, format, options.quality, threads, pause), picture.notes

    def write(picture: Picture, quality: int) -> bytes:
        pause()
        return encode(picture, format, quality, threads, pause)

    assert isinstance(picture, Picture)
    file, quality = sizing.best_within(options.target_bytes, picture, write, options.quality or 100)
    return file, {**picture.notes, "Quality": str(quality)}
