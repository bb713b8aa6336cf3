"""Images as request bodies, and replies as images."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import IO

from PIL import Image

from ..handlers import decode, resample, sniff
from ..handlers.encode import encode
from ..handlers.errors import FileError, UnsupportedMedia
from ..handlers.picture import Pixels

ImageLike = Image.Image | Pixels | bytes | bytearray | str | os.PathLike[str] | IO[bytes]


def as_body(image: ImageLike, max_side: int | None = None, limit: int | None = None) -> bytes:
    """A file goes as it is, unless it is over `limit` and `max_side` allows shrinking it."""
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


def as_image(reply: bytes) -> Image.Image:
    if not sniff.image_format(reply[:4096]):
        raise UnsupportedMedia(
            f"The reply is {sniff.describe(reply[:4096])}, not an image. "
            "Use `invoke`, which returns its bytes."
        )
    if sniff.image_format(reply[:4096]) == "npy":
        return decode.decode(reply, lambda width, height: None).to_pil()
    image = Image.open(io.BytesIO(reply))
    image.load()
    return image


class ImageSerializer:
    """As the SageMaker SDK expects one to be."""

    CONTENT_TYPE = "application/x-image"

    def serialize(self, image: ImageLike) -> bytes:
        return as_body(image)
