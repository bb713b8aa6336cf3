"""A torch module that gives no picture. What it takes is read from its file where that says."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..core.tensors import Shape, Tensors, TensorSpec, shape_of
from ..errors import ModelError
from .interface import Backend

_USUAL_SIZES = ((224, 224), (32, 32), (28, 28))


class TorchBackend(Backend):
    name = module = package = extra = "torch"

    def __init__(
        self,
        path: Path,
        module: nn.Module,
        inputs: list[TensorSpec],
        threads: int,
        device: torch.device,
        size: tuple[int, int] | None,
    ) -> None:
        """`inputs` is what its file records, and `size` its photos' height and width, if known."""
        self.network = module
        super().__init__(path, "torch", threads)
        self.device, self.outputs = str(device), []
        self.inputs = inputs or _arguments(module)
        if [(spec.shape, spec.dtype.kind) for spec in self.inputs] == [(None, "f")]:
            self.inputs = [replace(self.inputs[0], shape=self._photo_shape(size))]
        with suppress(Exception):
            self.outputs = [
                TensorSpec(name, array.dtype, shape_of([None, *array.shape[1:]][: array.ndim]))
                for name, array in self.sample_run[1].items()
            ]

    def open(self) -> None:
        torch.set_num_threads(self.threads)

    @property
    def takes_one_at_a_time(self) -> bool:
        return all(spec.shape and spec.shape[0] == 1 for spec in self.inputs) and all(
            spec.shape for spec in self.outputs
        )

    def run(self, tensors: Tensors) -> Tensors:
        arguments = [torch.tensor(tensors[spec.name], device=self.device) for spec in self.inputs]
        named = tensors.keys() - {spec.name for spec in self.inputs}
        with torch.inference_mode():
            result = self.network(*arguments, **{name: tensors[name].item() for name in named})
        arrays = {name: tensor.cpu().numpy() for name, tensor in named_outputs(result).items()}
        if not arrays:
            raise ModelError(f"it returns a {type(result).__name__} with no tensor in it")
        return arrays

    def _photo_shape(self, size: tuple[int, int] | None) -> Shape | None:
        def takes(*sides: int) -> bool:
            with suppress(Exception):
                return bool(self.run({self.inputs[0].name: np.zeros((1, *sides), np.float32)}))
            return False

        for height, width in [size] if size else _USUAL_SIZES:
            for channels in (3, 1):
                if takes(channels, height, width):
                    is_free = takes(channels, height + 32, width + 64)
                    return (
                        (None, channels, None, None) if is_free else (None, channels, height, width)
                    )
        return None


def named_outputs(result: object, place: str = "") -> dict[str, Tensor]:
    """The tensors that a `forward` has returned, alone or in tuples and dicts at any depth."""
    if isinstance(result, list | tuple):
        result = {f"{place or 'output'}_{index}": part for index, part in enumerate(result)}
    elif not isinstance(result, Mapping):
        return {place or "output": result} if isinstance(result, Tensor) else {}
    elif place:
        result = {f"{place}_{name}": part for name, part in result.items()}
    parts = (named_outputs(part, str(name)) for name, part in result.items())
    return {name: tensor for part in parts for name, tensor in part.items()}


def _arguments(module: nn.Module) -> list[TensorSpec]:
    """Floats, unless it has an embedding table and no convolution, as a model of tokens does."""
    if schema := getattr(module.forward, "schema", None):
        names = [given.name for given in schema.arguments[1:] if not given.has_default_value()]
    else:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    layers = {getattr(part, "original_name", type(part).__name__) for part in module.modules()}
    dtype = np.int64 if "Embedding" in layers and "Conv2d" not in layers else np.float32
    return [TensorSpec(name, np.dtype(dtype)) for name in names or ["input"]]
