"""Converts between 8-bit 4:2:0 and RGB on any device, with the filters that we give FFmpeg.

*Planes* are the bytes of Y, then Cb and then Cr, as one array of 1.5·H rows. Both sides are even.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..images.picture import Pixels

Siting = tuple[float, float]
"""How many pixels a colour sample lies below and to the right of the first of its four."""
LEFT, CENTRE, TOP_LEFT = SITINGS = (0.5, 0.0), (0.5, 0.5), (0.0, 0.0)
MATRICES = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
"""The shares of red and blue in luma, by the matrix's code in ITU-T H.273."""


class Yuv:
    def __init__(
        self, matrix: int, is_full_range: bool, siting: Siting, device: torch.device
    ) -> None:
        def tensor(values: Pixels) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        red, blue = MATRICES[matrix]
        luma = np.array([red, 1 - red - blue, blue])
        rows = luma, (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)
        forth = np.array(rows) * (1 if is_full_range else np.array([[219], [224], [224]]) / 255)
        back, black = np.linalg.inv(forth), np.array([0 if is_full_range else 16, 128, 128])
        # A half is added, because the cast to bytes rounds down.
        self._forth = tensor(np.vstack([black + 0.5, forth.T])[..., None, None]).unbind()
        self._back = tensor(np.vstack([0.5 - back @ black, back.T])).unbind()
        down, across = ([_cubic(np.arange(-2, 3) - (n - at) / 2) for n in (0, 1)] for at in siting)
        self._enlarging = tensor(np.array([[np.outer(a, b)] for a in down for b in across] * 2))
        down, across = ([_lanczos((np.arange(-5, 7) - at) / 2)] * 2 for at in siting)
        self._halving = [
            (tensor(np.reshape(down, (2, 1, -1, 1))), (2, 1)),
            (tensor(np.reshape(across, (2, 1, 1, -1))), (1, 2)),
        ]

    def to_rgb(self, planes: Tensor) -> Tensor:
        """1×H×W×3."""
        height, width = len(planes) * 2 // 3, planes.shape[1]
        chroma = pad(planes[height:].view(1, 2, height // 2, -1).float(), [2] * 4, "replicate")
        chroma = torch.pixel_shuffle(torch.conv2d(chroma, self._enlarging, groups=2), 2)
        layers = planes[:height], *chroma[0]
        rgb = _mixed(self._back, [each.view(1, height, width, 1) for each in layers])
        return rgb.clamp_(0, 255).byte().contiguous()

    def to_planes(self, rgb: Tensor) -> Tensor:
        mixed = _mixed(self._forth, list(rgb[0].unbind(2))).contiguous()
        chroma = pad(mixed[None, 1:], [5] * 4, "replicate")
        for weights, stride in self._halving:
            chroma = torch.conv2d(chroma, weights, stride=stride, groups=2)
        return torch.cat([mixed[0], chroma.reshape(-1, rgb.shape[2])]).clamp_(0, 255).byte()


yuv_for = lru_cache(16)(Yuv)


def _mixed(factors: tuple[Tensor, ...], layers: list[Tensor]) -> Tensor:
    """It is no matrix product, which a program may have let torch compute with fewer bits."""
    result = torch.addcmul(factors[0], factors[1], layers[0])
    return result.addcmul_(factors[2], layers[1]).addcmul_(factors[3], layers[2])


def _cubic(distances: Pixels) -> Pixels:
    far = np.abs(distances)
    outer = -0.6 * (far - 1) * (far - 2) ** 2 * (far < 2)
    return np.where(far < 1, 1.4 * far**3 - 2.4 * far**2 + 1, outer)


def _lanczos(distances: Pixels) -> Pixels:
    weights = np.sinc(distances) * np.sinc(distances / 3)
    return weights / weights.sum()
