"""Converts from an ICC profile to sRGB.

Pillow drives Little CMS at 8 bits only. So for 16-bit data, a profile of curves and a matrix is
evaluated here, and one of look-up tables is interpolated between Little CMS's answers.
"""

from __future__ import annotations

import io
import struct
from functools import lru_cache, partial

import numpy as np
from PIL import Image, ImageCms

from ..picture import Pixels
from .colour_table import Conversion, remembered
from .spaces import Space, levels

_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}
_PARAMETER_COUNTS = (1, 3, 4, 5, 7)
_MOST_TAGS = 100  # as in Little CMS


class UnusableProfile(Exception):
    """The text says why, in a few words."""


@lru_cache(maxsize=8)
def conversion(profile: bytes, channels: int, sample_bytes: int) -> Conversion | None:
    """A function from H×W×`channels` to sRGB, or None if the profile is sRGB already."""
    mode = _MODES.get(profile[16:20])
    if profile[36:40] != b"acsp":
        raise UnusableProfile("the ICC profile is damaged")
    if mode is None or (len(mode) != channels and (mode, channels) != ("RGB", 1)):
        raise UnusableProfile("the ICC profile is for another colour model")
    try:
        convert = _little_cms(profile, mode)
        if mode != "CMYK" and _changes_nothing(convert, mode):
            return None
        if sample_bytes == 1:
            return partial(remembered, convert) if channels == 3 else convert
        space = None if mode == "CMYK" else _curves_and_matrix(profile, mode)
    except (ImageCms.PyCMSError, OSError, ValueError, LookupError, struct.error) as error:
        raise UnusableProfile("the ICC profile is damaged") from error
    return partial(_interpolated, convert) if space is None else space.to_srgb


def cicp_in(profile: bytes) -> tuple[int, int] | None:
    """The codes of the primaries and of the curve, which HDR profiles state in a tag."""
    try:
        tag = _tags(profile)[b"cicp"]
        return tag[8], tag[9]
    except (LookupError, struct.error):
        return None


def _tags(profile: bytes) -> dict[bytes, memoryview]:
    (count,) = struct.unpack_from(">I", profile, 128)
    entries = struct.iter_unpack(">4sII", profile[132 : 132 + 12 * min(count, _MOST_TAGS)])
    return {name: memoryview(profile)[start : start + size] for name, start, size in entries}


def _little_cms(profile: bytes, mode: str) -> Conversion:
    # The optimiser's coarse table is several levels off in dark greys.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    transform = ImageCms.buildTransform(
        source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
    )

    def convert(samples: Pixels) -> Pixels:
        height, width, channels = samples.shape
        image = Image.frombytes("L" if channels == 1 else mode, (width, height), samples.tobytes())
        return np.asarray(transform.apply(image if image.mode == mode else image.convert(mode)))

    if mode != "L":
        return convert
    table = convert(np.arange(256, dtype=np.uint8).reshape(1, 256, 1))[0]
    return lambda samples: table.take(samples[..., 0], axis=0)


def _changes_nothing(convert: Conversion, mode: str) -> bool:
    """sRGB profiles come in dozens of versions and names, so they are known by their effect."""
    probe = np.arange(256, dtype=np.uint8).repeat(len(mode)).reshape(-1, len(mode))
    if mode == "RGB":
        probe = np.vstack([probe, np.mgrid[:256:51, :256:51, :256:51].reshape(3, -1).T])
    return bool(np.abs(convert(probe.astype(np.uint8)[None]).astype(int) - probe).max() <= 1)


def _curves_and_matrix(profile: bytes, mode: str) -> Space | None:
    tags = _tags(profile)
    if b"A2B0" in tags or profile[20:24] != b"XYZ ":
        return None
    if mode == "L":
        return Space([_curve(tags[b"kTRC"])], None)
    columns = [np.frombuffer(tags[name], ">i4", 3, 8) for name in (b"rXYZ", b"gXYZ", b"bXYZ")]
    curves = [_curve(tags[name]) for name in (b"rTRC", b"gTRC", b"bTRC")]
    return Space(curves, np.stack(columns, axis=1) / 65536)


def _curve(tag: memoryview) -> Pixels:
    x = levels()
    if bytes(tag[:4]) == b"curv":
        table = np.frombuffer(tag, ">u2", int.from_bytes(tag[8:12], "big"), 12)
        if len(table) < 2:
            return x ** (table[0] / 256 if len(table) else 1)
        return np.interp(x, np.linspace(0, 1, len(table)), table / 65535)
    kind = int.from_bytes(tag[8:10], "big")
    given = np.frombuffer(tag, ">i4", _PARAMETER_COUNTS[kind], 12) / 65536
    g, a, b, c, d, e, f = np.append(given, (1, 1, 0, 0, 0, 0, 0)[len(given) :])
    with np.errstate(all="ignore"):
        power = np.maximum(a * x + b, 0) ** g
        curve = power + c if kind < 3 else np.where(x >= d, power + e, c * x + f)
    return np.nan_to_num(curve).clip(0, 1)


def _interpolated(convert: Conversion, samples: Pixels) -> Pixels:
    """Simplex interpolation between the 8-bit colours that surround each 16-bit one."""
    below, remainder = np.divmod(samples, 257)
    steps = np.sort(remainder, axis=2).astype(np.int32)
    total = np.zeros((*samples.shape[:2], 3), np.int32)
    previous = np.zeros_like(steps[..., :1])
    for step in (*np.split(steps, steps.shape[2], axis=2), previous + 257):
        corner = below + (remainder > previous)
        total += (step - previous) * convert(corner.astype(np.uint8))
        previous = step
    return total.astype(np.uint16)
