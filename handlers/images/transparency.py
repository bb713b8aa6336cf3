"""Chooses the colour that a network sees where a picture is transparent."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .frames import Frames, bits, joined


def fill_transparent(frames: Frames) -> Tensor:
    """RGB in which each fully transparent pixel has the colour of a visible one near it."""
    if frames.alpha is None:
        return frames.rgb
    known = _quickest(bits(frames.alpha)[..., 0]) != 0
    if known.all() or not known.any():
        return frames.rgb
    # With a fourth sample a pixel is one machine word, which moves far faster.
    padded = joined(frames.rgb, frames.alpha)
    words = padded.view(torch.int32 if padded.dtype == torch.uint8 else torch.int64)[..., 0]
    for colours, visible in zip(_quickest(words), known, strict=True):
        _spread(colours, visible)
    return joined(*padded.split(1, 3)[:3])


def _quickest(values: Tensor) -> Any:
    """On a CPU, NumPy copies through a mask two to four times as fast as torch."""
    return values.numpy() if values.is_cpu else values


def _copy(target: Any, source: Any, where: Any) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, source, where=where)
    else:
        target.copy_(torch.where(where, source, target))


def _spread(colours: Any, known: Any) -> None:
    """Fills in place: two pixels outwards at this size, and the rest from half the size."""
    for _ in range(2):
        for plane, mask in ((colours, known), (colours.T, known.T)):
            for target, source in ((np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:])):
                edge = mask[source] > mask[target]
                _copy(plane[target], plane[source], edge)
                mask[target] |= edge
    if known.all() or not known.any():
        return
    coarse = +colours[::2, ::2]
    _spread(coarse, known[::2, ::2] & True)  # both are copies
    for part in (np.s_[top::2, left::2] for top in (0, 1) for left in (0, 1)):
        height, width = known[part].shape
        _copy(colours[part], coarse[:height, :width], ~known[part])
