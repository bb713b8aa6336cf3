"""Pairs weights with the class that they belong to. Nothing is ever loaded partially."""

from __future__ import annotations

import inspect
import re
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..architectures.interface import StateDict
from ..core.failures import explain
from ..core.settings import Settings
from ..errors import ModelError, summarise
from .source import Code
from .user_code import classes_in


def users_own(
    candidates: Sequence[StateDict], path: Path, code: Code, settings: Settings
) -> tuple[nn.Module, str, StateDict]:
    """Of the file's classes, the one that the weights fit. Also its name, and those weights."""
    fitting: list[tuple[nn.Module, str, StateDict]] = []
    misfits: list[tuple[float, str]] = []
    with _cuda_as_cpu():
        factories = classes_in(code, nn.Module)
    for factory in factories:
        name = getattr(factory, "__name__", str(code.name))
        try:
            module = _construct(factory, name, settings)
        except ModelError as error:
            misfits.append((_distance_unbuilt(factory, candidates), str(error)))
            continue
        attempts = []
        for weights in candidates:
            attempts.append(load_if_fitting(module, weights))
            if not attempts[-1]:
                fitting.append((module, name, weights))
                break
        else:
            faults = min(attempts, key=len)
            message = (
                f"{path.name} does not fit {name} in {code.path.name}: {shortly(faults)}. Check "
                "that they belong together, and pass the arguments that it was trained with as "
                "`--set 'model_args={name: value}'`."
            )
            misfits.append((len(faults), message))
    if len(fitting) > 1:
        names = [name for _, name, _ in fitting]
        raise ModelError(
            f"{path.name} fits {' and '.join(names)} in {code.path.name}. "
            f"Name one, as in `--model-file {code.path.name}:{names[-1]}`."
        )
    if not fitting:
        raise ModelError(min(reversed(misfits), key=lambda misfit: misfit[0])[1])
    return fitting[0]


def _construct(factory: Any, name: str, settings: Settings) -> nn.Module:
    try:
        with _cuda_as_cpu():
            module = factory(**(settings.model_args or {}))
    except Exception as error:
        raise ModelError(
            f"Creating {name} failed: {explain(error)}. Correct that, or pass its arguments as "
            "`--set 'model_args={name: value}'`."
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(f"{name} returned a {type(module).__name__}. Name a torch.nn.Module.")
    return module


class _CudaAsCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def on_cpu(value: Any) -> Any:
            is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "cpu" if is_cuda else value

        if func is Tensor.cuda:
            return args[0]
        return func(*map(on_cpu, args), **{k: on_cpu(v) for k, v in (kwargs or {}).items()})


def _cuda_as_cpu() -> AbstractContextManager[object]:
    """Research code often moves itself to a GPU while it is built. Without one, it stays put."""
    return nullcontext() if torch.cuda.is_available() else _CudaAsCpu()


def _distance_unbuilt(factory: Any, candidates: Sequence[StateDict]) -> float:
    """Ranks a class that could not be created: first if it sets the weights' top-level names."""
    code = getattr(inspect.unwrap(factory.__init__), "__code__", None)
    names = set(code.co_names) if code else set()
    heads = ({key.partition(".")[0] for key in weights} for weights in candidates)
    return 0 if any(wanted <= names for wanted in heads) else float("inf")


_INSTANCE_NORM_LEFTOVERS = ("running_mean", "running_var", "num_batches_tracked")
_NORM_KEYS = (
    (r"(\w+)_g$", r"parametrizations.\1.original0"),
    (r"(\w+)_v$", r"parametrizations.\1.original1"),
    (r"(\w+)_orig$", r"parametrizations.\1.original"),
    (r"(\w+)(_[uv])$", r"parametrizations.\1.0.\2"),
    (r"parametrizations\.(\w+)\.original0$", r"\1_g"),
    (r"parametrizations\.(\w+)\.original1$", r"\1_v"),
    (r"parametrizations\.(\w+)\.original$", r"\1_orig"),
    (r"parametrizations\.(\w+)\.0\.(_[uv])$", r"\1\2"),
)


def load_if_fitting(module: nn.Module, weights: StateDict) -> list[str]:
    """Loads the weights, or returns every reason why they do not fit."""
    expected = module.state_dict()
    # Old releases of torch saved statistics for InstanceNorm that it does not use.
    unused = {
        f"{name}.{leftover}"
        for name, layer in module.named_modules()
        if isinstance(layer, nn.InstanceNorm2d) and not layer.track_running_stats
        for leftover in _INSTANCE_NORM_LEFTOVERS
    }
    given = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")}
    given |= {_renamed(k, expected): value for k, value in weights.items() if k not in unused}
    faults = [
        f"{key} is {tuple(given[key].shape)} in the file but {tuple(tensor.shape)} in the class"
        for key, tensor in expected.items()
        if key in given and given[key].shape != tensor.shape
    ]
    faults += [f"{key} is missing from the file" for key in expected if key not in given]
    faults += [f"the class has no {key}" for key in given if key not in expected]
    try:  # a class may adapt keys itself while it loads
        module.load_state_dict(_in_todays_format(given, module))
    except Exception as error:
        return faults or [summarise(error)]
    return []


def _in_todays_format(weights: StateDict, module: nn.Module) -> StateDict:
    """Without the versions that a state dict carries, layers take it for one of their oldest."""
    marked: Any = OrderedDict(weights)
    marked._metadata = getattr(module.state_dict(), "_metadata", None)
    return marked


def _renamed(key: str, expected: StateDict) -> str:
    """torch has an old and a new weight norm and spectral norm, whose keys differ."""
    if key not in expected:
        for pattern, replacement in _NORM_KEYS:
            if (other := re.sub(pattern, replacement, key)) in expected:
                return other
    return key


def shortly(faults: list[str]) -> str:
    more = f", and {len(faults) - 2} more" if len(faults) > 2 else ""
    return "; ".join(faults[:2]) + more
