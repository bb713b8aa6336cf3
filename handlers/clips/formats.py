"""The formats that hold more than one frame, and when a file is run as a clip."""

from __future__ import annotations

import struct
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from mmap import ACCESS_READ, mmap
from pathlib import Path

from ..blobs import sniff
from ..core.model import Options
from ..core.options import FORMATS
from ..errors import BadRequest, TooLarge, UnsupportedMedia, install_hint
from ..images.decode import gif, png, tiff_tags
from ..images.decode.raster import Damaged
from ..images.encode import MEDIA_TYPES

VIDEO_TYPES = {name: kind for name, kind in FORMATS.items() if kind.startswith("video/")}
_FIRST_FRAME_ONLY = ("png", "jpeg", "webp", "npy")
FOR_EVERY_FRAME = {name: kind for name, kind in FORMATS.items() if name not in _FIRST_FRAME_ONLY}
"""To ask for one of these is to ask for every frame."""
CLIP_TYPES = {"png": MEDIA_TYPES["png"], "webp": MEDIA_TYPES["webp"], **FOR_EVERY_FRAME}
ALL_TYPES = FORMATS
SUFFIXES = {name: f".{name}" for name in [*ALL_TYPES, "json"]} | {"jpeg": ".jpg"}
BY_SUFFIX = {suffix: name for name, suffix in SUFFIXES.items()} | {".jpeg": "jpeg", ".tif": "tiff"}
VIDEO_SUFFIXES = frozenset(
    f".{name}"
    for names in (
        "mp4 m4v mov qt 3gp 3g2 f4v webm mkv avi divx wmv asf flv mxf dv ogv rm rmvb y4m",
        "mpg mpeg m1v m2v vob vro ts mts m2ts m2t mod tod",
    )
    for name in names.split()
)

_SNIFFED_BYTES = 4096


def moving_format(file: bytes | bytearray | memoryview | mmap) -> str | None:
    """The format in which a video, an animation or a TIFF of several pages comes back, or None.

    It needs the whole file, or as much as `bytes_to_tell` says, but looks at little of it.
    """
    view = memoryview(file)
    head = bytes(view[:_SNIFFED_BYTES])
    kind = sniff.image_format(head)
    with suppress(IndexError, struct.error, Damaged, TooLarge):  # the decoder names the fault
        if (
            (kind == "gif" and any(islice((b for b in gif.blocks(view) if b[0] in b","), 1, 2)))
            or (kind == "tiff" and any(islice(tiff_tags.pages(view), 1, 2)))
            or (kind == "png" and _is_apng(view))
            or (kind == "webp" and head[12:16] == b"VP8X" and head[20] & 2)
            or (kind == "avif" and b"avis" in head[: int.from_bytes(head[:4], "big")][:1024])
        ):
            return kind
    return sniff.video_format(head)


def moving_format_at(path: Path, start: int = 0, end: int | None = None) -> str | None:
    """Of a file on disk, or of a part of one."""
    with path.open("rb") as file, suppress(ValueError):  # an empty file cannot be mapped
        return moving_format(memoryview(mmap(file.fileno(), 0, access=ACCESS_READ))[start:end])
    return None


def bytes_to_tell(head: bytes) -> int:
    """How much of a file with this start `moving_format` needs, for where reading is slow."""
    kind = sniff.image_format(head)
    is_open = kind == "png" and _first_of_control_and_pixels(memoryview(head)) is None
    return sys.maxsize if is_open or kind in {"gif", "tiff"} else len(head)


def _is_apng(file: memoryview) -> bool:
    return _first_of_control_and_pixels(file) == b"acTL"


def _first_of_control_and_pixels(file: memoryview) -> bytes | None:
    position = 8
    for _ in range(png.MOST_CHUNKS):
        size, name = bytes(file[position : position + 4]), bytes(file[position + 4 : position + 8])
        if name in {b"acTL", b"IDAT", b""}:
            return name or None
        position += 12 + int.from_bytes(size, "big")
    return None


def in_own_format(options: Options, own: str | None) -> Options:
    """For a caller who names no format: a file that moves comes back whole, in its own."""
    if not own or options.frames == "first":
        return options
    return replace(options, format=own, frames="all")


def runs_every_frame(options: Options, own: str | None = None) -> bool:
    """WebP is a still format for a video or for pages, but not for an animation."""
    is_animated_webp = options.format == "webp" and own in {"gif", "png", "webp", "avif"}
    is_implied = options.format in FOR_EVERY_FRAME or is_animated_webp
    return options.frames == "all" or (not options.frames and is_implied)


def is_clip(own: str | None, options: Options) -> bool:
    """Whether a file of this moving format needs a `Conversion`. A video always does."""
    if own in VIDEO_TYPES and options.format == "json":
        raise BadRequest(f"A video cannot come back as JSON. Ask for {own}, or png for one frame.")
    if options.format == "json":
        return False
    if own and options.frames == "all" and options.format not in CLIP_TYPES:
        raise BadRequest(
            f"frames=all asks for every frame, and {options.format} holds one. "
            f"Ask for one of the formats {', '.join(CLIP_TYPES)}."
        )
    return (
        own in VIDEO_TYPES
        or options.format not in MEDIA_TYPES
        or (bool(own) and runs_every_frame(options, own))
    )


def need_pyav() -> None:
    if not find_spec("av"):
        raise UnsupportedMedia(f"Video needs PyAV. {install_hint('video', 'av')}")
