"""Imports spandrel whether or not torchvision and safetensors can be.

It imports both at once but hardly uses them, and a torchvision that was built for another torch
fails at import.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor

from ..errors import ModelError


def import_spandrel() -> Any:
    if sys.modules.get("spandrel"):
        return sys.modules["spandrel"]
    with (
        _real_or_stand_in("torchvision.transforms.functional", normalize=_normalize),
        _real_or_stand_in("safetensors.torch"),
    ):
        return import_module("spandrel")


def _normalize(image: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    return (image - image.new_tensor(mean).view(-1, 1, 1)) / image.new_tensor(std).view(-1, 1, 1)


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*arguments: object, **options: object) -> NoReturn:
            raise ModelError(
                f"It needs {self.__name__}.{name}, which cannot be imported here. "
                "Install the release of that package that goes with this torch."
            )

        return missing


@contextmanager
def _real_or_stand_in(name: str, **members: object) -> Iterator[None]:
    """The stand-in is gone afterwards, so that no other code takes it for the real package."""
    parts, stand_ins = name.split("."), dict[str, ModuleType]()
    try:
        import_module(name)
    except Exception:
        for depth in range(len(parts)):
            package = ".".join(parts[: depth + 1])
            stand_ins[package] = _StandIn(package)
        vars(stand_ins[name]).update(members)
    hidden = {package: sys.modules[package] for package in stand_ins if package in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for package in stand_ins:
            sys.modules.pop(package, None)
        sys.modules.update(hidden)
