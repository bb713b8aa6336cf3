"""What every executor provides."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..errors import ModelError
from ..tensors.port import BYTES, Array, Port, Tensors, bytes_array

_FREE_SIDES = (64, 224, 1)


class Executor(ABC):
    name: ClassVar[str]
    """As the setting `runtime` has it."""
    module: ClassVar[str]
    package: ClassVar[str]
    extra: ClassVar[str]
    names_missing_operator: ClassVar[str]
    """A pattern for its errors, whose groups are operators that it lacks."""

    inputs: list[Port]
    outputs: list[Port]

    def __init__(self, path: Path, kind: str, threads: int, gpu: int | None = None) -> None:
        self.path, self.kind, self.threads, self.gpu = path, kind, threads, gpu
        self.device = "cpu"
        self.warnings: list[str] = []
        self.open()

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.module) is not None

    @abstractmethod
    def open(self) -> None:
        """Loads the model for `threads`, and sets `inputs` and `outputs`."""

    @abstractmethod
    def run(self, tensors: Tensors) -> Tensors:
        """Takes arrays that fit `inputs`."""

    @property
    def label(self) -> str:
        return f"{self.name} on {self.device}"

    @property
    def takes_one_at_a_time(self) -> bool:
        """Whether it was exported for a batch of one. Larger ones are then run row by row."""
        ports = [*self.inputs, *self.outputs]
        return all(port.shape and port.shape[0] == 1 for port in ports)

    def use_threads(self, threads: int) -> None:
        if threads != self.threads:
            self.threads = threads
            self.open()

    def __call__(self, tensors: Tensors) -> Tensors:
        """Quantised outputs come back as the real numbers that they stand for."""
        if self.takes_one_at_a_time and (rows := len(next(iter(tensors.values())))) > 1:
            parts = [self({k: v[i : i + 1] for k, v in tensors.items()}) for i in range(rows)]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        results = self.run(tensors)
        for port in self.outputs:
            array = np.asarray(results[port.name])
            is_text = array.dtype.kind in "OSU"
            results[port.name] = (
                bytes_array(array.flat, array.shape) if is_text else port.to_real(array)
            )
        return results

    @cached_property
    def trial(self) -> tuple[Tensors, Tensors]:
        """Made-up inputs that the model takes, and its outputs. Raises the first failure."""
        failures = []
        for side in _FREE_SIDES:
            try:
                sample = {port.name: _made_up(port, side) for port in self.inputs}
                return sample, self(sample)
            except Exception as error:
                failures.append(error)
        raise failures[0]


def _made_up(port: Port, side: int) -> Array:
    if port.shape is None:
        raise ModelError(f"the file does not record the shape of {port.name!r}")
    shape = [1 if axis == 0 else side for axis in range(len(port.shape))]
    shape = [free if due is None else due for free, due in zip(shape, port.shape, strict=True)]
    if port.dtype.kind == "f":
        return np.random.default_rng(0).random(shape).astype(port.dtype)
    return np.full(shape, b"a" if port.dtype == BYTES else 0, port.dtype)
