"""What a target provides that runs a network as a whole. Other packages may add one."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ..core.model import Control
from ..host.machine import cpu_flags
from ..loading.binding import Binding
from ..targets.interface import Target

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LEAST_DB = 45.0
"""How close to fp32 a faster runtime must stay."""
LOSSY = "int8"
"""Used only when asked for, and held to no 45 dB."""
_CPU_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "asimdhp"},
    "int16": {"avx2"},  # on Arm, integers are no faster than floats
}


class Runtime(Target):
    memory_factor: ClassVar[float] = 2.0
    """The peak of a run, in multiples of the graph's live feature maps."""
    runs_to_settle: ClassVar[int] = 0
    """After this many runs at one size it changes how it works, so checks wait until then."""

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


def has_hardware_for(precision: str, device: torch.device) -> bool:
    """Emulated half precision is many times slower than fp32."""
    if precision in {"fp32", "int8"}:
        return True
    if device.type == "cpu":
        return bool(_CPU_FLAGS[precision] & cpu_flags())
    if precision == "bf16":
        return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return precision == "fp16"
