"""What runs inside a serving worker. A copy travels in every archive.

A request goes wire → decode → fit → runtime → encode → wire, and `Pipeline` holds those steps.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .core.settings import Settings
    from .images.picture import Picture
    from .models.pipeline import Pipeline
    from .torchserve.handler import ImageHandler

__all__ = ["ImageHandler", "Picture", "Pipeline", "Settings"]

_HOMES = {
    "ImageHandler": ".torchserve.handler",
    "Picture": ".images.picture",
    "Pipeline": ".models.pipeline",
    "Settings": ".core.settings",
}


def __getattr__(name: str) -> object:
    # Lazy, so that the metrics collector and the launcher never pay for importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
