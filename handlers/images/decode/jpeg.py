"""Reads JPEG, and the first picture of an MPO."""

from __future__ import annotations

import io

from PIL import JpegImagePlugin

from . import orientation, pillow
from .raster import Admit, CutShort, Raster


def read(data: bytes, admit: Admit) -> Raster:
    file = io.BytesIO(data)
    JpegImagePlugin.JpegImageFile(file)
    first_scan = file.tell()
    file.seek(0)
    image = JpegImagePlugin.jpeg_factory(file)
    admit(*orientation.upright_size(*image.size, orientation.from_exif(image.info.get("exif"))))
    # Pillow would pad the picture with grey if any code had set LOAD_TRUNCATED_IMAGES.
    if data.rfind(b"\xff\xd9", first_scan) < 0:
        raise CutShort
    raster = pillow.to_raster(image)
    raster.frames = getattr(image, "n_frames", 1)
    if "icc_profile" in image.info and raster.icc is None:  # Some of its segments are missing.
        raster.icc = b""
    return raster
