"""Remembers what a conversion makes of each 8-bit colour, in a table that is filled on demand.

Looking a pixel up takes an eighth of Little CMS's time. A photo has far fewer colours than pixels,
and most photos with a profile have the same one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..picture import Pixels

Conversion = Callable[[Pixels], Pixels]

_LEAST_PIXELS = 1 << 15
_KNOWN = 1 << 24


def remembered(convert: Conversion, rgb: Pixels) -> Pixels:
    """`convert(rgb)`, for H×W×3 bytes and a conversion that treats each pixel alone."""
    if rgb.size < 3 * _LEAST_PIXELS:
        return convert(rgb)
    keys, table = _packed(rgb), _table(convert)
    found = table.take(keys, mode="wrap")  # the mode that needs no second pass
    if found.min() < _KNOWN:
        places = np.flatnonzero(found < _KNOWN)
        new = keys[places]
        # Two threads may write one entry, but they write the same.
        table[new] = found[places] = _packed(convert(_unpacked(new.astype("<u4"))[None])) | _KNOWN
    return _unpacked(found).reshape(rgb.shape)


@lru_cache(maxsize=2)
def _table(convert: Conversion) -> Pixels:
    """It takes up to 64 MiB."""
    return np.zeros(_KNOWN, "<u4")


def _packed(rgb: Pixels) -> Pixels:
    """Each pixel as one number. A word is read at every third byte."""
    padded = np.append(rgb, np.uint8(0))
    keys = np.ndarray(rgb.size // 3, "<u4", padded, strides=(3,)).astype(np.intp)
    keys &= _KNOWN - 1
    return keys


def _unpacked(words: Pixels) -> Pixels:
    """The words overlap, so each first gets its neighbour's red as its fourth byte."""
    rgb = np.empty(3 * len(words) + 1, np.uint8)
    words &= _KNOWN - 1
    words[:-1] |= words[1:] << 24
    np.ndarray(len(words), "<u4", rgb, strides=(3,))[:] = words
    return rgb[:-1].reshape(-1, 3)
