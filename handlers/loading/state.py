"""Puts weights into a network only if every one of them fits."""

from __future__ import annotations

from torch import nn

from ..architectures.interface import StateDict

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
