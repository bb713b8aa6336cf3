"""A torch module that gives no picture. What it takes is read from its file where that says."""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ModelError
from ..loading.network import Loaded
from ..tensors.port import Port, Tensors, shape_of
from .interface import Executor

_USUAL_PHOTO = (None, 3, 224, 224)


class TorchExecutor(Executor):
    name = module = package = extra = "torch"

    def __init__(self, loaded: Loaded, threads: int, device: torch.device) -> None:
        self._loaded = loaded
        super().__init__(loaded.path, loaded.name, threads)
        self.device = str(device)
        self.inputs = loaded.inputs or [
            Port(name, np.dtype(np.float32)) for name in _arguments(loaded.module)
        ]
        self.outputs = []
        declared = self.inputs
        if len(declared) == 1 and declared[0].shape is None:
            self.inputs = [replace(declared[0], shape=_USUAL_PHOTO)]
        with suppress(Exception):
            self.outputs = [
                Port(name, array.dtype, shape_of([None, *array.shape[1:]][: array.ndim]))
                for name, array in self.trial[1].items()
            ]
        if not self.outputs:
            self.inputs = declared
        elif self.inputs is not declared:  # it takes photos, and may take other sizes too
            self.inputs = [replace(declared[0], shape=(None, 3, None, None))]

    def open(self) -> None:
        torch.set_num_threads(self.threads)

    @property
    def takes_one_at_a_time(self) -> bool:
        return all(port.shape and port.shape[0] == 1 for port in self.inputs) and all(
            port.shape for port in self.outputs
        )

    def run(self, tensors: Tensors) -> Tensors:
        arguments = [torch.tensor(tensors[port.name], device=self.device) for port in self.inputs]
        with torch.inference_mode():
            result = self._loaded.module(*arguments)
        if isinstance(result, list | tuple):
            result = {f"output_{index}": part for index, part in enumerate(result)}
        named = result if isinstance(result, dict) else {"output": result}
        arrays = {str(k): v.cpu().numpy() for k, v in named.items() if isinstance(v, Tensor)}
        if not arrays:
            raise ModelError(f"it returns a {type(result).__name__} with no tensor in it")
        return arrays


def _arguments(module: nn.Module) -> list[str]:
    if schema := getattr(module.forward, "schema", None):
        return [given.name for given in schema.arguments[1:] if not given.has_default_value()]
    parameters = inspect.signature(module.forward).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return needed or ["input"]
