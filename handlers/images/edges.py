"""A cut-out's edge: the matte at the photo's size, and the subject's own colour under it."""

from __future__ import annotations

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ..core.model import Control
from ..core.steps import Steps
from ..core.tensors import Array
from .frames import Frames, bits, blocks, empty
from .resizing import resize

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


def along_edges(matte: Array, photo: Frames, control: Control) -> Steps[Tensor]:
    """Enlarges a matte to the photo with a fast guided filter (He and Sun, 2015).

    In each small window the matte is fitted as a linear function of the photo's colour. Those
    functions are smooth, so they can be enlarged, and then applied to the photo's own pixels.
    """
    peak, device, (height, width) = photo.peak, photo.device, (photo.height, photo.width)
    coarse = torch.from_numpy(matte)[None].to(device)
    alpha = empty((1, height, width, 1), photo.rgb.dtype, device)
    if height <= matte.shape[0] and width <= matte.shape[1]:  # it lacks no detail
        fitted = _resized(coarse, (height, width))[..., None]
        return alpha.copy_((fitted * peak + 0.5).clamp_(0, peak))
    share = min(1, max(_GUIDE_SIDE, *matte.shape) / max(height, width))
    size = (max(1, round(height * share)), max(1, round(width * share)))
    guide = resize(Frames(photo.rgb), *size, Image.Resampling.BOX).rgb[0].permute(2, 0, 1)
    guide, target = guide.float() / peak, _resized(coarse, size)
    radius = max(1, round(_RADIUS * max(size) / max(matte.shape)))

    def mean(planes: Tensor) -> Tensor:
        for window, padding in (
            ((1, 2 * radius + 1), (0, radius)),
            ((2 * radius + 1, 1), (radius, 0)),
        ):
            planes = functional.avg_pool2d(planes, window, 1, padding, count_include_pad=False)
        return planes

    colour, level = mean(guide), mean(target)
    variance = mean(guide[:, None] * guide) - colour[:, None] * colour
    shared = mean(guide * target) - colour * level
    # Cramer's rule, since a solver takes far longer over so many 3×3 systems.
    rows = variance + _FLAT * torch.eye(3, device=device)[..., None, None]
    minors = torch.linalg.cross(rows.roll(-1, 0), rows.roll(-2, 0), dim=1)
    slopes = (minors * shared).sum(1) / (minors[0] * rows[0]).sum(0)
    offset = (level - (slopes * colour).sum(0)) * peak + 0.5
    lines = _resized(mean(torch.cat([slopes, offset])), (size[0], width))

    places = ((torch.arange(height, device=device) + 0.5) * (size[0] / height) - 0.5).clamp(min=0)
    for block in blocks(alpha):
        above = places[block].long()
        below = (above + 1).clamp(max=size[0] - 1)
        line = lines[:, above].lerp_(lines[:, below], places[block].frac()[:, None])
        rgb = photo.rgb[0, block].float()
        for channel in range(3):
            line[3].addcmul_(line[channel], rgb[..., channel])
        alpha[0, block, :, 0] = line[3].clamp_(0, peak)
        control.checkpoint(block.stop / height)
        yield
    return alpha


def _resized(planes: Tensor, size: tuple[int, int]) -> Tensor:
    shrinks = size[0] < planes.shape[1] or size[1] < planes.shape[2]
    return functional.interpolate(planes[None], size, mode="bilinear", antialias=shrinks)[0]


def foreground(photo: Frames, matte: Tensor, control: Control) -> Steps[Tensor]:
    """The photo's colours, without the old background's share where `matte` is partial.

    The subject's and the background's colours are carried in from where each is pure. What their
    mixture leaves unexplained at a pixel is detail, and is added back (Forte and Pitié, 2021).
    """
    peak, width, rgb, alpha = photo.peak, photo.width, photo.rgb[0], matte[0, ..., 0]
    own_alpha = None if photo.alpha is None else bits(photo.alpha)[0, ..., 0]
    step = -(-max(alpha.shape) // _GUIDE_SIDE)
    # Single pixels are taken, since an average over an edge would be a mixture again.
    colours, cover = (each[::step, ::step].float() / peak for each in (rgb, alpha))
    weights = torch.stack([cover, 1 - cover]).clamp_(min=0.3) ** _PURITY
    if own_alpha is not None:  # what is hidden may have any colour
        weights *= (own_alpha[::step, ::step] != 0) + 1e-6
    pure = spread(colours.permute(2, 0, 1) * weights[:, None], weights[:, None])
    to_grid = 2 / cover.new_tensor(cover.shape[::-1])

    result = empty(photo.rgb.shape, rgb.dtype, rgb.device).copy_(photo.rgb)
    for block in blocks(result):
        levels = alpha[block] if peak == 255 else alpha[block].int()
        is_soft = (levels > 0) & (levels <= int(_OPAQUE * peak))
        if own_alpha is not None:  # its own soft edges have their own colours already
            is_soft &= ~own_alpha[block] == 0
        if len(places := is_soft.flatten().nonzero()[:, 0]):
            share, flat = levels.take(places) / peak, bits(result)[0, block].view(-1, 3)
            points = torch.stack([places % width, places // width + block.start], 1)
            grid = (points / step + 0.5) * to_grid - 1
            near = functional.grid_sample(
                pure.flatten(0, 1)[None], grid[None, None], "bilinear", "border", False
            )
            seen = flat.index_select(0, places).view(rgb.dtype).float().T.contiguous() / peak
            own = _unmixed(seen, share, *near.view(2, 3, -1)).mul_(peak).add_(0.5).clamp_(0, peak)
            flat.index_copy_(0, places, bits(own.T.to(rgb.dtype)))
        control.checkpoint()
        yield
    return result


def _unmixed(seen: Tensor, alpha: Tensor, front: Tensor, back: Tensor) -> Tensor:
    rest, gap = seen - torch.lerp(back, front, alpha), front - back
    # A rest along the line between the two colours is as likely an error of the matte.
    doubtful = gap * ((rest * gap).sum(0) / (gap.square().sum(0) + _ALIKE))
    return front + alpha * (doubtful + (rest - doubtful) / (alpha.square() + (1 - alpha).square()))


def spread(sums: Tensor, weights: Tensor) -> Tensor:
    """Weighted colours, which come from ever further away where there is little weight."""
    if max(sums.shape[2:]) == 1:
        return sums / weights
    halved = (
        functional.avg_pool2d(each, 2, ceil_mode=True, divisor_override=2)
        for each in (sums, weights)
    )
    coarse = functional.interpolate(spread(*halved), sums.shape[2:], mode="bilinear")
    return sums.add(coarse, alpha=_FROM_AFAR).div_(weights + _FROM_AFAR)
