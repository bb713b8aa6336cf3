"""What an architecture provides, whether it is built in or registered by another package."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ..core.settings import Settings
from ..core.traits import Traits

StateDict = Mapping[str, Tensor]


def _unchanged(network: nn.Module, traits: Traits) -> nn.Module:
    return network


@dataclass(frozen=True)
class Architecture:
    name: str
    matches: Callable[[StateDict], bool]
    """Whether these weights have this architecture's telltale keys."""
    build: Callable[[StateDict, Settings], tuple[nn.Module, Traits]]
    """An empty network shaped for these weights, and its rules."""
    finish: Callable[[nn.Module, Traits], nn.Module] = _unchanged
    """What to serve, given the network with its weights loaded. It must map RGB to RGB."""
    reads: tuple[str, ...] = ("align_corners", "model_args")
    """Which of these two settings `build` uses. Whoever sets another gets a warning."""
