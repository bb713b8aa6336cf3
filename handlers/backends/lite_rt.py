"""TFLite files on LiteRT."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core.tensors import BYTES, Tensors, TensorSpec, shape_of
from .interface import Backend


class LiteRtBackend(Backend):
    name = "litert"
    module = "ai_edge_litert"
    package = "ai-edge-litert"
    extra = "tflite"
    names_missing_operator = (
        r"unresolved custom op: ([\w-]+)|builtin opcode '(\w+)'|\((Flex\w+)\) failed to prepare"
    )

    def open(self) -> None:
        self._interpreter = interpreter = _interpreter(self.path, self.threads)
        interpreter.allocate_tensors()
        self.inputs, self.outputs = _specs(interpreter)
        self._allocated = True

    @property
    def may_keep_state(self) -> bool:
        names = " ".join(each["op_name"] for each in self._interpreter._get_ops_details())
        return any(word in names for word in ("VARIABLE", "LSTM", "RNN", "SVDF"))

    def run(self, tensors: Tensors) -> Tensors:
        if not self._allocated:  # a size that the model refused leaves the interpreter unusable
            self.open()
        interpreter = self._interpreter
        slots = list(zip(self.inputs, interpreter.get_input_details(), strict=True))
        if any(tensors[spec.name].shape != tuple(slot["shape"]) for spec, slot in slots):
            self._allocated = False
            for spec, slot in slots:
                interpreter.resize_tensor_input(slot["index"], tensors[spec.name].shape)
            interpreter.allocate_tensors()
        for spec, slot in slots:
            interpreter.set_tensor(slot["index"], tensors[spec.name])
        interpreter.invoke()
        self._allocated = True
        results = (interpreter.get_tensor(s["index"]) for s in interpreter.get_output_details())
        return {spec.name: array for spec, array in zip(self.outputs, results, strict=True)}


def read_specs(path: Path) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Works even if LiteRT lacks one of the model's operators."""
    return _specs(_interpreter(path, 1))


def _interpreter(path: Path, threads: int) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=path.read_bytes(), num_threads=threads)


def tensor_indices(path: Path) -> list[dict[str, int]]:
    """Which tensor of the file each input is, and each output."""
    sides = _named_slots(_interpreter(path, 1))
    return [{name: slot["index"] for name, slot in side} for side in sides]


def _specs(interpreter: Any) -> tuple[list[TensorSpec], list[TensorSpec]]:
    inputs, outputs = ([_spec(*pair) for pair in side] for side in _named_slots(interpreter))
    return inputs, outputs


def _named_slots(interpreter: Any) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    # A signature has the names that the model's author gave.
    signatures = interpreter._get_full_signature_list()
    first: dict[str, Any] = next(iter(signatures.values()), {})
    signature = signatures.get("serving_default", first)
    details = interpreter.get_input_details(), interpreter.get_output_details()
    for side, slots in zip(("inputs", "outputs"), details, strict=True):
        names = {index: name for name, index in signature.get(side, {}).items()}
        yield [(names.get(slot["index"], slot["name"]), slot) for slot in slots]


def _spec(name: str, slot: dict[str, Any]) -> TensorSpec:
    dtype, (scale, zero) = np.dtype(slot["dtype"]), slot["quantization"]
    quantisation = (float(scale), int(zero)) if scale and dtype.kind in "iu" else None
    shape = shape_of(slot["shape_signature"]) or None
    return TensorSpec(name, BYTES if dtype.kind == "S" else dtype, shape, quantisation)
