"""Reads an ONNX file as a `Program`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .program import Node, Program


def read(path: Path, inputs: list[str], output: str, kept: Sequence[str] = ()) -> Program:
    import onnx

    model = onnx.load(path)
    opset = next(entry.version for entry in model.opset_import if entry.domain in {"", "ai.onnx"})
    constants = {each.name: _tensor(each) for each in model.graph.initializer}
    nodes = [_node(node, opset, model.producer_name) for node in model.graph.node]
    return Program(nodes, constants, inputs, output, kept={name: name for name in kept})


def _node(node: Any, opset: int, producer: str) -> Node:
    from onnx import TensorProto, helper

    operator = node.op_type if node.domain in {"", "ai.onnx"} else f"{node.domain}.{node.op_type}"
    attributes = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        value = _tensor(value) if isinstance(value, TensorProto) else value
        attributes[attribute.name] = value.decode() if isinstance(value, bytes) else value
    if operator == "Split":
        attributes["num_outputs"] = len(node.output)
    if operator == "Softmax" and opset < 13:
        attributes = {"axis": 1, "flattens": True} | attributes
    # torch writes an adaptive pooling as a plain one with no `ceil_mode`.
    if operator in {"AveragePool", "MaxPool"} and producer == "pytorch" and opset >= 10:
        attributes["adaptive"] = "ceil_mode" not in attributes
    if operator == "Resize" and producer == "tf2onnx":
        attributes["by_factor"] = True
    operator = "Upsample" if operator == "Resize" and opset < 11 else operator
    return Node(operator, list(node.input), list(node.output), attributes)


def _tensor(proto: Any) -> Tensor:
    from onnx import numpy_helper

    return torch.from_numpy(numpy_helper.to_array(proto).copy())
