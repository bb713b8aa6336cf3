"""Finds what a network that draws from noise takes: its noise, a class, and any other inputs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core.model import Field, Kind
from ..core.parameters import TYPES, Parameter
from ..core.settings import Settings
from ..core.tensors import TensorSpec
from ..core.values import nearest, quoted
from ..errors import SettingsError
from .arguments import declared_by, guesses_for, parameter_field

_NOISE = re.compile(r"z\d?|(input_|random_)?(noise|latent|eps)\w*", re.IGNORECASE)
_CLASS = re.compile(r"[cy]|.*(label|class|categor|digit|one_?hot).*", re.IGNORECASE)
_NOISE_SIZES = ("z_dim", "latent_dim", "latent_size", "noise_dim", "nz")
_CLASS_COUNTS = ("c_dim", "num_classes", "n_classes")
_FLOAT, _INTEGER = np.dtype(np.float32), np.dtype(np.int64)


def for_one(spec: TensorSpec, settings: Settings) -> tuple[int, ...]:
    """The input's shape for one picture."""
    sides = _declared(spec.name, settings).get("shape") or spec.shape
    if sides is None or None in sides[1:]:
        raise SettingsError(
            f"Nothing shows the shape of the input {spec.name}. Give it as in "
            f"`--set 'inputs={{{spec.name}: {{shape: [1, 100]}}}}'`."
        )
    return tuple(side or 1 for side in sides)


def noise_among(specs: Sequence[TensorSpec], settings: Settings) -> list[TensorSpec]:
    floats = [s for s in specs if s.dequantised().dtype.kind == "f" and not _is_one_number(s)]
    open_ = [s for s in floats if "kind" not in _declared(s.name, settings)]
    declared = [s for s in floats if _declared(s.name, settings).get("kind") == "noise"]
    named = [s for s in open_ if _NOISE.fullmatch(s.name)]
    unnamed = [s for s in open_ if len(specs) == 1 or not _CLASS.fullmatch(s.name)]
    if not (found := declared or named or unnamed * (len(unnamed) == 1)):
        raise SettingsError(
            f"The model takes {' and '.join(map(str, specs))}, and nothing shows which is noise. "
            f"Name it as in `--set 'inputs={{{(floats or specs)[0].name}: {{kind: noise}}}}'`."
        )
    return found


def field_for(spec: TensorSpec, settings: Settings, classes: int | None) -> Field:
    """For an input that is not noise. `classes` is how many the network has, if that is known."""
    declaration = _declared(spec.name, settings)
    kind = declaration.get("kind") or ("class" if _CLASS.fullmatch(spec.name) else None)
    shape = for_one(spec, settings) if spec.shape is not None or "shape" in declaration else ()
    size, spec = math.prod(shape), replace(spec, shape=shape)
    limits = {k: v for k, v in declaration.items() if k not in {"kind", "shape"}}
    if size > 1 and kind == "class":
        field = parameter_field(spec.name, limits, Parameter("integer", min=0, max=size - 1))
        return replace(field, spec=spec, is_one_hot=True)
    if size > 1 or kind == "tensor":
        return Field(spec.name, Kind.TENSOR, spec)
    found = Parameter(kind if kind in TYPES else {"b": "boolean"}.get(spec.dtype.kind, "number"))
    if spec.dtype.kind in "iu" and not spec.quantisation:  # as an index, -1 would be the last class
        found = Parameter("integer", min=0, max=classes and classes - 1)
    return replace(parameter_field(spec.name, limits, found), spec=spec)


def keywords_of(module: nn.Module, settings: Settings) -> list[Field]:
    """The optional numbers of a `forward`, such as StyleGAN's `truncation_psi`."""
    numbers = (each for each in declared_by(module) if each.is_number and not each.is_needed)
    return [found.field for each in numbers for found in guesses_for(each, settings)[:1]]


def classes_of(module: nn.Module) -> int | None:
    return min((len(table) for table in _weights(module, "Embedding")), default=None)


def check_declared(names: Sequence[str], settings: Settings) -> None:
    if strangers := [name for name in settings.inputs or () if name not in names]:
        raise SettingsError(
            f"The setting inputs names {quoted(strangers[0])}, which the model does not take. "
            f"{nearest(strangers[0], names)}"
        )


def specs_by_trial(module: nn.Module, settings: Settings, device: torch.device) -> list[TensorSpec]:
    """For a class, which records no shapes. Its attributes and its first layers suggest some."""
    names = [each.name for each in declared_by(module) if each.is_needed]
    unknown = [TensorSpec(name, _FLOAT) for name in names]
    noise = [spec.name for spec in noise_among(unknown, settings)]
    guesses = (list(_guesses(module, name, name in noise, settings)) for name in names)
    for specs in itertools.product(*guesses):
        zeros = (np.zeros(for_one(spec, settings), spec.dtype) for spec in specs)
        with suppress(Exception), torch.inference_mode():
            module(*(torch.from_numpy(each).to(device) for each in zeros))
            return list(specs)
    shapes = ", ".join(f"{n}: {{shape: [1, {100 if n in noise else 10}]}}" for n in names)
    raise SettingsError(
        f"The model runs on none of the shapes that were tried for {' and '.join(names)}. Give "
        f"its own, as in `--set 'inputs={{{shapes}}}'`."
    )


def _guesses(
    module: nn.Module, name: str, is_noise: bool, settings: Settings
) -> Iterator[TensorSpec]:
    counts, widths = _attributes(module, _CLASS_COUNTS), _weights(module, "Embedding")
    if shape := _declared(name, settings).get("shape"):
        shapes = [tuple(shape)]
    elif is_noise:
        first = [w.shape[1] for w in _weights(module, "Linear")]
        first += [w.shape[0] for w in _weights(module, "ConvTranspose2d")[:1]]
        joined = [0, *counts, *(table.shape[1] for table in widths)]  # a class may be appended
        sizes = _attributes(module, _NOISE_SIZES) + [n - k for n in first[:2] for k in joined]
        shapes = [(1, n, *more) for n in dict.fromkeys(sizes) if n > 1 for more in [(), (1, 1)]]
    else:
        shapes = [(1,), (1, 1)] * bool(widths) or [(1, k, *m) for k in counts for m in [(), (1, 1)]]
    for shape in shapes:
        is_index = not is_noise and math.prod(shape) == 1 and bool(widths)
        yield TensorSpec(name, _INTEGER if is_index else _FLOAT, shape)


def _weights(module: nn.Module, layer: str) -> list[torch.Tensor]:
    named = ((getattr(m, "original_name", type(m).__name__), m) for m in module.modules())
    return [w for name, m in named if name == layer and torch.is_tensor(w := m.weight)]


def _attributes(module: nn.Module, names: Sequence[str]) -> list[int]:
    return [value for name in names if type(value := getattr(module, name, None)) is int]


def _is_one_number(spec: TensorSpec) -> bool:
    return (
        spec.shape is not None
        and all(side == 1 for side in spec.shape[1:])
        and (spec.shape[:1] in {(), (1,), (None,)})
    )


def _declared(name: str, settings: Settings) -> dict[str, Any]:
    return dict((settings.inputs or {}).get(name, {}))
