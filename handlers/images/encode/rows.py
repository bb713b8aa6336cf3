"""Hands a picture to an encoder a few rows at a time, so that no second copy of it is made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ..picture import Picture, Pixels

_BLOCK_BYTES = 1 << 18
_LEAST_SPANS_A_THREAD = 2
_S = TypeVar("_S")
_T = TypeVar("_T")


def channels(picture: Picture) -> int:
    return 3 if picture.alpha is None else 4


def blocks(picture: Picture) -> list[slice]:
    step = max(1, _BLOCK_BYTES // (picture.width * channels(picture) * picture.rgb.itemsize))
    return [slice(top, min(top + step, picture.height)) for top in range(0, picture.height, step)]


def mapped(
    work: Callable[[_S], _T], spans: Sequence[_S], threads: int, pause: Callable[[], None]
) -> Iterator[_T]:
    """The results in order. `pause` is called after each, and may raise."""
    threads = min(threads, len(spans) // _LEAST_SPANS_A_THREAD)
    pool = ThreadPoolExecutor(max(1, threads))
    try:
        for result in (pool.map if threads > 1 else map)(work, spans):
            yield result
            pause()
    finally:
        pool.shutdown(cancel_futures=True)


def interleaved(picture: Picture, rows: slice) -> Pixels:
    """Those rows as contiguous RGB or RGBA."""
    rgb = picture.rgb[rows]
    if picture.alpha is None and rgb.flags.c_contiguous:
        return rgb
    result = np.empty((*rgb.shape[:2], channels(picture)), rgb.dtype)
    # NumPy is several times slower when its innermost loop runs over three channels.
    for channel in range(3):
        result[..., channel] = rgb[..., channel]
    if picture.alpha is not None:
        result[..., 3] = picture.alpha[rows]
    return result
