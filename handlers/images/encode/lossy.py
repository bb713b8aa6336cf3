"""Writes JPEG, WebP and AVIF, at 8 bits, through Pillow."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from PIL import Image, features

from ...errors import TooLarge, UnsupportedMedia
from ..picture import Metadata, Picture, to_8_bits
from .rows import interleaved, mapped

DEFAULT_QUALITY = 90
_MAX_SIDE = {"JPEG": 65500, "WebP": 16383, "AVIF": 16384}
_AVIF_SPEED = 8
_STRIP_PIXELS = 1 << 19
_FRAME, _SCAN, _SCAN_HEADER_BYTES = b"\xff\xc0\0\x11\x08", b"\xff\xda", 14
_MOST_HEADER_BYTES = 1024
"""Of a strip with no metadata."""


def write_jpeg(picture: Picture, quality: int, threads: int, pause: Callable[[], None]) -> bytes:
    """Strips are encoded apart, and joined at restart markers. That changes no pixel."""
    _check_size(picture, "JPEG")
    # Halved chroma smears the thin coloured lines that generators draw.
    subsampling, block = ("4:4:4", 8) if quality >= DEFAULT_QUALITY else ("4:2:0", 16)
    count = math.ceil(picture.width * picture.height / _STRIP_PIXELS)
    height = math.ceil(picture.height / count / block) * block
    strips = [slice(top, top + height) for top in range(0, picture.height, height)]
    options = {"quality": quality, "subsampling": subsampling}

    def encoded(rows: slice, **more: Any) -> bytes:
        image = _on_white(picture, rows)
        with _memory_file() as file:
            image.save(file, "JPEG", **options, **more, **({} if rows.start else kept(picture)))
            file.seek(0)
            return file.read()

    if len(strips) == 1:
        return encoded(strips[0])
    work = partial(encoded, restart_marker_rows=height // block)
    first, *others = mapped(work, strips, threads, pause)
    # Neither marker can occur in a scan, so the last of each is the real one.
    at = first.rindex(_FRAME) + len(_FRAME)
    parts: list[Any] = [first[:at], picture.height.to_bytes(2, "big"), first[at + 2 : -2]]
    for number, strip in enumerate(others):
        scan = memoryview(strip)[
            strip.rindex(_SCAN, 0, _MOST_HEADER_BYTES) + _SCAN_HEADER_BYTES : -2
        ]
        parts += [bytes([0xFF, 0xD0 + number % 8]), scan]
    return b"".join([*parts, first[-2:]])


def write_webp(picture: Picture, quality: int) -> bytes:
    _check_size(picture, "WebP")
    file = io.BytesIO()
    image = Image.fromarray(to_8_bits(interleaved(picture, slice(None))))
    try:
        image.save(file, "WEBP", quality=quality, **kept(picture))
    except ValueError as error:  # A large, busy picture overflows the format's partitions.
        raise TooLarge(
            f"The result, {picture.width}x{picture.height}, has more detail than WebP can hold. "
            "Ask for PNG."
        ) from error
    return file.getvalue()


def write_avif(image: Image.Image, quality: int | None, threads: int, **more: Any) -> bytes:
    """All of the image's frames. `more` goes to Pillow."""
    _check_size(image, "AVIF")
    if not features.check_module("avif"):
        raise UnsupportedMedia("This build of Pillow cannot write AVIF. Ask for webp.")
    options = {"quality": quality or DEFAULT_QUALITY, "subsampling": "4:4:4", "speed": _AVIF_SPEED}
    # Chromium takes a sequence for limited range, and lossy alpha would show what is hidden.
    advanced = {"alpha:lossless": "1"} if image.mode == "RGBA" else {}
    options |= {"range": "limited", "advanced": advanced}
    options["max_threads"] = max(2, threads)  # libaom writes other bytes with one
    image.save(file := io.BytesIO(), "AVIF", save_all=True, duration=1, **options, **more)
    return file.getvalue()


def kept(picture: Picture) -> dict[str, Any]:
    return {key: fact for key, fact in vars(picture.metadata or Metadata()).items() if fact}


def _check_size(picture: Picture | Image.Image, name: str) -> None:
    if max(picture.width, picture.height) > _MAX_SIDE[name]:
        raise TooLarge(
            f"The result is {picture.width}x{picture.height}, and {name} allows at most "
            f"{_MAX_SIDE[name]} pixels a side. Ask for PNG."
        )


def _on_white(picture: Picture, rows: slice) -> Image.Image:
    image = Image.fromarray(to_8_bits(interleaved(picture, rows)))
    if picture.alpha is None:
        return image
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(image, mask=image)
    return canvas


def _memory_file() -> IO[bytes]:
    """Pillow's JPEG encoder lets other threads run only while it writes to a descriptor."""
    return (
        os.fdopen(os.memfd_create("jpeg"), "w+b") if hasattr(os, "memfd_create") else io.BytesIO()
    )
