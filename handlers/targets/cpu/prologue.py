"""Turns a kernel's loads into the tables of taps that prologue.h reads its inputs through."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...compiler.kernel import Load
from ...compiler.symbols import Sizes
from ..geometry import padded_indices, resize_taps, resizing
from ..interface import Span
from .structs import C

_TAP = np.dtype(C.Tap)
_Resize = tuple[Any, ...]
_Padding = tuple[tuple[str, int, int], ...]


class Table(NamedTuple):
    """For each position along an axis, after resizing and padding, where it reads the input."""

    length: int
    """Any later position is zero."""
    address: int
    taps: NDArray[np.void]
    nearest: NDArray[np.void]
    """The same, except that zeros keep the nearest taps, so that a band's rows never jump back."""

    def needs(self, top: int, bottom: int, spread: int) -> Span:
        taps = self.nearest[min(top, self.length - 1) : min(bottom, self.length)]
        return int(taps["first"].min()) // spread, int(taps["second"].max()) // spread + 1


def table(load: Load, axis: int, sizes: Sizes, pitch: int) -> Table:
    """Down (0) or across (1). `pitch` is the floats between the source's pixels."""
    spread, resize = load.spread, resizing(load.resize, axis, sizes) if load.resize else ()
    length = sizes(load.source.shape[1 + axis]) * spread
    padding = tuple([(mode, *sizes(sides[2 - 2 * axis :][:2])) for mode, sides in load.padding])
    place = (spread, pitch, load.source.channels // spread**2, load.first) if axis else ()
    mode, before, after = padding[0] if padding else ("constant", 0, 0)
    if resize or padding[1:] or mode != "constant" or length + before < 1:
        return _table(length, resize, padding, *place)
    # With only zeros round it, an axis is the start of any longer one, so sizes share a table.
    longer = _table(1 << (length | 1023).bit_length(), (), ((mode, before, 0),), *place)
    return Table(length + before + min(after, 0), *longer[1:])


@lru_cache(256)
def _table(length: int, resize: _Resize, padding: _Padding, *place: int) -> Table:
    spread, pitch, each, first = place or (1, 1, 0, 0)
    nearest, zero = _axis(length, resize, padding)
    taps = nearest.copy()
    places = taps.view(np.int32).reshape(-1, 3)[:, :2]
    places[:] = places // spread * pitch + places % spread * each if spread > 1 else places * pitch
    places += first
    places[zero, 0] = -1
    return Table(len(taps), taps.ctypes.data, taps, nearest)


@lru_cache(64)
def _axis(
    length: int, resize: _Resize, padding: _Padding
) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
    """The nearest taps, and the positions that are zero instead."""
    if padding:
        (taps, zero), (mode, before, after) = _axis(length, resize, padding[:-1]), padding[-1]
        index = padded_indices(
            len(taps), before, after, "replicate" if mode == "constant" else mode
        )
        is_outside = mode == "constant" and padded_indices(len(taps), before, after, mode) < 0
        return taps[index], zero[index] | is_outside
    indices, weights = (
        resize_taps(*resize) if resize else (np.arange(length)[:, None], np.ones((length, 1)))
    )
    taps = np.empty(len(indices), _TAP)
    taps["first"], taps["second"], taps["weight"] = indices[:, 0], indices[:, -1], weights[:, -1]
    return taps, weights.sum(1) == 0
