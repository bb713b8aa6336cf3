"""Watches the operators that a network calls, below Python and TorchScript."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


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


class _DrawingOnTheCpu(LightDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Attention has this tag too, for a dropout that is off.
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in func.__name__:
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((each.device for each in tensors_in(args)), "cpu")
        here = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
        drawn = func(*tree_map_only(Tensor, Tensor.cpu, args), **here)
        if func.overloadpacket.__name__.endswith("_"):
            return args[0].copy_(drawn)
        return tree_map_only(Tensor, lambda each: each.to(device), drawn)


@contextmanager
def drawing_on_the_cpu(generator: torch.Generator) -> Iterator[None]:
    """A network's own noise goes on from `generator`, and so is the same on every device."""
    with torch.random.fork_rng([]), _DrawingOnTheCpu():
        torch.set_rng_state(generator.get_state())
        yield
