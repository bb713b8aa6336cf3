"""Runs a TorchScript graph in Python, because its own interpreter cannot read a symbolic size.

Only a symbolic trace uses this. If it fails, the module itself is traced for each size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .symbolic import SYMBOLS, exactly, truncated


def _raise(*_: Any) -> None:
    raise RuntimeError("its own code refuses the picture")


def _divided(x: Any, y: Any, rounding: str | None = None) -> Any:
    ways = {None: exactly(operator.truediv), "floor": operator.floordiv, "trunc": truncated}
    return ways[rounding](x, y)


_ANYTHING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["ListConstruct", "TupleConstruct"], lambda *items: list(items)),
    **dict.fromkeys(["unchecked_cast", "ListUnpack", "TupleUnpack"], lambda value: value),
    **dict.fromkeys(["Uninitialized", "format", "warn"], lambda *_: None),
    **{"__is__": operator.is_, "__isnot__": operator.is_not, "__not__": operator.not_},
    **{"__getitem__": operator.getitem, "TupleIndex": operator.getitem, "len": len, "list": list},
    **{name: operator.attrgetter(name) for name in ("dtype", "device")},
    "append": lambda items, item: items.append(item) or items,
    "size": lambda tensor, *dim: tensor.size(*dim) if dim else list(tensor.shape),
    "dim": lambda tensor: tensor.ndim,
    "NumToTensor": lambda x: x if isinstance(x, SYMBOLS) else torch.tensor(x),
    "RaiseException": _raise,
    "__interpolate": functional.interpolate,
}
_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")},
    **dict.fromkeys(["floordiv", "floor_divide"], operator.floordiv),
    **dict.fromkeys(["ScalarImplicit", "detach"], lambda x: x),
    **{"remainder": operator.mod, "floor": math.floor, "ceil": math.ceil, "div": _divided},
    **{"Int": torch.sym_int, "Float": torch.sym_float, "Bool": bool, "mul": exactly(operator.mul)},
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "slice": lambda items, start, end, step: items[start:end:step],
}
"""For sizes, which a trace keeps in tensors of no dimension, and a script in plain numbers."""


class Interpreted(nn.Module):
    def __init__(self, script: Any) -> None:
        super().__init__()
        self.script = script

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        graph, wanted = self.script.inlined_graph, self.script.forward.schema.arguments
        later = (kwargs.get(each.name, each.default_value) for each in wanted[1 + len(args) :])
        (result,) = _run(graph, [self.script, *args, *later], {})
        return result


def _run(block: Any, inputs: list[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip((each.unique() for each in block.inputs()), inputs, strict=True))
    for node in block.nodes():
        outputs, name = [each.unique() for each in node.outputs()], node.kind().split("::")[1]
        result = _evaluate(node, name, [values[each.unique()] for each in node.inputs()], values)
        is_several = len(outputs) != 1 or name in {"If", "Loop", "ListUnpack", "TupleUnpack"}
        values.update(zip(outputs, (result or ()) if is_several else [result], strict=False))
    return [values[each.unique()] for each in block.outputs()]


def _evaluate(node: Any, name: str, given: list[Any], values: dict[int, Any]) -> Any:
    if name == "Constant":
        return None if "Function" in node.output().type().kind() else node.output().toIValue()
    if name == "GetAttr":
        return getattr(given[0], node.s("name"))
    if name == "If":
        return _run(list(node.blocks())[0 if given[0] else 1], [], values)
    if name == "Loop":
        count, goes_on, *carried = given
        for index in range(count):
            if not goes_on:
                break
            goes_on, *carried = _run(next(node.blocks()), [index, *carried], values)
        return carried
    if name in _ANYTHING:
        return _ANYTHING[name](*given)
    tensors = [each for each in given if isinstance(each, Tensor)]
    is_symbolic = any(isinstance(each, SYMBOLS) for each in given)
    are_sizes = is_symbolic and all(type(each) is Tensor and not each.ndim for each in tensors)
    if name in _NUMBERS and are_sizes:
        return _NUMBERS[name](
            *(each.item() if isinstance(each, Tensor) else each for each in given)
        )
    if name in _NUMBERS and not tensors and name not in {"mul", "div"}:
        return _NUMBERS[name](*given)
    schema = torch._C.parse_schema(node.schema())
    packet = getattr(getattr(torch.ops, node.kind().split("::")[0]), name)
    pairs = list(zip(schema.arguments, given, strict=True))
    named = {each.name: value for each, value in pairs if each.kwarg_only}
    positional = (value for each, value in pairs if not each.kwarg_only)
    return getattr(packet, schema.overload_name or "default")(*positional, **named)
