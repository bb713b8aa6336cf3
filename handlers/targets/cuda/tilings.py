"""The two or three ways in which a kernel's work may be divided among blocks."""

from __future__ import annotations

from typing import NamedTuple

from ...compiler.graph import Op
from .anatomy import Anatomy
from .source import LANES, power_of_two

LEAST_DOT = 16
_VALUES_A_WARP = 4096
"""128 registers for each thread, of the 255 that it may have."""
_WIDEST_TILE = 128


class Tiling(NamedTuple):
    pixels: int
    channels: int
    warps: int = 4
    stages: int = 1
    depth: int = 64
    """How many inputs each step of a product takes."""
    widen: int = 1
    """So many neighbouring outputs share their inputs, as the columns of a wider kernel."""
    shifts: bool = False
    """A kernel's three columns are multiplied side by side, and then shifted and added."""

    def __str__(self) -> str:
        how = f", {self.widen} wide" * (self.widen > 1) + ", shifted" * self.shifts
        return f"{self.pixels}x{self.channels} in {self.warps} warps{how}"

    @property
    def step(self) -> int:
        """Shifted tiles overlap by two pixels."""
        return self.pixels - 2 * self.shifts

    def span(self, width: int) -> int:
        """How many of the tiles' places a row takes."""
        return width + -width % self.widen + 2 * self.shifts


def tilings_for(anatomy: Anatomy) -> list[Tiling]:
    """The one that is usually best comes first."""
    channels = power_of_two(max(anatomy.kernel.result.channels, LANES))
    channels = max(channels, LEAST_DOT) if anatomy.products else channels
    if anatomy.needs_all_channels:
        held = max(channels, power_of_two(anatomy.widest))
    else:
        # A gate holds two tiles at once.
        tiles = 1 + any(each.op is Op.CHANNELS for each in anatomy.layers)
        channels = min(channels, _WIDEST_TILE // tiles if anatomy.products else 64)
        held = channels * tiles
    if not anatomy.products:
        pixels = max(2048 // held, 1)
        counts = [pixels, 2 * pixels] if anatomy.kernel.core else [2 * pixels]
        return [Tiling(count, channels) for count in counts]
    # Layers after a product keep its input, a residual and their own result alive together.
    pixels = 4 * _VALUES_A_WARP // held // (2 if anatomy.needs_all_channels else 1)
    plain = Tiling(min(max(pixels, 64), 128), channels, 4 if pixels >= 64 else 8, 3)
    small = plain._replace(pixels=plain.pixels // 2, warps=4)
    core = anatomy.kernel.core
    if core not in anatomy.products or not core or core["weight"].shape[3] == 1:
        return [plain, small]
    is_adjacent = core["stride"][1] == core["dilation"][1] == 1
    if (widen := min(pixels // plain.pixels, 4)) < 2 or not is_adjacent:
        return [plain, plain._replace(warps=8), small]
    taps = core["weight"].shape[3]
    usual = 2 if taps <= 3 and held > LEAST_DOT else widen
    wide = plain._replace(pixels=plain.pixels * usual, widen=usual)
    if taps == 3 and held <= 32:
        return [wide, plain._replace(depth=32, shifts=True), wide._replace(warps=8, stages=4)]
    return [wide, wide._replace(warps=8), plain]
