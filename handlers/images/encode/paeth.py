"""PNG's Paeth filter, which leaves each byte's difference from the likeliest of three neighbours.

It is used on every row: the cheaper Up filter makes smooth pictures markedly larger.
"""

from __future__ import annotations

import numpy as np

from ..picture import Pixels

_PAETH = 4


def filtered(stored: Pixels, has_row_above: bool) -> Pixels:
    """From H×W×(bytes a pixel) to rows as PNG stores them, each led by its filter's number."""
    step = stored.shape[2]
    lines = stored.reshape(len(stored), -1)
    if not has_row_above:
        lines = np.vstack([np.zeros_like(lines[:1]), lines])
    rows, above = lines[1:], lines[:-1]
    result = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    result[:, 0] = _PAETH
    np.subtract(rows[:, :step], above[:, :step], out=result[:, 1 : 1 + step])
    prediction = _predicted(rows[:, :-step], above[:, step:], above[:, :-step])
    np.subtract(rows[:, step:], prediction, out=result[:, 1 + step :])
    return result


def _predicted(left: Pixels, up: Pixels, corner: Pixels) -> Pixels:
    """Paeth's predictor without widening or branching, both of which are slow in NumPy.

    With the corner outside low..high, the answer is the end further from it. Inside, it is that
    same end if it is at least twice as far as the other, and otherwise the corner.
    """
    low, high = np.minimum(left, up), np.maximum(left, up)
    middle = np.minimum(np.maximum(corner, low), high)
    below, beyond = middle - low, high - middle
    middle += beyond * (below <= beyond // 2).view(np.uint8)
    middle -= below * (beyond <= below // 2).view(np.uint8)
    return middle
