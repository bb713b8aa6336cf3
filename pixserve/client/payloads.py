"""Images as request bodies, and replies as images, for `Client` and `Predictor`."""

from __future__ import annotations

import base64
import io
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from ..handlers.blobs import sniff
from ..handlers.clips.formats import moving_format
from ..handlers.core.model import Options
from ..handlers.errors import BadRequest, FileError, UnsupportedMedia
from ..handlers.images import decode, resample
from ..handlers.images.decode.pillow import allowing
from ..handlers.images.encode import MEDIA_TYPES, encode
from ..handlers.images.picture import Pixels
from ..handlers.wire.options import parse_options

ImageLike = Image.Image | Pixels | bytes | bytearray | str | os.PathLike[str] | IO[bytes]

ANY_IMAGE = "application/x-image"
_PHOTO_KEY = "the photo"
"""No input has this name."""


def image_options(given: dict[str, object]) -> Options:
    options = parse_options(given)
    if options.format not in MEDIA_TYPES:
        raise BadRequest(f"`predict` returns an image. Ask for {', '.join(MEDIA_TYPES)}.")
    return options


def one_frame(image: ImageLike, format: str | None, keywords: Mapping[str, Any]) -> ImageLike:
    """`predict` returns one picture, so the caller must say that a file's other frames may go."""
    if isinstance(image, Image.Image | np.ndarray) or format or keywords.get("frames"):
        return image
    if moving_format(file := as_body(image)):
        raise BadRequest(
            "The file has several frames or pages, and `predict` returns one picture. Give "
            'frames="first" to use the first alone. For all of them, use `submit` or `invoke`.'
        )
    return file


def as_body(image: ImageLike, max_side: int | None = None, limit: int | None = None) -> bytes:
    """A file goes as it is, unless it is over `limit` and `max_side` allows shrinking it."""
    if isinstance(image, ImageFile.ImageFile):
        image = _deep_file(image) or image
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        try:
            image = path.read_bytes()
        except OSError as error:
            raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    elif hasattr(image, "read"):
        image = image.read()
    if isinstance(image, bytes | bytearray):
        if not (max_side and limit and len(image) > limit):
            return bytes(image)
        picture = decode.decode(image, lambda width, height: None)
    elif isinstance(image, Image.Image):
        # Saving it as it is would fail on CMYK, and lose its orientation and colour profile.
        picture = decode.from_pil(image)
    else:
        picture = decode.from_array(image)  # type: ignore[arg-type]
    return encode(resample.shrink(picture, max_side) if max_side else picture, "png")


def portable(value: Any) -> Any:
    """A further input as a file's bytes, or else as the number, text or list that it is.

    Text counts as a path if it ends as an image's name does.
    """
    if isinstance(value, np.ndarray | np.generic):
        if value.size == 1:
            return value.item()
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return file.getvalue()
    is_text = isinstance(value, str) and Path(value).suffix.lower() not in decode.SUFFIXES
    is_plain = value is None or isinstance(value, int | float | list | tuple)
    return value if is_text or is_plain else as_body(value)


def with_keywords(
    image: ImageLike,
    keywords: Mapping[str, Any],
    max_side: int | None = None,
    limit: int | None = None,
) -> bytes:
    """As `as_body`, but one JSON body if there are keywords.

    That is `strict`, so that the server refuses a keyword that it does not know.
    """
    if not keywords:
        return as_body(image, max_side, limit)
    fields = {name: portable(value) for name, value in keywords.items()}

    def beside(photo: bytes) -> bytes:
        return as_json({_PHOTO_KEY: photo} | fields)

    room = limit and max(1, (limit - len(beside(b""))) // 4 * 3)  # base64 is a third longer
    return beside(as_body(image, max_side, room))


def as_json(keywords: Mapping[str, Any]) -> bytes:
    fields = {"strict": True} | {name: portable(value) for name, value in keywords.items()}
    return json.dumps(fields, default=lambda file: base64.b64encode(file).decode()).encode()


def media_type(body: bytes) -> str:
    return MEDIA_TYPES.get(sniff.image_format(body[:4096]) or "", ANY_IMAGE)


def as_image(reply: bytes) -> Image.Image:
    kind = sniff.image_format(reply[:4096])
    if not kind:
        raise UnsupportedMedia(
            f"The reply is {sniff.describe(reply[:4096])}, not an image. "
            "Use `invoke`, which returns its bytes."
        )
    if kind == "npy" and (plane := np.load(io.BytesIO(reply), allow_pickle=False)).ndim == 2:
        return Image.fromarray(plane)  # a map, whose numbers are no levels
    # Pillow would cut 16-bit colour down to 8 bits, where `pixserve.load` rounds it.
    if kind in {"npy", "tiff"} or (kind == "png" and reply[24:26] in (b"\x10\x02", b"\x10\x06")):
        return decode.decode(reply, lambda width, height: None).to_pil()
    with allowing(sys.maxsize):  # an enlarged photo is easily over Pillow's limit
        image = Image.open(io.BytesIO(reply))
    image.load()
    return image


def _deep_file(image: ImageFile.ImageFile) -> bytes | None:
    """The file of an image that is not loaded yet, if loading would drop half of its 16 bits."""
    is_deep = image.format in ("PNG", "TIFF") and any(";16" in str(t.args) for t in image.tile)
    if not (is_deep and image.fp and image.tell() == 0):
        return None
    image.fp.seek(0)
    return image.fp.read()
