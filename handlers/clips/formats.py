"""The formats that hold more than one frame, and when a file is run as a clip."""

from __future__ import annotations

import re
from importlib.util import find_spec

from ..core import sniff
from ..core.model import Options
from ..errors import BadRequest, UnsupportedMedia, install_hint
from ..images.encode import MEDIA_TYPES

VIDEO_TYPES = {
    "mp4": "video/mp4",
    "mov": "video/quicktime",
    "webm": "video/webm",
    "mkv": "video/x-matroska",
}
ONLY_FOR_CLIPS = {"gif": "image/gif", "apng": "image/apng", "avif": "image/avif", **VIDEO_TYPES}
"""To ask for one of these is to ask for every frame."""
CLIP_TYPES = {"png": MEDIA_TYPES["png"], "webp": MEDIA_TYPES["webp"], **ONLY_FOR_CLIPS}
ALL_TYPES = MEDIA_TYPES | CLIP_TYPES
SUFFIXES = {name: f".{name}" for name in [*ALL_TYPES, "json"]} | {"jpeg": ".jpg"}
BY_SUFFIX = {suffix: name for name, suffix in SUFFIXES.items()} | {".jpeg": "jpeg"}
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".qt", ".3gp", ".webm", ".mkv"})

HEAD_BYTES = 2**20
"""So much of a file's start shows whether it moves. A PNG may have a large profile first."""
_SNIFFED_BYTES = 4096
_CONTROL_OR_PIXELS = re.compile(rb"acTL|IDAT")


def moving_format(file: bytes | bytearray | memoryview) -> str | None:
    """The format of a video or an animation, from its start. None for anything else."""
    head = bytes(file[:_SNIFFED_BYTES])
    kind = sniff.image_format(head)
    is_animated = (
        kind == "gif"
        or (kind == "png" and _is_apng(file))
        or (kind == "webp" and head[12:16] == b"VP8X" and any(b & 2 for b in head[20:21]))
        or (kind == "avif" and b"avis" in head[: int.from_bytes(head[:4], "big")][:1024])
    )
    return kind if is_animated else sniff.video_format(head)


def _is_apng(file: bytes | bytearray | memoryview) -> bool:
    first = _CONTROL_OR_PIXELS.search(file, 0, HEAD_BYTES)
    return bool(first and first[0] == b"acTL")


def default_format(own: str | None, frames: str | None) -> str | None:
    """`own`, a file's moving format, if that is what it comes back in when none is asked for."""
    return own if frames == "all" or (own in VIDEO_TYPES and not frames) else None


def runs_every_frame(options: Options) -> bool:
    return options.frames == "all" or (not options.frames and options.format in ONLY_FOR_CLIPS)


def is_clip(own: str | None, options: Options) -> bool:
    """Whether a file of this moving format needs a `Conversion`. A video always does."""
    if own and options.frames == "all" and options.format not in CLIP_TYPES:
        raise BadRequest(
            f"frames=all asks for every frame, and {options.format} holds one. "
            f"Ask for one of the formats {', '.join(CLIP_TYPES)}."
        )
    if own in VIDEO_TYPES and options.format == "json":
        raise BadRequest(f"A video cannot come back as JSON. Ask for {own}, or png for one frame.")
    return (
        own in VIDEO_TYPES
        or options.format in ONLY_FOR_CLIPS
        or (bool(own) and runs_every_frame(options))
    )


def need_pyav() -> None:
    if not find_spec("av"):
        raise UnsupportedMedia(f"Video needs PyAV. {install_hint('video', 'av')}")
