"""Loads the formats that carry their own code: TorchScript and .pt2."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core import torchscript
from ..core.tensors import TensorSpec, shape_of
from ..errors import ModelError, summarise

Size = tuple[int, int]


def load_program(path: Path, kind: str, device: torch.device) -> tuple[nn.Module, list[TensorSpec]]:
    """The module and, where the file records them, the inputs that it was exported with."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return (_torchscript if kind == "torchscript" else _exported)(path, device)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"torch {torch.__version__} cannot load {path.name}: {summarise(error)}. Export it "
            "again with this release of torch, or give its state dict and `--model-file`."
        ) from error


def _torchscript(path: Path, device: torch.device) -> tuple[nn.Module, list[TensorSpec]]:
    module: Any = torchscript.load(path, device)
    inputs = []
    with suppress(Exception):  # only traced modules record their example, and not all of those
        shaped: Any = torchscript.load(path, "cpu", _restore_shapes=True)
        names = [argument.name for argument in module.forward.schema.arguments[1:]]
        types = [value.type() for value in list(shaped.graph.inputs())[1:]]
        inputs = [
            _spec(name, kind.dtype(), [None, *kind.sizes()[1:]])
            for name, kind in zip(names, types, strict=True)
        ]
    return module.float().eval(), inputs


def _exported(path: Path, device: torch.device) -> tuple[nn.Module, list[TensorSpec]]:
    from torch.export.passes import move_to_device_pass

    with path.open("rb") as file:
        program = move_to_device_pass(torch.export.load(file), device)
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    names = [name for name in program.graph_signature.user_inputs if name in examples]
    return program.module(), [_spec(n, examples[n].dtype, examples[n].shape) for n in names]


def _spec(name: str, dtype: torch.dtype, sides: Iterable[object]) -> TensorSpec:
    plain = "float32" if dtype.is_floating_point else str(dtype).removeprefix("torch.")
    return TensorSpec(name, np.dtype(plain), shape_of(sides))
