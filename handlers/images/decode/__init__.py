"""Bytes, a PIL image or an array in; an upright sRGB `Picture` out.

Each format's reader gives a `Raster`, the samples as stored, and `develop` does the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ...blobs import sniff
from ...errors import CorruptImage, PixserveError, TooLarge, UnsupportedMedia
from ..picture import Picture
from . import bmp, gif, heif, jpeg, npy, pillow, png, tiff, webp
from .develop import develop
from .raster import Admit, Damaged, Raster

__all__ = ["SUFFIXES", "decode", "explaining", "from_array", "from_pil", "screen", "unwrapped"]

SUFFIXES = frozenset(
    {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".avifs"}
    | {".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".hif", ".npy"}
)

_READERS: dict[str, Callable[[bytes, Admit], Raster]] = {
    "png": png.read,
    "jpeg": jpeg.read,
    "webp": webp.read,
    "avif": heif.read_avif,
    "gif": gif.read,
    "bmp": bmp.read,
    "tiff": tiff.read,
    "heic": heif.read_heic,
    "npy": npy.read,
}
_SCREENED_BYTES = 4 * 2**20
# How to count a format's parts, and how much of the file that takes. None stands for all of it.
_SURVEYS: dict[str | None, tuple[Callable[[bytes], object], int | None]] = {
    "png": (png.survey, _SCREENED_BYTES),
    "jpeg": (jpeg.survey, _SCREENED_BYTES),
    "webp": (webp.survey, _SCREENED_BYTES),
    "avif": (heif.survey, _SCREENED_BYTES),
    "heic": (heif.survey, _SCREENED_BYTES),
    "gif": (gif.survey, _SCREENED_BYTES),
    "bmp": (bmp.survey, None),
    "tiff": (tiff.survey, None),
}


class _Refused(Exception):
    """Carries the caller's own error past the handler of decoder errors."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def decode(data: bytes | bytearray, admit: Admit, max_side: int | None = None) -> Picture:
    """Decodes an image file. `admit(width, height)` may raise before pixels are allocated.

    A caller who will shrink the picture to `max_side` may get it smaller than it was admitted.
    """

    def checked_admit(width: int, height: int) -> None:
        if width < 1 or height < 1:
            raise Damaged("its header gives it no pixels")
        try:
            admit(width, height)
        except Exception as error:
            raise _Refused(error) from None

    with explaining(body := bytes(unwrapped(data))):
        if (read := _reader_for(body)) is jpeg.read:
            return develop(jpeg.read(body, checked_admit, max_side))
        return develop(read(body, checked_admit))


def unwrapped(data: bytes | bytearray) -> bytes | bytearray:
    """The file inside, if it is an npy that holds one. SageMaker's SDK sends such."""
    if not data.startswith(b"\x93NUMPY"):
        return data
    with explaining(body := bytes(data)):
        return npy.unwrap_file(body)


@contextmanager
def explaining(body: bytes) -> Iterator[None]:
    """Turns whatever a reader raises on this file into an error of ours."""
    try:
        yield
    except _Refused as refusal:
        raise refusal.error from None
    except (PixserveError, MemoryError):
        raise
    except Exception as error:  # Decoders raise nearly every built-in type on bad bytes.
        if _is_a_bug(error):
            raise
        raise _corrupt(sniff.describe(body), error) from error


def screen(data: bytes, admit_bytes: Callable[[int], None]) -> None:
    """Raises `TooLarge` if a short look shows that `decode` would. No native decoder runs."""
    survey, most = _SURVEYS.get(sniff.image_format(data), (None, None))
    if survey:
        admit_bytes(len(data))
        try:
            survey(data[:most])
        except TooLarge:
            raise
        except Exception:  # `decode` names any other fault, since it sees the whole file
            return


def from_pil(image: Image.Image) -> Picture:
    """The current frame of a PIL image of any mode, by the rules that `decode` applies."""
    if 0 in image.size:
        raise CorruptImage("The image has no pixels. Give one of at least 1x1.")
    try:
        image.load()
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise _corrupt("an image", error) from error
    return develop(pillow.to_raster(image))


def from_array(array: ArrayLike) -> Picture:
    """A picture from an array, by the rules for npy files. The array is copied."""
    samples = np.asarray(array)
    if npy.holds_file(samples):
        return decode(samples.tobytes(), lambda width, height: None)
    return develop(npy.to_raster(samples))


def _reader_for(body: bytes) -> Callable[[bytes, Admit], Raster]:
    name = sniff.image_format(body)
    if name is None:
        fix = sniff.advice(body)
        if not sniff.video_format(body) and "MP4" not in fix:
            fix += " Send PNG, JPEG, WebP, AVIF, GIF, BMP, TIFF, HEIC or npy, or a video."
        raise UnsupportedMedia(f"The file is {sniff.describe(body)}. {fix.lstrip()}")
    return _READERS[name]


def _is_a_bug(error: Exception) -> bool:
    """Whether the code named something that is not there, as after a library has changed."""
    return (
        isinstance(error, NameError | ImportError)
        or (isinstance(error, AttributeError) and isinstance(error.obj, ModuleType | type))
        or (isinstance(error, TypeError) and "keyword argument" in str(error))
    )


def _corrupt(kind: str, error: Exception) -> CorruptImage:
    # A library's own message may quote the file, so it is never passed on.
    if isinstance(error, Damaged):
        cause = str(error)
    elif "truncated" in str(error).lower():
        cause = "it is cut short"
    else:
        cause = "its data is damaged or cut short"
    return CorruptImage(
        f"The file is {kind}, but {cause}. Send the whole file again, or export it anew."
    )
