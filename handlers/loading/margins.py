"""Finds how much of its input's edge a network without padding uses up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from .adapters import Margin, Padded
from .programs import Size

Run = Callable[[Tensor], Tensor]

FITS_MOST = (192, 192)
"""A multiple of every usual stride and window."""
_LARGEST_SCALE = 8
_CLEARLY_LESS = 0.1


def may_be_unpadded(size: Sequence[int], made: Sequence[int]) -> bool:
    return any(_lost(size, made, scale) for scale in range(1, _LARGEST_SCALE + 1))


def _lost(size: Sequence[int], made: Sequence[int], scale: int) -> int:
    """At each edge, or 0 unless that is the same at all four."""
    down, across = (scale * side - kept for side, kept in zip(size, made, strict=True))
    return down // 2 if down == across > 0 and down % 2 == 0 else 0


def find_margin(run: Run, image: Tensor, made: Size, only: bool) -> tuple[Margin, Size] | None:
    """Also returns a size that works once it is padded. `run` made a picture of `made` of `image`.

    With `only`, no other size is tried.
    """
    size = height, _ = image.shape[2], image.shape[3]
    if not may_be_unpadded(size, made):
        return None
    # At 64 pixels, ×4 less 64 looks like ×3. No network loses more than 128.
    looks_whole = made[0] % height == 0
    if looks_whole and height > 128:
        return None
    scale = 0 if only or looks_whole else _scale_by_growing(run, image, made)
    scale = scale or _scale_by_shifting(run, image)
    if scale != int(scale) or not (lost := _lost(size, made, int(scale))):
        return None
    margin = Margin(int(scale), lost)
    spares = dict.fromkeys(-2 * margin.width % 2**power for power in range(7))
    for padded in (replace(margin, spare=spare) for spare in spares if not only):
        with suppress(Exception):
            Padded(run, padded)(image.new_zeros(*image.shape[:2], *FITS_MOST))  # type: ignore[arg-type]
            return padded, FITS_MOST
    return (margin, margin.inside(size)) if min(margin.inside(size)) > 0 else None


def _scale_by_growing(run: Run, image: Tensor, made: Size) -> float:
    """0 if the network takes no other size."""
    for more in (64, FITS_MOST[0]):
        with suppress(Exception):
            larger = run(image.new_zeros(*image.shape[:2], *(n + more for n in image.shape[2:])))
            return (larger.shape[2] - made[0]) / more or -1
    return 0


def _scale_by_shifting(run: Run, image: Tensor) -> int:
    """How much further the result moves than its input, or 0 if that does not show."""
    step = min(16, 2 ** (image.shape[3] // 6).bit_length() // 2) or 1
    seeded = torch.Generator().manual_seed(0)
    noise = torch.rand(*image.shape[:3], image.shape[3] + step, generator=seeded).to(image)
    with suppress(Exception):
        first, second = (run(part.clone()) for part in (noise[..., :-step], noise[..., step:]))
        shifts = range(0, min(first.shape[3], (_LARGEST_SCALE + 1) * step), step)
        errors = [(first[..., n:] - second[..., : -n or None]).square().mean() for n in shifts]
        (least, *others), order = torch.stack(errors).sort()
        return int(order[0]) if least < _CLEARLY_LESS * others[0] else 0
    return 0
