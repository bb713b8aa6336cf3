"""Gives a whole run in torch a checkpoint before each of its layers."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..core.model import Control


class Layers:
    def __init__(self) -> None:
        self._count = 0
        """How many layers the last run had, from which the next one's progress is estimated."""

    @contextmanager
    def checked(self, control: Control) -> Iterator[None]:
        thread, is_paused = threading.get_ident(), False
        entered: list[nn.Module] = []

        @contextmanager
        def keeping() -> Iterator[None]:
            """Some networks note the picture's size in their attributes, for later layers."""
            nonlocal is_paused
            modules = list(entered[0].modules())
            places = [place for each in modules for place in (vars(each), each._buffers)]
            saved, is_paused = [dict(place) for place in places], True
            try:
                yield
            finally:
                for place, values in zip(places, saved, strict=True):
                    place.update(values)
                is_paused = False

        def before(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread and not (is_paused or torch.jit.is_tracing()):
                entered.append(module)
                control.checkpoint(
                    len(entered) / (self._count + 1) if self._count else None, keeping
                )

        # A hook on the network itself would be copied, exported and captured with it.
        with register_module_forward_pre_hook(before):
            yield
        self._count = len(entered)
