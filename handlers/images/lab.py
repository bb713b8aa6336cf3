"""CIELAB under D65, to and from sRGB in 0..1."""

from __future__ import annotations

import torch
from torch import Tensor

_RGB_TO_XYZ = torch.tensor(
    [
        (0.412453, 0.357580, 0.180423),
        (0.212671, 0.715160, 0.072169),
        (0.019334, 0.119193, 0.950227),
    ]
)
TO_XYZ = _RGB_TO_XYZ / _RGB_TO_XYZ.sum(1, keepdim=True)
"""Relative to white."""
AB_TO_ROOTS = torch.tensor([[1 / 500, 0], [0, 0], [0, -1 / 200]])
_KNEE = 6 / 29


def to_linear(coded: Tensor) -> Tensor:
    return torch.where(coded > 0.04045, ((coded + 0.055) / 1.055) ** 2.4, coded / 12.92)


def from_linear(light: Tensor) -> Tensor:
    return torch.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)


def root(xyz: Tensor) -> Tensor:
    return torch.where(xyz > _KNEE**3, xyz ** (1 / 3), xyz / (3 * _KNEE**2) + 4 / 29)


def cube(roots: Tensor) -> Tensor:
    return torch.where(roots > _KNEE, roots**3, 3 * _KNEE**2 * (roots - 4 / 29))


def lightness(rgb: Tensor) -> Tensor:
    """From 0 to 100. The channels come last."""
    return 116 * root(to_linear(rgb) @ TO_XYZ[1].to(rgb.device)) - 16


def to_rgb(lightness: Tensor, ab: Tensor) -> Tensor:
    """A colour that sRGB lacks gets paler. To clip it would change its lightness."""
    own = (lightness[..., None] + 16) / 116
    xyz = cube(own + ab @ AB_TO_ROOTS.T.to(ab.device))
    grey = cube(own).clamp_(0, 1)
    tint = xyz @ TO_XYZ.inverse().T.to(ab.device) - grey
    room = torch.where(tint > 0, 1 - grey, grey) / tint.abs().clamp_(min=1e-9)
    return from_linear(tint.mul_(room.amin(-1, keepdim=True).clamp_(max=1)).add_(grey).clamp_(0, 1))
