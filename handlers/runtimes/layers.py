"""Lets a whole run in torch show progress and be cancelled before each of its layers."""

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
        thread, entered = threading.get_ident(), 0

        def before(module: nn.Module, _: Any) -> None:
            nonlocal entered
            if threading.get_ident() == thread and not torch.jit.is_tracing():
                entered += 1
                control.checkpoint(entered / (self._count + 1) if self._count else None)

        # A hook on the network itself would be copied, exported and captured with it.
        with register_module_forward_pre_hook(before):
            yield
        self._count = entered
