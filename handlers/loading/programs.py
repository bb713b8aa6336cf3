"""Loads the formats that carry their own code: TorchScript and .pt2."""

from __future__ import annotations

import pickle
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..backends import torchscript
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
        names = [argument.name for argument in module.forward.schema.arguments[1:]]
        with zipfile.ZipFile(path) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            examples = _Examples(archive.open(f"{folder}/traced_inputs.pkl")).load()["forward"]
        inputs = [
            _spec(name, dtype, [None, *shape[1:]])
            for name, (dtype, shape) in zip(names, examples, strict=True)
        ]
    return module.float().eval(), inputs


class _Examples(pickle.Unpickler):
    """Reads the type and shape of a trace's examples. torch loses them if it assigns to a slice."""

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]

    def find_class(self, module: str, name: str) -> Any:
        if name.endswith("Storage"):
            return getattr(torch, name).dtype
        if name.startswith("_rebuild_tensor"):
            return lambda dtype, offset, shape, *_: (dtype, shape)
        return lambda contents=None, *_: contents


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
