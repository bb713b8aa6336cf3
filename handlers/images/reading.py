"""Whatever a caller has for an image, as a picture within the limits."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from ..core.limits import Limits
from ..errors import BadRequest, FileError, InferenceError
from . import decode, metadata
from .picture import Picture, Pixels
from .resample import size_within

ImageLike = Image.Image | Picture | Pixels | bytes | bytearray | str | os.PathLike[str]


def read_picture(
    image: ImageLike, limits: Limits, max_side: int | None = None, keep_metadata: bool = False
) -> Picture:
    """An upright sRGB picture within the limits, shrunk to `max_side` if there is one."""
    max_side, size = limits.max_side(max_side), (0, 0)

    def admit(width: int, height: int) -> None:
        nonlocal size
        size = height, width
        limits.admit(width, height, max_side)

    if isinstance(image, str | os.PathLike):
        image = read_file(image, limits)
    if isinstance(image, bytes | bytearray):
        limits.admit_bytes(len(image))
        picture = decode.decode(image, admit, max_side)
    else:
        if isinstance(image, Image.Image):
            admit(*image.size)
        picture = as_picture(image)
        admit(picture.width, picture.height)
    if keep_metadata and isinstance(image, bytes | bytearray | Image.Image):
        kept, notes = metadata.read(image)
        picture = replace(picture, metadata=kept).noting(notes)
    if max_side and max(size) > max_side:
        has_shrunk = max(size) > max(own := (picture.height, picture.width))  # as a JPEG's may
        is_turned = (size[0] > size[1]) != (own[0] > own[1])
        full = (size[1], size[0]) if is_turned else size
        picture = replace(picture, full_size=full if has_shrunk else own)
    if not max_side or max(picture.width, picture.height) <= max_side:
        return picture
    from .resizing import shrink  # the gateway imports this module, and does without torch

    if size[0] * picture.width != size[1] * picture.height:  # so it was not the decoder's shrinking
        size = picture.height, picture.width
    small = shrink(picture, *size_within(*size, max_side))
    return small.noting(resized_note(size, small.rgb.shape, max_side))


def resized_note(
    before: Sequence[int], after: Sequence[int], max_side: int | None
) -> dict[str, str]:
    """Each size starts with a height and a width."""
    return {"Resized": f"{before[1]}x{before[0]} to {after[1]}x{after[0]} by max_side={max_side}"}


def check_one_frame(decoded: object, frames: str | None, remedy: str = "") -> None:
    """Where only one picture fits, the caller must say that a file's other frames may go."""
    if isinstance(decoded, Picture) and decoded.frames > 1 and frames != "first":
        raise BadRequest(
            f"The file has {decoded.frames:,} frames or pages, and only one fits here. "
            f"Give frames=first to use the first alone. {remedy}".rstrip()
        )


def read_file(path: str | os.PathLike[str], limits: Limits) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            limits.admit_bytes(os.fstat(file.fileno()).st_size)
            return file.read()
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def as_picture(image: object) -> Picture:
    if isinstance(image, Picture):
        return image
    if isinstance(image, Image.Image):
        return decode.from_pil(image)
    if isinstance(image, np.ndarray):
        return decode.from_array(image)
    raise InferenceError(
        f"Got a {type(image).__name__} where an image was due. "
        "Give a PIL image, a Picture or an H×W×3 array."
    )
