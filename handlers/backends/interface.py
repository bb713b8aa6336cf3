"""What every backend provides."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..core.failures import is_out_of_memory
from ..core.tensors import (
    BYTES,
    Array,
    Tensors,
    TensorSpec,
    by_spec,
    bytes_array,
    conform,
    what_came,
)
from ..errors import BadRequest, ModelError, OutOfMemory, summarise
from ..images.layout import with_channels
from ..images.picture import Picture
from .conventions import Conventions, from_onnx, from_tflite

_FREE_SIDES = (64, 224, 1)


class Backend(ABC):
    name: ClassVar[str]
    """As the setting `runtime` has it."""
    module: ClassVar[str]
    package: ClassVar[str]
    extra: ClassVar[str]
    names_missing_operator: ClassVar[str]
    """A pattern for its errors, whose groups are operators that it lacks."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    prepare: Callable[[Picture], Array] | None = None
    """Makes its one input of a photo, if its library says how."""
    run_aside: Callable[[Tensors], Tensors] | None = None
    """Does a pass on the calling thread, beside any others, if that is faster than taking turns."""

    def __init__(
        self,
        path: Path,
        kind: str,
        threads: int,
        gpu: int | None = None,
        export: bytes | None = None,
        precision: str = "fp32",
    ) -> None:
        """`export` is an ONNX export of the torch model at `path`, to be run in its place."""
        self.path, self.kind, self.threads, self.gpu = path, kind, threads, gpu
        self.export, self.precision = export, precision
        self.device = "cpu"
        self.warnings: list[str] = []
        self.metadata: dict[str, str] = {}
        """The keys and values that an ONNX file's author gave it."""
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
        specs = [*self.inputs, *self.outputs]
        return all(spec.shape and spec.shape[0] == 1 for spec in specs)

    @property
    def may_keep_state(self) -> bool:
        """Whether a run can leave something behind for the next."""
        return self.kind != "onnx"

    def conventions(self, name: str) -> Conventions:
        """What the file records of the pixels in this input or output."""
        if self.kind != "tflite":
            return from_onnx(self.metadata, name, self.path if self.kind == "onnx" else None)
        for index, spec in enumerate(self.inputs):
            if spec.name == name and spec.dtype.kind == "f":  # integers are a photo's own levels
                return from_tflite(self.path, index)
        return Conventions()

    def use_threads(self, threads: int) -> None:
        if threads != self.threads:
            self.threads = threads
            self.open()

    def abort(self) -> None:  # noqa: B027
        """Makes the current `run` fail at its next layer, if it can. Another thread calls this."""

    def release_memory(self) -> None:  # noqa: B027
        """Gives back what an unusually large input made it take."""

    def conform(self, tensors: Tensors, loose: bool = False) -> Tensors:
        """Fits a caller's arrays to `inputs`, or raises an error that says how they differ."""
        return conform(by_spec(tensors, self.inputs), self.inputs, self.takes_one_at_a_time, loose)

    def answer(self, tensors: Tensors) -> Tensors:
        """Runs a caller's arrays. It has run others before, so a failure is blamed on these."""
        try:
            return self(tensors)
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory(f"Memory ran out on {what_came(tensors)}. Send less.") from None
            raise BadRequest(
                f"The model expected {' and '.join(map(str, self.inputs))}, and failed on "
                f"{what_came(tensors)} ({summarise(error).rstrip('.')}). "
                "Check their shapes and values."
            ) from error

    def __call__(self, tensors: Tensors) -> Tensors:
        """Quantised outputs come back as the real numbers that they stand for."""
        if self.takes_one_at_a_time and (rows := len(next(iter(tensors.values())))) > 1:
            parts = [self({k: v[i : i + 1] for k, v in tensors.items()}) for i in range(rows)]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        results = self.run(tensors)
        for spec in self.outputs:
            array = np.asarray(results[spec.name])
            is_text = array.dtype.kind in "OSU"
            results[spec.name] = (
                bytes_array(array.flat, array.shape) if is_text else spec.to_real(array)
            )
        return results

    @cached_property
    def sample_run(self) -> tuple[Tensors, Tensors]:
        """Made-up inputs that the model takes, and its outputs. Raises the first failure."""
        narrowed = (each for spec in self.inputs for each in with_channels(spec))
        failures = []
        for narrow in (None, *narrowed):
            try:
                return self.run_made_up(narrow)
            except Exception as error:
                failures.append(error)
        raise failures[0]

    def run_made_up(self, narrowed: TensorSpec | None) -> tuple[Tensors, Tensors]:
        """`narrowed` takes the place of the input that has its name."""
        specs = {spec.name: spec for spec in [*self.inputs, *filter(None, [narrowed])]}
        if len(specs) > 1:  # to some backends, a scalar looks like a tensor of unknown shape
            specs = {name: replace(s, shape=s.shape or ()) for name, s in specs.items()}
        failures = []
        for side in _FREE_SIDES:
            try:
                sample = {name: _made_up(spec, side) for name, spec in specs.items()}
                return sample, self(sample)
            except Exception as error:
                failures.append(error)
        raise failures[0]


def _made_up(spec: TensorSpec, side: int) -> Array:
    if spec.shape is None:
        raise ModelError(f"the file does not record the shape of {spec.name!r}")
    if not spec.shape and spec.dtype != BYTES:
        return np.ones((), spec.dtype)
    shape = [1 if axis == 0 else side for axis in range(len(spec.shape))]
    shape = [free if due is None else due for free, due in zip(shape, spec.shape, strict=True)]
    if spec.dtype.kind == "f":
        return np.random.default_rng(0).random(shape).astype(spec.dtype)
    return np.full(shape, b"a" if spec.dtype == BYTES else 0, spec.dtype)
