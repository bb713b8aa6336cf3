"""Loads the formats that carry their own code: TorchScript and .pt2."""

from __future__ import annotations

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import ModelError, summarise

Size = tuple[int, int]


def load_program(path: Path, kind: str, device: torch.device) -> tuple[nn.Module, Size | None]:
    """The module and, where the file records it, the size that it was exported with."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return (_torchscript if kind == "torchscript" else _exported)(path, device)
    except Exception as error:
        raise ModelError(
            f"torch {torch.__version__} cannot load {path.name}: {summarise(error)}. Export it "
            "again with this release of torch, or give its state dict and `--model-file`."
        ) from error


def _torchscript(path: Path, device: torch.device) -> tuple[nn.Module, Size | None]:
    module = torch.jit.load(str(path), map_location=device)
    size = None
    with suppress(Exception):  # only traced modules record their example, and not all of those
        shaped = torch.jit.load(str(path), map_location="cpu", _restore_shapes=True)
        size = _size(list(shaped.graph.inputs())[1].type().sizes())
    return module.float().eval(), size


def _exported(path: Path, device: torch.device) -> tuple[nn.Module, Size | None]:
    from torch.export.passes import move_to_device_pass

    with path.open("rb") as file:
        program = move_to_device_pass(torch.export.load(file), device)
    first_input = program.graph_signature.user_inputs[0]
    example = next(node for node in program.graph.nodes if node.name == first_input).meta["val"]
    return program.module(), _size(example.shape)


def _size(shape: Any) -> Size | None:
    static = len(shape) == 4 and all(isinstance(side, int) for side in shape[2:])
    return (shape[2], shape[3]) if static else None
