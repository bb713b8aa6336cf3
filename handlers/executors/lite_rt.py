"""TFLite files on LiteRT."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..tensors.port import BYTES, Port, Tensors, shape_of
from .interface import Executor


class LiteRtExecutor(Executor):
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
        self.inputs, self.outputs = _ports(interpreter)
        self._allocated = True

    def run(self, tensors: Tensors) -> Tensors:
        if not self._allocated:  # a size that the model refused leaves the interpreter unusable
            self.open()
        interpreter = self._interpreter
        slots = list(zip(self.inputs, interpreter.get_input_details(), strict=True))
        if any(tensors[port.name].shape != tuple(slot["shape"]) for port, slot in slots):
            self._allocated = False
            for port, slot in slots:
                interpreter.resize_tensor_input(slot["index"], tensors[port.name].shape)
            interpreter.allocate_tensors()
        for port, slot in slots:
            interpreter.set_tensor(slot["index"], tensors[port.name])
        interpreter.invoke()
        self._allocated = True
        results = (interpreter.get_tensor(s["index"]) for s in interpreter.get_output_details())
        return {port.name: array for port, array in zip(self.outputs, results, strict=True)}


def read_ports(path: Path) -> tuple[list[Port], list[Port]]:
    """Works even if LiteRT lacks one of the model's operators."""
    return _ports(_interpreter(path, 1))


def _interpreter(path: Path, threads: int) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=path.read_bytes(), num_threads=threads)


def _ports(interpreter: Any) -> tuple[list[Port], list[Port]]:
    # A signature has the names that the model's author gave.
    signatures = interpreter._get_full_signature_list()
    first: dict[str, Any] = next(iter(signatures.values()), {})
    signature = signatures.get("serving_default", first)

    def ports(side: str, details: list[dict[str, Any]]) -> list[Port]:
        names = {index: name for name, index in signature.get(side, {}).items()}
        return [_port(names.get(slot["index"], slot["name"]), slot) for slot in details]

    return (
        ports("inputs", interpreter.get_input_details()),
        ports("outputs", interpreter.get_output_details()),
    )


def _port(name: str, slot: dict[str, Any]) -> Port:
    dtype, (scale, zero) = np.dtype(slot["dtype"]), slot["quantization"]
    quantisation = (float(scale), int(zero)) if scale and dtype.kind in "iu" else None
    shape = shape_of(slot["shape_signature"]) or None
    return Port(name, BYTES if dtype.kind == "S" else dtype, shape, quantisation)
