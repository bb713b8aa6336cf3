"""The ways in which classifiers and segmenters want a photo's values, and a trial between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ..core.tensors import Array
from ..core.traits import RANGES

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Scaling:
    """As the settings of these names have it."""

    range: str = "0..1"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __call__(self, values: Array) -> Array:
        """From 0..1, with the channels last."""
        low, high = RANGES[self.range]
        return (values * (high - low) + low - np.asarray(self.mean)) / np.asarray(self.std)

    @property
    def ends(self) -> Array:
        """2×3: what black and white become."""
        return self(np.array([[0.0] * 3, [1.0] * 3]))

    @property
    def channels(self) -> int:
        return max(len(self.mean), len(self.std))

    @property
    def flags(self) -> str:
        def spelt(numbers: tuple[float, ...]) -> str:
            is_named = numbers in (IMAGENET_MEAN, IMAGENET_STD)
            return "imagenet" if is_named else ",".join(f"{number:g}" for number in numbers)

        numbers = [n for n in ("mean", "std") if getattr(self, n) != getattr(Scaling, n)]
        words = [f"range={self.range}"] * (self.range != Scaling.range or not numbers)
        words += [f"{name}={spelt(getattr(self, name))}" for name in numbers]
        return " ".join(f"--set {word}" for word in words)


UNIT = Scaling()
IMAGENET = Scaling(mean=IMAGENET_MEAN, std=IMAGENET_STD)
CENTRED = Scaling(mean=(0.5,))
CAFFE = Scaling("0..255", (103.94, 116.78, 123.68))
"""Its means are in BGR order, which most such networks take."""
COMMON = (UNIT, Scaling("-1..1"), IMAGENET, Scaling("0..255"))
KNOWN = (*COMMON, CENTRED, CAFFE)

_DIMMED = (1 / 4, 1 / 8, 1 / 16)
_CLEAR_LEAD = 0.2


def by_dimming(
    scalings: Iterable[Scaling], recognition: Callable[[Scaling, float], float], enough: float
) -> Scaling | None:
    """The scaling in which a network clearly keeps recognising a photo as the light fades.

    A well-lit photo is recognised in several. But only in the network's own scaling is a dark
    photo like those of its training. `recognition` takes the share of light, and gives 0..1.
    """
    scores = {
        scaling: float(np.mean([recognition(scaling, light) for light in _DIMMED]))
        for scaling in scalings
        if recognition(scaling, 1) >= enough
    }
    first, second, *_ = (*sorted(scores.values(), reverse=True), 0, 0)
    return max(scores, key=scores.__getitem__) if first - second >= _CLEAR_LEAD else None
