"""What runs inside a serving worker. A copy travels in every archive.

An adapter hands requests to the `Worker`, which parses them into calls on a `Model`.
docs/internals/design.md follows one request through every package.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .images.picture import Picture
    from .torchserve.handler import ImageHandler

__all__ = ["ImageHandler", "Picture"]

_HOMES = {
    "ImageHandler": ".torchserve.handler",
    "Picture": ".images.picture",
    # Inside an archive, this package also stands in for `pixserve` itself.
    "load": ".models.in_archive",
    "decode": ".models.script_request",
    "PixserveError": ".errors",
}


def __getattr__(name: str) -> object:
    # Lazy, so that the metrics collector and the launcher never pay for importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "ImageHandler" and not find_spec("ts"):  # as on a Ray cluster with no TorchServe
        return import_module(".worker.handler", __name__).Handler
    return getattr(import_module(_HOMES[name], __name__), name)
