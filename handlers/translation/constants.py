"""The numbers that are taken for a network's own. Any other may come from a picture's size."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_RANGES = (0, 0.5, 1, 2, 127.5, 255)
_COLOURS = (0.299, 0.587, 0.114, 0.485, 0.456, 0.406, 1 / 0.229, 1 / 0.224, 1 / 0.225)
"""Luma's weights, and ImageNet's means and deviations."""
_FACTORS = (
    *(0.1, 0.2),  # of a residual, and of a leaky ReLU
    *(1 / 127.5, 1 / 255, 0.229, 0.224, 0.225),
    *(3, 1 / 3, 1 / 6, 2**0.5, 0.5**0.5, 0.044715, (2 / math.pi) ** 0.5),  # of activations
)
_RELU6 = 6
"""As a factor it could be a side's logarithm."""
_EPSILON, _UNBOUNDED = 1e-3, 6e4
_WIDEST_WINDOW, _ESA_WINDOW = 3, ([7, 7], [3, 3])
"""The pooling of plain networks, and the kernel and stride in the gate of RFDN and its heirs."""
_WIDEST_FILTER = 4


def unusual(constant: Tensor, operator: str, sides: Iterable[int], counts: Iterable[int]) -> float:
    """A number in an operand that may come from the picture's `sides`, or 0 if there is none.

    `counts` are how many channels the other operand may be a sum of.
    """
    if len(values := constant.unique().abs().tolist()) > 2:
        return 0  # more numbers than a height and a width have been learnt
    usual = [*_RANGES, *_COLOURS, *_FACTORS, *(n**-power for n in counts for power in (1, 0.5))]
    # People write 0.3 or 0.05. A side gives such a number if it is as round, as 80 / 100 does.
    digits = {*"123456789"} - {str(side).rstrip("0") for side in sides}
    usual += [int(digit) / 10**places for digit in digits for places in range(1, 5)]
    if (operator := operator.lower()) == "div":
        usual = [1 / each for each in usual if each]
    elif operator != "mul":
        usual.append(_RELU6)
        values = [value for value in values if _EPSILON < value < _UNBOUNDED]
    known = torch.tensor(usual)
    known = torch.cat([known, known.half().float()])
    return next((v for v in values if v and not ((known / v - 1).abs() < 1e-5).any()), 0)


def is_usual_window(kernel: list[int], strides: list[int]) -> bool:
    return max(kernel) <= _WIDEST_WINDOW or (kernel, strides) == _ESA_WINDOW


def is_usual_scale(scale: float) -> bool:
    return scale > 0 and math.isclose(whole := max(scale, 1 / scale), round(whole), rel_tol=1e-6)


def is_wide_filter(kernel: Tensor) -> bool:
    """Whether it is a blur, whose width was chosen. Training leaves no kernel symmetric."""
    is_wide = max(kernel.shape[2:]) > _WIDEST_FILTER
    return is_wide and torch.allclose(kernel, kernel.flip(-2, -1), rtol=1e-3)
