"""Reads a TFLite file of floats as a `Program`.

Its images keep their channels last. The transposes round each convolution move no data.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.lite_rt import tensor_indices
from .program import Node, Program
from .spatial import Untranslatable

_TYPES = {0: np.float32, 1: np.float16, 2: np.int32, 4: np.int64, 6: np.bool_}
_SAME_NAME = "Add Sub Mul Div Pow Abs Neg Exp Log Sqrt Tanh Relu Floor Ceil Round Sin Cos Tile"
_SAME_INPUTS = {
    **{name.upper(): name for name in _SAME_NAME.split()},
    "LOGISTIC": "Sigmoid",
    "HARD_SWISH": "HardSwish",
    "PRELU": "PRelu",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "DEQUANTIZE": "Identity",  # of fp16 weights, since integers are refused
}
_REDUCTIONS = {"MEAN": "Mean", "SUM": "Sum", "REDUCE_MAX": "Max", "REDUCE_MIN": "Min"}
_BOUNDS = {1: (0, None), 2: (-1, 1), 3: (0, 6)}
"""Of the activations that a layer may have fused into it."""


def read(path: Path, inputs: list[str], output: str, kept: Sequence[str] = ()) -> Program:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    reader, (takes, gives) = _Reader(model), tensor_indices(path)
    for name in inputs:
        reader.nodes.append(Node("Identity", [name], [f"#{takes[name]}"]))
    for operator in reader.graph.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        name = names.get(max(code.builtinCode, code.deprecatedBuiltinCode), "CUSTOM")
        reader.add(code.customCode.decode() if code.customCode else name, operator)
    further = {name: f"#{gives[name]}" for name in kept}
    return Program(reader.nodes, reader.constants, inputs, f"#{gives[output]}", kept=further)


class _Reader:
    def __init__(self, model: Any) -> None:
        self._model, self.graph = model, model.subgraphs[0]
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}

    def add(self, name: str, operator: Any) -> None:
        tensors = [self.graph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0]
        if any(tensor.type not in _TYPES or tensor.sparsity for tensor in tensors):
            raise Untranslatable(f"its operator {name} works on quantised or sparse tensors")
        inputs, options = [self._name(index) for index in operator.inputs], operator.builtinOptions
        outputs = [f"#{index}" for index in operator.outputs]
        if name == "SPLIT":
            how = {"axis": self._numbers(inputs[0])[0], "num_outputs": len(outputs)}
            return self.nodes.append(Node("Split", inputs[1:], outputs, how))
        result = self._on_images(name, inputs, options) or self._on_any(name, inputs, options)
        if (fused := getattr(options, "fusedActivationFunction", 0)) in _BOUNDS:
            low, high = _BOUNDS[fused]
            result = (
                self._emit("Clip", result, min=low, max=high)
                if high
                else self._emit("Relu", result)
            )
        elif fused:
            raise Untranslatable(f"its operator {name} has an unusual activation")
        return self.nodes.append(Node("Identity", [result], outputs))

    def _on_any(self, name: str, inputs: list[str], options: Any) -> str:
        emit, first = self._emit, inputs[0]
        if name in _SAME_INPUTS:
            return emit(_SAME_INPUTS[name], *inputs)
        if name in _REDUCTIONS:
            return emit(f"Reduce{_REDUCTIONS[name]}", *inputs, keepdims=options.keepDims)
        match name:
            case "RELU6":
                return emit("Clip", first, min=0, max=6)
            case "LEAKY_RELU":
                return emit("LeakyRelu", first, alpha=options.alpha)
            case "GELU":
                return emit("Gelu", first, approximate="tanh" if options.approximate else "none")
            case "RSQRT":
                return emit("Reciprocal", emit("Sqrt", first))
            case "SQUARE" | "SQUARED_DIFFERENCE":
                root = emit("Sub", *inputs) if len(inputs) > 1 else first
                return emit("Mul", root, root)
            case "SOFTMAX" if options.beta == 1:
                return emit("Softmax", first)
            case "CONCATENATION":
                return emit("Concat", *inputs, axis=options.axis)
            case "RESHAPE":
                return emit("Reshape", first, (inputs[1:] or [self._constant(options.newShape)])[0])
            case "TRANSPOSE":
                return emit("Transpose", first, perm=self._numbers(inputs[1]))
            case "FULLY_CONNECTED":
                product = emit("MatMul", first, emit("Transpose", inputs[1]))
                return emit("Add", product, inputs[2]) if any(inputs[2:]) else product
            case "PAD" | "PADV2" | "MIRROR_PAD":
                sides = self._numbers(inputs[1])
                # A symmetric mirror repeats the edge, which one pixel of it does and no more.
                if name != "MIRROR_PAD" or options.mode == 0 or max(sides) <= 1:
                    mode = ["reflect", "edge"][options.mode] if name == "MIRROR_PAD" else "constant"
                    pads = self._constant(sides[::2] + sides[1::2])
                    return emit("Pad", first, pads, *inputs[2:], mode=mode)
            case "STRIDED_SLICE" if not (options.ellipsisMask or options.newAxisMask):
                return self._strided_slice(first, *map(self._numbers, inputs[1:]), options=options)
        raise Untranslatable(f"it uses the operator {name}")

    def _on_images(self, name: str, inputs: list[str], options: Any) -> str | None:
        image, more, how = inputs[0], [], dict[str, Any]()
        if hasattr(options, "strideH"):
            how["strides"] = options.strideH, options.strideW
            how["auto_pad"] = "VALID" if options.padding else "SAME_UPPER"
        if hasattr(options, "dilationHFactor"):
            how["dilations"] = options.dilationHFactor, options.dilationWFactor
        match name:
            case "CONV_2D":
                operator = "Conv"
                more = [self._emit("Transpose", inputs[1], perm=[0, 3, 1, 2]), *inputs[2:]]
            case "DEPTHWISE_CONV_2D":
                operator, how["group"] = "Conv", int(self.graph.tensors[int(image[1:])].shape[3])
                more = [self._emit("Transpose", inputs[1], perm=[3, 0, 1, 2]), *inputs[2:]]
            case "TRANSPOSE_CONV":
                operator, image = "ConvTranspose", inputs[2]
                more = [self._emit("Transpose", inputs[1], perm=[3, 0, 1, 2]), *inputs[3:]]
            case "MAX_POOL_2D" | "AVERAGE_POOL_2D":
                operator = "MaxPool" if name == "MAX_POOL_2D" else "AveragePool"
                how["kernel_shape"] = options.filterHeight, options.filterWidth
            case "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH":
                operator, how["blocksize"] = name.title().replace("_", ""), options.blockSize
            case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
                operator, more, how = "Resize", ["", "", inputs[1]], _resizing(name, options)
            case _:
                return None
        result = self._emit(
            operator, self._emit("Transpose", image, perm=[0, 3, 1, 2]), *more, **how
        )
        return self._emit("Transpose", result, perm=[0, 2, 3, 1])

    def _strided_slice(self, tensor: str, *bounds: list[int], options: Any) -> str:
        starts, ends, steps = bounds
        dropped = [axis for axis in range(len(starts)) if options.shrinkAxisMask >> axis & 1]
        for axis, step in enumerate(steps):
            first, last = (0, 2**62) if step > 0 else (-1, -(2**62))
            starts[axis] = first if options.beginMask >> axis & 1 else starts[axis]
            ends[axis] = last if options.endMask >> axis & 1 else ends[axis]
            ends[axis] = (starts[axis] + 1 or last) if axis in dropped else ends[axis]
        sliced = self._emit(
            "Slice", tensor, *map(self._constant, [starts, ends, [*range(len(steps))], steps])
        )
        return self._emit("Squeeze", sliced, axes=dropped) if dropped else sliced

    def _emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(Node(operator, inputs, [f"#n{len(self.nodes)}"], attributes))
        return self.nodes[-1].outputs[0]

    def _constant(self, value: Any) -> str:
        self.constants[name := f"#c{len(self.constants)}"] = torch.tensor(value)
        return name

    def _numbers(self, name: str) -> list[int]:
        if name not in self.constants:
            raise Untranslatable("it works out an operator's axes or padding as it runs")
        return self.constants[name].flatten().tolist()

    def _name(self, index: int) -> str:
        if index < 0:
            return ""
        tensor = self.graph.tensors[index]
        if (data := self._model.buffers[tensor.buffer].data) is not None and len(data):
            shape = () if tensor.shape is None else tuple(tensor.shape)
            array = np.frombuffer(bytes(data), _TYPES[tensor.type]).reshape(shape)
            self.constants[f"#{index}"] = torch.tensor(array)
        return f"#{index}"


def _resizing(name: str, options: Any) -> dict[str, Any]:
    is_linear, places = name == "RESIZE_BILINEAR", "asymmetric"
    if options.alignCorners:
        places = "align_corners"
    elif options.halfPixelCenters:
        places = "half_pixel" if is_linear else "tf_half_pixel_for_nn"
    return {
        "axes": [2, 3],
        "by_factor": True,  # TensorFlow has no other way to write a factor than as a size
        "mode": "linear" if is_linear else "nearest",
        "coordinate_transformation_mode": places,
        "nearest_mode": "round_prefer_ceil" if options.alignCorners else "floor",
    }
