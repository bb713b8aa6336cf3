"""Small ONNX models whose right answers are known, and a way to ask a model without a server."""

import io
import json
import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from pixserve.handlers.wire.messages import Request
from tests.support import answer

WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) - 5


def graph(path, nodes, inputs, outputs, constants=None, opsets=None, **saving):
    """Ports are `{name: (dtype, shape)}`, and nodes `(operator, inputs, output[, attributes])`."""

    def specs(given):
        return [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape
            )
            for name, (kind, shape) in given.items()
        ]

    made = [
        helper.make_node(op, ins.split(), [out], **dict(*rest)) for op, ins, out, *rest in nodes
    ]
    values = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    body = helper.make_graph(made, "test", specs(inputs), specs(outputs), values)
    sets = [helper.make_opsetid(*entry) for entry in ({"": 17} | (opsets or {})).items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(body, opset_imports=sets, ir_version=8), path, **saving)
    return path


def linear(path, batch="N", **saving):
    specs = {"x": ("float32", [batch, 4])}, {"y": ("float32", [batch, 3])}
    return graph(path, [("MatMul", "x w", "y")], *specs, {"w": WEIGHTS}, **saving)


def echo(path, dtype="float32", shape=("N", 2)):
    return graph(path, [("Identity", "x", "y")], {"x": (dtype, shape)}, {"y": (dtype, shape)})


def sum_and_difference(path):
    nodes, spec = [("Add", "a b", "sum"), ("Sub", "a b", "difference")], ("int64", ["N", 2])
    return graph(path, nodes, {"a": spec, "b": spec}, {"sum": spec, "difference": spec})


def doubler(path, dtype, axes, channels=3, side=None):
    """Nearest-neighbour ×2, in any layout."""
    shapes = [
        [{"N": 1, "C": channels}.get(axis, side * k if side else f"{axis}{k}") for axis in axes]
        for k in (1, 2)
    ]
    scales = np.float32([2 if axis in "HW" else 1 for axis in axes])
    constants = {"scales": scales, "roi": np.float32([])}
    specs = {"x": (dtype, shapes[0])}, {"y": (dtype, shapes[1])}
    return graph(path, [("Resize", "x roi scales", "y")], *specs, constants)


def colour_classifier(path):
    """Its three logits are the means of a photo's channels."""
    node = ("ReduceMean", "x", "y", {"axes": [2, 3], "keepdims": 0})
    return graph(path, [node], {"x": ("float32", ["N", 3, 16, 16])}, {"y": ("float32", ["N", 3])})


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def ask(model, body, limit=2**30, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return answer(model, [Request({"body": body}, headers, "m")], limit)[0]


def parsed(reply, status=200):
    assert reply.status == status, reply.body
    return json.loads(reply.body)


def exported(module, path, free, size=(64, 96)):
    axes = {"image": {2: "height", 3: "width"}} if free else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            *(module, (torch.rand(1, 3, *size),), path),
            input_names=["image"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return path
