"""What a network expects of its input and promises of its output."""

from __future__ import annotations

from dataclasses import dataclass

RANGES = {"0..1": (0.0, 1.0), "-1..1": (-1.0, 1.0), "0..255": (0.0, 255.0)}


@dataclass(frozen=True)
class Traits:
    """The network maps N×3×H×W RGB in `range` to N×3×(scale·H)×(scale·W) in the same range."""

    range: str
    scale: int = 1
    multiple: int = 1
    """Both sides of the input must be multiples of this."""
    min_side: int = 1
    fixed_size: tuple[int, int] | None = None
    """The only height and width that the network takes, if it has one."""
    tiles_well: bool = True
    """False if it relies on the whole picture, so that tiles are likely to show."""
    unfit_precisions: tuple[str, ...] = ()
    """Those in which it is known to go wrong, such as `fp16`."""

    def padded(self, height: int, width: int) -> tuple[int, int]:
        """The smallest size that covers the given one and keeps the rules."""
        least = self.fixed_size or (self.min_side, self.min_side)
        return self._round_up(max(height, least[0])), self._round_up(max(width, least[1]))

    def _round_up(self, side: int) -> int:
        return -(-side // self.multiple) * self.multiple
