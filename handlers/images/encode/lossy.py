"""Writes JPEG and WebP, at 8 bits, through Pillow."""

from __future__ import annotations

import io
from typing import Any

from PIL import Image

from ...errors import TooLarge
from ..picture import Metadata, Picture, to_8_bits
from .rows import blocks, interleaved

DEFAULT_QUALITY = 90
_MAX_SIDE = {"JPEG": 65500, "WebP": 16383}


def write_jpeg(picture: Picture, quality: int) -> bytes:
    _check_size(picture, "JPEG")
    file = io.BytesIO()
    # Halved chroma smears the thin coloured lines that generators draw.
    subsampling = "4:4:4" if quality >= DEFAULT_QUALITY else "4:2:0"
    _on_canvas(picture, "RGB").save(
        file, "JPEG", quality=quality, subsampling=subsampling, **_kept(picture)
    )
    return file.getvalue()


def write_webp(picture: Picture, quality: int) -> bytes:
    _check_size(picture, "WebP")
    file = io.BytesIO()
    image = _on_canvas(picture, "RGB" if picture.alpha is None else "RGBA")
    try:
        image.save(file, "WEBP", quality=quality, **_kept(picture))
    except ValueError as error:  # A large, busy picture overflows the format's partitions.
        raise TooLarge(
            f"The result, {picture.width}x{picture.height}, has more detail than WebP can hold. "
            "Ask for PNG."
        ) from error
    return file.getvalue()


def _kept(picture: Picture) -> dict[str, Any]:
    return {key: kept for key, kept in vars(picture.metadata or Metadata()).items() if kept}


def _check_size(picture: Picture, name: str) -> None:
    if max(picture.width, picture.height) > _MAX_SIDE[name]:
        raise TooLarge(
            f"The result is {picture.width}x{picture.height}, and {name} allows at most "
            f"{_MAX_SIDE[name]} pixels a side. Ask for PNG."
        )


def _on_canvas(picture: Picture, mode: str) -> Image.Image:
    """Where `mode` has no alpha, the picture is laid on white."""
    canvas = Image.new(mode, (picture.width, picture.height), "white")
    for rows in blocks(picture):
        part = Image.fromarray(to_8_bits(interleaved(picture, rows)))
        canvas.paste(part, (0, rows.start), None if part.mode == mode else part)
    return canvas
