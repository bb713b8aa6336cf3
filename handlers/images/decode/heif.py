"""Reads HEIC and AVIF, which share a container. Its transforms outrank any EXIF orientation."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np
from PIL import AvifImagePlugin

from ...errors import UnsupportedMedia, install_hint
from . import orientation, pillow
from .raster import Admit, CutShort, Raster, check_limit, row_blocks

MOST_BOXES = 10_000


def read_avif(data: bytes, admit: Admit) -> Raster:
    if not AvifImagePlugin.SUPPORTED:
        raise UnsupportedMedia(
            "The file is an AVIF image, and this build of Pillow cannot read AVIF. "
            "Send PNG or JPEG, or run `pip install --upgrade --only-binary :all: pillow`."
        )
    meta = survey(data)
    image = AvifImagePlugin.AvifImageFile(io.BytesIO(data))
    # Pillow leaves the pixels as stored, and restates the container's transforms as EXIF.
    admit(*orientation.upright_size(*image.size, orientation.from_exif(image.info.get("exif"))))
    raster = pillow.to_raster(image)
    raster.frames = image.n_frames
    raster.cicp = cicp_in(meta)
    return raster


def cicp_in(meta: bytes) -> tuple[int, int] | None:
    found = meta.find(b"colrnclx")
    return struct.unpack_from(">HH", meta, found + 8) if found >= 0 else None


def read_heic(data: bytes, admit: Admit) -> Raster:
    try:
        import pillow_heif
    except ImportError:
        raise UnsupportedMedia(
            "The file is a HEIC image, and reading one needs pillow-heif. "
            f"{install_hint('heic', 'pillow-heif')} Or send JPEG or PNG."
        ) from None
    survey(data)
    # libheif applies the transforms itself, to the size as well as to the pixels.
    file = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False)
    image = file[file.primary_index]
    info: dict[str, Any] = image.info
    admit(*image.size)
    samples = np.atleast_3d(np.array(image))[:, : image.size[0]]
    if samples.dtype != np.uint8:
        # The bits arrive shifted to the top. Repeating them below makes white 65535.
        for rows in row_blocks(*samples.shape[:2]):
            samples[rows] |= samples[rows] >> info["bit_depth"]
    raster = Raster.interleaved(samples)
    raster.premultiplied = image.premultiplied_alpha
    if len(file) > 1:
        raster.notes["Frames"] = f"first of {len(file)}"
    raster.icc = info.get("icc_profile") or None
    if nclx := info.get("nclx_profile"):
        raster.cicp = nclx["color_primaries"], nclx["transfer_characteristics"]
    return raster


def survey(data: bytes) -> bytes:
    """Returns the meta box. It also proves the media data whole, which libheif does not."""
    position, count, meta = 0, 0, b""
    while position + 8 <= len(data):
        check_limit(count := count + 1, MOST_BOXES, "boxes")
        size, name = struct.unpack_from(">I4s", data, position)
        if size == 1:
            size = int.from_bytes(data[position + 8 : position + 16], "big")
        if size < 8:  # 0 means "to the end of the file".
            break
        if name in (b"meta", b"mdat", b"moov") and position + size > len(data):
            raise CutShort
        if name == b"meta":
            meta = data[position : position + size]
        position += size
    return meta
