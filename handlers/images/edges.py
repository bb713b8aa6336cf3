"""A cut-out's edge: the matte at the photo's size, and the subject's own colour under it."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ..core.model import Control
from ..core.steps import Steps
from ..core.tensors import Array
from . import resample
from .decode.raster import row_blocks
from .picture import Picture, Pixels

_GUIDE_SIDE = 512
_RADIUS = 2
"""Of the guided filter's window, in the model's own pixels."""
_FLAT = 1e-3
"""A window whose colours vary less than this holds no edge for the matte to follow."""
_PURITY = 48
"""A pixel's colour counts as the subject's by its alpha to this power."""
_OPAQUE = 0.99
"""A higher alpha lets too little of the background through to matter."""
_FROM_AFAR = 0.1
"""The weight of the colour that comes from further away, beside a pure pixel's 1."""
_ALIKE = 0.01
"""Two colours whose squared distance is less than this cannot be told apart in a mixture."""


def along_edges(matte: Array, picture: Picture, control: Control) -> Steps[Pixels]:
    """Enlarges a matte to the picture with a fast guided filter (He and Sun, 2015).

    In each small window the matte is fitted as a linear function of the photo's colour. Those
    functions are smooth, so they can be enlarged, and then applied to the photo's own pixels.
    """
    peak = float(np.iinfo(picture.rgb.dtype).max)
    if picture.height <= matte.shape[0] and picture.width <= matte.shape[1]:  # it lacks no detail
        fitted = _resized(torch.from_numpy(matte)[None], (picture.height, picture.width))[0]
        return (fitted * peak + 0.5).clamp_(0, peak).numpy().astype(picture.rgb.dtype)
    longer = max(picture.height, picture.width)
    share = min(1, max(_GUIDE_SIDE, *matte.shape) / longer)
    size = (max(1, round(picture.height * share)), max(1, round(picture.width * share)))
    small = resample.resize(Picture(picture.rgb), *size, Image.Resampling.BOX)
    guide = torch.from_numpy(small.rgb.astype(np.float32) / peak).permute(2, 0, 1)
    target = _resized(torch.from_numpy(matte)[None], size)
    radius = max(1, round(_RADIUS * max(size) / max(matte.shape)))

    def mean(planes: Tensor) -> Tensor:
        for window, padding in (
            ((1, 2 * radius + 1), (0, radius)),
            ((2 * radius + 1, 1), (radius, 0)),
        ):
            planes = functional.avg_pool2d(planes, window, 1, padding, count_include_pad=False)
        return planes

    colour, level = mean(guide), mean(target)
    spread = mean(guide[:, None] * guide) - colour[:, None] * colour
    shared = mean(guide * target) - colour * level
    # Cramer's rule, since a solver takes far longer over so many 3×3 systems.
    rows = spread + _FLAT * torch.eye(3)[..., None, None]
    minors = torch.linalg.cross(rows.roll(-1, 0), rows.roll(-2, 0), dim=1)
    slopes = (minors * shared).sum(1) / (minors[0] * rows[0]).sum(0)
    offset = (level - (slopes * colour).sum(0)) * peak + 0.5
    lines = _resized(mean(torch.cat([slopes, offset])), (size[0], picture.width))

    alpha = np.empty(picture.rgb.shape[:2], picture.rgb.dtype)
    places = ((torch.arange(picture.height) + 0.5) * (size[0] / picture.height) - 0.5).clamp(min=0)
    for block in row_blocks(picture.height, picture.width):
        above = places[block].long()
        below = (above + 1).clamp(max=size[0] - 1)
        line = lines[:, above].lerp_(lines[:, below], places[block].frac()[:, None])
        rgb = torch.from_numpy(picture.rgb[block].astype(np.float32))
        for channel in range(3):
            line[3].addcmul_(line[channel], rgb[..., channel])
        alpha[block] = line[3].clamp_(0, peak).numpy()
        control.checkpoint(block.stop / picture.height)
        yield
    return alpha


def _resized(planes: Tensor, size: tuple[int, int]) -> Tensor:
    shrinks = size[0] < planes.shape[1] or size[1] < planes.shape[2]
    return functional.interpolate(planes[None], size, mode="bilinear", antialias=shrinks)[0]


def foreground(picture: Picture, alpha: Pixels, control: Control) -> Steps[Pixels]:
    """The picture's colours, without the old background's share where `alpha` is partial.

    The subject's and the background's colours are carried in from where each is pure. What their
    mixture leaves unexplained at a pixel is detail, and is added back (Forte and Pitié, 2021).
    """
    peak, (height, width) = float(np.iinfo(alpha.dtype).max), alpha.shape
    opaque = alpha.dtype.type(_OPAQUE * peak)
    step = -(-max(height, width) // _GUIDE_SIDE)
    # Single pixels are taken, since an average over an edge would be a mixture again.
    colours, cover = (
        torch.from_numpy(each[::step, ::step] / np.float32(peak)) for each in (picture.rgb, alpha)
    )
    weights = torch.stack([cover, 1 - cover]).clamp_(min=0.3) ** _PURITY
    if picture.alpha is not None:  # what is hidden may have any colour
        weights *= torch.from_numpy(picture.alpha[::step, ::step] > 0) + 1e-6
    pure = _spread(colours.permute(2, 0, 1) * weights[:, None], weights[:, None])

    result = picture.rgb.copy()
    flat = result.reshape(-1, 3)
    for block in row_blocks(height, width):
        is_soft = (alpha[block] > 0) & (alpha[block] <= opaque)
        if picture.alpha is not None:  # its own soft edges have their own colours already
            is_soft &= picture.alpha[block] == peak
        if len(places := np.flatnonzero(is_soft)):
            share = torch.from_numpy(alpha[block].take(places) / np.float32(peak))
            places += block.start * width
            rows, columns = np.divmod(places, width)
            points = np.stack([columns, rows], 1, dtype=np.float32) / step + 0.5
            grid = torch.from_numpy(points) * (2 / torch.tensor(cover.shape[::-1])) - 1
            near = functional.grid_sample(
                pure.flatten(0, 1)[None], grid[None, None], "bilinear", "border", False
            )
            seen = torch.from_numpy(flat.take(places, 0).T.astype(np.float32, order="C")) / peak
            own = _unmixed(seen, share, *near.view(2, 3, -1))
            flat[places] = own.mul_(peak).add_(0.5).clamp_(0, peak).numpy().T
        control.checkpoint()
        yield
    return result


def _unmixed(seen: Tensor, alpha: Tensor, front: Tensor, back: Tensor) -> Tensor:
    rest, gap = seen - torch.lerp(back, front, alpha), front - back
    # A rest along the line between the two colours is as likely an error of the matte.
    doubtful = gap * ((rest * gap).sum(0) / (gap.square().sum(0) + _ALIKE))
    return front + alpha * (doubtful + (rest - doubtful) / (alpha.square() + (1 - alpha).square()))


def _spread(sums: Tensor, weights: Tensor) -> Tensor:
    """Weighted colours, which come from ever further away where there is little weight."""
    if max(sums.shape[2:]) == 1:
        return sums / weights
    halved = (
        functional.avg_pool2d(each, 2, ceil_mode=True, divisor_override=2)
        for each in (sums, weights)
    )
    coarse = functional.interpolate(_spread(*halved), sums.shape[2:], mode="bilinear")
    return sums.add(coarse, alpha=_FROM_AFAR).div_(weights + _FROM_AFAR)


def over(rgb: Pixels, alpha: Pixels, colour: tuple[int, ...]) -> Pixels:
    peak, result = np.iinfo(rgb.dtype).max, np.empty_like(rgb)
    behind = torch.tensor(colour).clamp(0, 255) * (peak / 255)
    for rows in row_blocks(*alpha.shape):
        cover = torch.from_numpy(alpha[rows, :, None] / np.float32(peak))
        front = torch.from_numpy(rgb[rows].astype(np.float32))
        result[rows] = torch.lerp(behind, front, cover).add_(0.5).numpy()
    return result
