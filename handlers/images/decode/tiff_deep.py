"""Reads TIFF samples of 16 bits or more, which Pillow narrows to 8 or cannot open."""

from __future__ import annotations

import io
import itertools
import struct

import numpy as np
from PIL import TiffImagePlugin

from ...errors import UnsupportedMedia
from ..picture import Pixels
from . import levels, pillow
from .raster import CutShort, Raster
from .tiff_tags import Directory, Tag

_WHITE_IS_ZERO = 0
_CHANNELS = {_WHITE_IS_ZERO: 1, 1: 1, 2: 3, 5: 4}
_NUMPY_KINDS = {1: "u", 2: "i", 3: "f"}
_UNCOMPRESSED = 1
# LZW, Deflate (twice), PackBits, LZMA and Zstandard: those that treat pixels as plain bytes.
_COMPRESSIONS = {_UNCOMPRESSED, 5, 8, 32946, 32773, 34925, 50000}
_ASSOCIATED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_DIFFERENCES, _FLOAT_DIFFERENCES = 2, 3
_MAX_EXTRA_SAMPLES = 4


def unsupported() -> UnsupportedMedia:
    return UnsupportedMedia(
        "The file is a TIFF image with a sample layout or compression that cannot be read. "
        "Export it as an RGB TIFF with LZW or no compression, or as PNG."
    )


def read(page: Directory, segments: list[memoryview]) -> Raster:
    photometric, count = page.get(Tag.PHOTOMETRIC, 1), page.get(Tag.SAMPLES, 1)
    channels = _CHANNELS.get(photometric, 0)
    if (
        not 0 < channels <= count <= channels + _MAX_EXTRA_SAMPLES
        or set(page.tags[Tag.BITS].tolist()) not in ({16}, {32}, {64})
        or page.get(Tag.SAMPLE_FORMAT, 1) not in _NUMPY_KINDS
        or page.get(Tag.COMPRESSION, _UNCOMPRESSED) not in _COMPRESSIONS
    ):
        raise unsupported()
    samples = _assembled(page, segments, count)
    raster = Raster(samples[..., :channels])
    if samples.dtype != np.uint16:
        raster.colour = levels.fitted(raster.colour, raster.notes)
    if photometric == _WHITE_IS_ZERO:
        np.invert(raster.colour, out=raster.colour)
    extra = page.get(Tag.EXTRA_SAMPLES, _STRAIGHT_ALPHA)
    if count > channels and extra in (_ASSOCIATED_ALPHA, _STRAIGHT_ALPHA):
        raster.alpha = samples[..., channels]
        if samples.dtype != np.uint16:
            opaque = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
            raster.alpha = levels.scaled(raster.alpha, 0, opaque, raster.colour.dtype.type)
        raster.premultiplied = extra == _ASSOCIATED_ALPHA
    if Tag.ICC in page.tags:
        raster.icc = page.tags[Tag.ICC].tobytes()
    return raster


def _assembled(page: Directory, segments: list[memoryview], count: int) -> Pixels:
    width, height = page.get(Tag.WIDTH), page.get(Tag.HEIGHT)
    across = page.get(Tag.TILE_WIDTH, width)
    down = page.get(Tag.TILE_HEIGHT, page.get(Tag.ROWS_PER_STRIP, height))
    together = 1 if page.get(Tag.PLANAR, 1) == 2 else count
    starts = range(0, count, together), range(0, height, down), range(0, width, across)
    if len(segments) < len(starts[0]) * len(starts[1]) * len(starts[2]):
        raise CutShort
    kind = _NUMPY_KINDS[page.get(Tag.SAMPLE_FORMAT, 1)]
    samples = np.empty((height, width, count), f"{kind}{page.get(Tag.BITS) // 8}")
    for (first, top, left), segment in zip(itertools.product(*starts), segments, strict=False):
        target = samples[top : top + down, left : left + across, first : first + together]
        rows = _decompressed(page, segment, len(target), across * together * samples.itemsize)
        target[...] = _unpredicted(page, rows, together, samples.dtype)[:, : target.shape[1]]
    return samples


def _decompressed(page: Directory, segment: memoryview, rows: int, row_bytes: int) -> Pixels:
    """Pillow's libtiff does the work, on a small TIFF that calls the bytes 8-bit grey pixels."""
    compression = page.get(Tag.COMPRESSION, _UNCOMPRESSED)
    if compression == _UNCOMPRESSED:
        return np.frombuffer(segment, np.uint8, rows * row_bytes).reshape(rows, row_bytes)
    tags = {
        Tag.WIDTH: row_bytes,
        Tag.HEIGHT: rows,
        Tag.BITS: 8,
        Tag.COMPRESSION: compression,
        Tag.PHOTOMETRIC: 1,
        Tag.STRIP_OFFSETS: 8,
        Tag.STRIP_BYTES: len(segment),
    }
    header = struct.pack("<4sI", b"II*\0", 8 + len(segment))
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items()]
    file = b"".join([header, segment, struct.pack("<H", len(tags)), *entries, bytes(4)])
    with pillow.allowing(rows * row_bytes):
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(file))
        image.load()
    return pillow.to_array(image)[..., 0]


def _unpredicted(page: Directory, rows: Pixels, channels: int, dtype: np.dtype) -> Pixels:
    predictor, size = page.get(Tag.PREDICTOR, 1), dtype.itemsize
    shape = len(rows), -1, channels
    if predictor == _FLOAT_DIFFERENCES:
        # A row holds every sample's highest byte, then every sample's next, all differenced.
        planes = rows.reshape(shape).cumsum(axis=1, dtype=np.uint8).reshape(len(rows), size, -1)
        return planes.swapaxes(1, 2).copy().view(dtype.newbyteorder(">")).reshape(shape)
    if predictor == _DIFFERENCES:
        differences = rows.view(f"{page.order}u{size}").reshape(shape)
        return differences.cumsum(axis=1, dtype=f"u{size}").view(dtype)
    return rows.view(f"{page.order}{dtype.kind}{size}").reshape(shape)
