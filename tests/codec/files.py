"""Builds the small files that the codec tests read."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from pixserve.handlers.images.decode import decode
from pixserve.handlers.images.picture import to_8_bits


def read(data):
    return decode(data, lambda width, height: None)


def rgba(picture):
    alpha = 255 if picture.alpha is None else to_8_bits(picture.alpha)
    return np.dstack([to_8_bits(picture.rgb), np.full(picture.rgb.shape[:2], alpha, np.uint8)])


def distance(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


def noise(*shape, dtype=np.uint8):
    """Never the type's maximum, so that no alpha channel is opaque by chance."""
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


def saved(image, format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def with_chunks(png, **chunks):
    return png[:33] + b"".join(chunk(k.encode(), v) for k, v in chunks.items()) + png[33:]


def with_profile(png, profile):
    return with_chunks(png, iCCP=b"p\0\0" + zlib.compress(profile))


def with_size(png, width, height):
    return png[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + png[24:29]) + png[33:]


def cmyk_profile():
    """A press whose inks are far from ideal: a two-node table from CMYK to Lab.

    Its black is pure, because releases of Little CMS estimate any other black point differently.
    """
    c, m, y, k = np.indices((2, 2, 2, 2)).reshape(4, -1)
    light = (100 - 25 * c - 30 * m - 8 * y) * (1 - k)
    lab = np.stack([light * 2.55, 128 - 15 * c + 25 * m, 128 - 20 * c + 30 * y], axis=1)
    lab[k == 1, 1:] = 128
    ramp, identity = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4
    table += np.rint(lab).astype(np.uint8).tobytes() + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
