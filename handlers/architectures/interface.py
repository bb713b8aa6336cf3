"""What a built-in architecture provides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ..settings import Settings
from ..traits import Traits

StateDict = Mapping[str, Tensor]


@dataclass(frozen=True)
class Architecture:
    name: str
    matches: Callable[[StateDict], bool]
    """Whether these weights have this architecture's telltale keys."""
    build: Callable[[StateDict, Settings], tuple[nn.Module, Traits]]
    """An empty network shaped for these weights, and its rules."""
