"""Watches the operators that a network calls, below Python and TorchScript."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class LightDispatchMode(TorchDispatchMode):
    """Any other mode makes torch import its compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def tensors_in(value: object) -> list[Tensor]:
    """Those among an operator's arguments or results."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


class Watching(LightDispatchMode):
    """Tells `watch` the name and the arguments of each operator."""

    def __init__(self, watch: Callable[[str, tuple[Any, ...]], None]) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watch(func.overloadpacket.__name__.rstrip("_"), args)
        return func(*args, **(kwargs or {}))
