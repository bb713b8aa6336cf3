"""Reads one page of a TIFF."""

from __future__ import annotations

import io
from dataclasses import replace

import numpy as np
from PIL import TiffImagePlugin

from ...errors import UnsupportedMedia
from . import levels, pillow, tiff_deep, tiff_tags
from .raster import Admit, Damaged, Raster, check_limit
from .tiff_tags import Directory, Tag

_SENSOR_DATA = (32803, 34892)
_MAX_SPARE_TILE_PIXELS = 4096 * 4096
_LEAST_TILE_PIXELS = 16 * 16


def read(data: bytes, admit: Admit) -> Raster:
    found = pages(data)
    return replace(read_page(data, found[0], admit), frames=len(found))


def pages(data: bytes) -> list[Directory]:
    if _is_camera_raw(Directory(data)):
        raise UnsupportedMedia("The file is a camera RAW. Export it as PNG or JPEG.")
    return list(tiff_tags.pages(data))


def read_page(data: bytes, page: Directory, admit: Admit) -> Raster:
    width, height, turn = page.get(Tag.WIDTH), page.get(Tag.HEIGHT), page.get(Tag.ORIENTATION, 1)
    admit(*page.size)
    # A tile is allocated whole, however small the image that was admitted.
    tile_pixels = page.get(Tag.TILE_WIDTH, 0) * page.get(Tag.TILE_HEIGHT, 0)
    if tile_pixels > max(2 * width * height, _MAX_SPARE_TILE_PIXELS):
        raise Damaged("its tiles are far larger than the image")
    if 0 < tile_pixels < _LEAST_TILE_PIXELS:
        raise Damaged("its tiles are smaller than 16x16")
    segments = page.segments()
    # Pillow would decode each spare one over the picture again.
    across = page.get(Tag.TILE_WIDTH, width)
    down = page.get(Tag.TILE_HEIGHT, page.get(Tag.ROWS_PER_STRIP, height)) or height
    needed = -(-width // across) * -(-height // down) * min(page.get(Tag.SAMPLES, 1), 8)
    check_limit(len(segments), 2 * needed, "strips or tiles")
    if page.get(Tag.BITS, 1) >= 16:
        return replace(tiff_deep.read(page, segments), orientation=turn)
    with pillow.allowing(max(width * height, tile_pixels)):
        return _read_with_pillow(_StartingAt(data, page), page.size, page.get(Tag.BITS, 1))


def survey(data: bytes) -> list[memoryview]:
    return Directory(data).segments()


def _is_camera_raw(page: Directory) -> bool:
    """Most RAW formats are TIFFs whose first page is a thumbnail of the sensor data below it."""
    is_thumbnail = page.get(Tag.SUBFILE_TYPE, 0) & 1 and Tag.SUB_DIRECTORIES in page.tags
    is_sensor_data = page.get(Tag.PHOTOMETRIC, 0) in _SENSOR_DATA
    return bool(is_thumbnail or is_sensor_data or Tag.DNG_VERSION in page.tags)


class _StartingAt(io.BytesIO):
    """Pillow would walk to a page from the first, which takes quadratic time over a file."""

    def __init__(self, data: bytes, page: Directory) -> None:
        super().__init__(data)
        self._header = page.header

    def read(self, size: int | None = -1) -> bytes:
        header, content = self._header[self.tell() :], super().read(size)
        return header[: len(content)] + content[len(header) :] if header else content


def _read_with_pillow(file: io.BytesIO, size: tuple[int, int], bits: int) -> Raster:
    try:
        image = TiffImagePlugin.TiffImageFile(file)
    except SyntaxError as error:
        raise tiff_deep.unsupported() from error
    if sorted(image.size) != sorted(size):
        raise Damaged("its tags disagree about its size")
    image.load()  # This turns it upright and un-premultiplies RGB.
    raster = pillow.to_raster(image)
    if bits == 12:
        raster.colour = levels.scaled(raster.colour, 0, 4095, np.uint16)
    return raster
