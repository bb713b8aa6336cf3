"""What a target provides that runs a network as a whole. Other packages may add one."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ..core.model import Control
from ..loading.binding import Binding
from ..targets.interface import Target

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LEAST_DB = 45.0
"""How close to fp32 a faster runtime must stay."""
LOSSY = "int8"
"""Used only when asked for, and held to no 45 dB."""


class Runtime(Target):
    memory_factor: ClassVar[float] = 2.0
    """The peak of a run, in multiples of the graph's live feature maps."""

    @abstractmethod
    def __call__(self, images: Tensor) -> Tensor:
        """N×3×H×W fp32 on the network's device and in its range. May change `images`."""

    def forward(self, fresh: Callable[[], Tensor], binding: Binding, control: Control) -> Tensor:
        """`fresh` makes the images anew. The binding is empty unless it `takes_inputs`."""
        with control.computing():
            return self(fresh())

    @property
    def is_reference(self) -> bool:
        """Whether this is the runtime that the fidelity check compares all others with."""
        return (self.name, self.precision) == ("torch", "fp32")

    @property
    def starts_as_reference(self) -> bool:
        """Also true of one that runs as the reference at first, and checks what it changes to."""
        return self.is_reference

    @property
    def changed_decibels(self) -> float:
        """How far from fp32 such a runtime has found itself since it changed, at the worst."""
        return math.inf

    def specialise(self, images: Tensor) -> None:
        """Does now whatever it would do once pictures of this size had kept coming."""
