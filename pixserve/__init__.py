"""Serves a trained image model with one command."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# In a checkout, handlers/, archiver/ and plugin/ lie beside this package instead of inside it.
if not Path(__file__).with_name("handlers").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from .api import bench, build, load, run, serve
    from .checking.checker import check
    from .client import Client
    from .comparing.comparison import compare
    from .handlers.errors import PixserveError
    from .handlers.models.script_request import decode
    from .sagemaker.deployment import delete, deploy
    from .sagemaker.predictor import Predictor
    from .serving.server import Server

__version__ = "0.1.0"
__all__ = [
    "Client",
    "PixserveError",
    "Predictor",
    "Server",
    "bench",
    "build",
    "check",
    "compare",
    "decode",
    "delete",
    "deploy",
    "load",
    "run",
    "serve",
]

_HOMES = {
    "Client": ".client",
    "PixserveError": ".handlers.errors",
    "Predictor": ".sagemaker.predictor",
    "Server": ".serving.server",
    "check": ".checking.checker",
    "compare": ".comparing.comparison",
    "decode": ".handlers.models.script_request",
    "delete": ".sagemaker.deployment",
    "deploy": ".sagemaker.deployment",
}


def __getattr__(name: str) -> object:
    # Lazy, because the metrics collector imports this package every few seconds.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".api"), __name__), name)
