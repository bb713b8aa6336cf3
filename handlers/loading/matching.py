"""Pairs weights with the class that they belong to. Nothing is ever loaded partially."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..architectures.interface import StateDict
from ..core.failures import explain
from ..core.settings import Settings
from ..errors import ModelError
from .source import Code
from .user_code import classes_in


def users_own(
    candidates: Sequence[StateDict], path: Path, code: Code, settings: Settings
) -> tuple[nn.Module, str]:
    """Of the file's classes, the one that the weights fit."""
    fitting: list[tuple[nn.Module, str]] = []
    misfits: list[tuple[float, str]] = []
    for factory in classes_in(code, nn.Module):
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
                fitting.append((module, name))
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
        names = [name for _, name in fitting]
        raise ModelError(
            f"{path.name} fits {' and '.join(names)} in {code.path.name}. "
            f"Name one, as in `--model-file {code.path.name}:{names[-1]}`."
        )
    if not fitting:
        raise ModelError(min(reversed(misfits), key=lambda misfit: misfit[0])[1])
    return fitting[0]


def _construct(factory: Any, name: str, settings: Settings) -> nn.Module:
    try:
        module = factory(**(settings.model_args or {}))
    except Exception as error:
        raise ModelError(
            f"Creating {name} failed: {explain(error)}. Correct that, or pass its arguments as "
            "`--set 'model_args={name: value}'`."
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(f"{name} returned a {type(module).__name__}. Name a torch.nn.Module.")
    return module


def _distance_unbuilt(factory: Any, candidates: Sequence[StateDict]) -> float:
    """Ranks a class that could not be created: first if it sets the weights' top-level names."""
    code = getattr(inspect.unwrap(factory.__init__), "__code__", None)
    names = set(code.co_names) if code else set()
    heads = ({key.partition(".")[0] for key in weights} for weights in candidates)
    return 0 if any(wanted <= names for wanted in heads) else float("inf")


_INSTANCE_NORM_LEFTOVERS = ("running_mean", "running_var", "num_batches_tracked")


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
    given |= {key: value for key, value in weights.items() if key not in unused}
    faults = [
        f"{key} is {tuple(given[key].shape)} in the file but {tuple(tensor.shape)} in the class"
        for key, tensor in expected.items()
        if key in given and given[key].shape != tensor.shape
    ]
    faults += [f"{key} is missing from the file" for key in expected if key not in given]
    faults += [f"the class has no {key}" for key in given if key not in expected]
    if not faults:
        module.load_state_dict(given)
    return faults


def shortly(faults: list[str]) -> str:
    more = f", and {len(faults) - 2} more" if len(faults) > 2 else ""
    return "; ".join(faults[:2]) + more
