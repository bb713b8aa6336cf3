"""Runs pictures of one size through the network together, which is what keeps a GPU busy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from ..picture import Pixels
from ..quality import psnr
from ..samples import COFFEE, PORTRAIT, sample
from ..traits import RANGES
from .fitter import Fitter
from .tensors import write_pixels

_UNMIXED_DB = 50.0


class Batcher:
    def __init__(self, fitter: Fitter) -> None:
        self._fitter = fitter

    def most_together(self, pixels: Pixels, budget: int) -> int:
        """How many pictures of this size one run may take."""
        fitter = self._fitter
        if fitter.runtime.always_in_bands or fitter.network.traits.fixed_size:
            return 1
        if not self._keeps_pictures_apart:
            return 1
        return max(1, budget // fitter.whole_bytes(fitter.padded(pixels), fitter.runtime))

    def run(self, batch: Sequence[Pixels]) -> tuple[list[Pixels], dict[str, str]]:
        fitter, traits = self._fitter, self._fitter.network.traits
        height, width = (side * traits.scale for side in batch[0].shape[:2])
        outputs = [np.empty((height, width, 3), pixels.dtype) for pixels in batch]
        with torch.inference_mode():
            results = fitter.forward(fitter.runtime, *map(fitter.padded, batch))
            for result, output in zip(results.split(1), outputs, strict=True):
                write_pixels(result, traits.range, output)
        return outputs, {"Runtime": fitter.runtime.label, "Fit": "whole", "Batch": str(len(batch))}

    @cached_property
    def _keeps_pictures_apart(self) -> bool:
        """A network that takes a mean over everything would mix callers' photos."""
        fitter, traits = self._fitter, self._fitter.network.traits
        size = traits.padded(48, 64)
        photos = sample(PORTRAIT, *size) // 2 + 127, sample(COFFEE, *size) // 3
        try:
            together = fitter.forward(fitter.runtime, *photos)
            apart = torch.cat([fitter.forward(fitter.runtime, photo) for photo in photos])
        except Exception:
            return False
        return psnr(together, apart, RANGES[traits.range]) >= _UNMIXED_DB
