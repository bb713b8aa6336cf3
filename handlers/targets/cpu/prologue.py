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


class Table(NamedTuple):
    """For each position along an axis, after resizing and padding, where it reads the input."""

    taps: NDArray[np.void]
    address: int
    nearest: NDArray[np.void]
    """The same, except that zeros keep the nearest taps, so that a band's rows never jump back."""

    def needs(self, top: int, bottom: int, spread: int) -> Span:
        taps = self.nearest[top:bottom]
        return int(taps["first"].min()) // spread, int(taps["second"].max()) // spread + 1


def tables(load: Load, sizes: Sizes, pitch: int) -> tuple[Table, Table]:
    """Down and across. `pitch` is the floats between the source's pixels."""
    (channels, height, width), spread = sizes(load.source.shape), load.spread
    down, across = (
        (resizing(load.resize, axis, sizes) for axis in (0, 1)) if load.resize else ((), ())
    )
    padding = sizes(load.padding)
    place = spread, pitch, channels // spread**2 * (spread > 1), load.first
    return (
        _table(height * spread, down, tuple((mode, *sides[2:]) for mode, sides in padding)),
        _table(
            width * spread, across, tuple((mode, *sides[:2]) for mode, sides in padding), *place
        ),
    )


@lru_cache(256)
def _table(
    length: int,
    resize: tuple[Any, ...],
    padding: tuple[tuple[str, int, int], ...],
    spread: int = 1,
    pitch: int = 1,
    each: int = 0,
    first: int = 0,
) -> Table:
    nearest, zero = _axis(length, resize, padding)
    taps = nearest.copy()
    places = taps.view(np.int32).reshape(-1, 3)[:, :2]
    places[:] = places // spread * pitch + places % spread * each if each else places * pitch
    places += first
    places[zero, 0] = -1
    return Table(taps, taps.ctypes.data, nearest)


@lru_cache(64)
def _axis(
    length: int, resize: tuple[Any, ...], padding: tuple[tuple[str, int, int], ...]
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
