"""Reads state dicts out of checkpoints as people save them, never running a pickle's code."""

from __future__ import annotations

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..architectures.interface import StateDict
from ..errors import ModelError, summarise

# Best first: averaged weights are the ones that authors publish results with.
_WRAPPERS = (
    *("params_ema", "params-ema", "ema", "g_ema"),
    *("params", "state_dict", "model_state_dict", "model", "net"),
)
_MOST_FOREIGN_CLASSES = 200
_RESAVE = "Save the weights alone, with `torch.save(model.state_dict(), path)`."


class _Inert:
    """Stands in for any class or function that a pickle names, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_checkpoint(path: Path) -> object:
    """Foreign objects, such as the training run's arguments, come back as inert stand-ins."""
    stand_ins: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                with path.open("rb") as file:
                    return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            foreign = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not foreign or len(stand_ins) == _MOST_FOREIGN_CLASSES:
                raise ModelError(
                    f"{path.name} holds Python objects that cannot be read without running "
                    f"their code, or is damaged. {_RESAVE}"
                ) from error
            name = foreign[1] if "." in foreign[1] else f"builtins.{foreign[1]}"
            stand_ins.append((type("Inert", (_Inert,), {}), name))
        except Exception as error:
            raise _damaged(path, error) from error


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        from safetensors.torch import load_file
    except ImportError:
        raise ModelError(f"Reading {path.name} needs `pip install safetensors`.") from None
    try:
        return load_file(path)
    except Exception as error:
        raise _damaged(path, error) from error


def state_dicts(checkpoint: object, path: Path) -> list[StateDict]:
    """Every way to read the checkpoint as one network's weights, the likeliest first."""
    found = [variant for weights in _nested(checkpoint, 3) for variant in _unprefixed(weights)]
    if isinstance(checkpoint, Mapping) and not checkpoint:  # a network with no parameters
        return [{}]
    if not found:
        raise ModelError(f"{path.name} holds no state dict. {_RESAVE}")
    return found


def _damaged(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"{path.name} is cut off or damaged ({summarise(error, 120)}). Copy or download it again."
    )


def _nested(node: object, depth: int) -> Iterator[StateDict]:
    if "_modules" in getattr(node, "__dict__", ()):
        node = dict(_module_tensors(node, ""))
    if not isinstance(node, Mapping) or not all(isinstance(key, str) for key in node):
        return
    tensors = {key: value for key, value in node.items() if isinstance(value, Tensor)}
    if tensors and len(tensors) == len(node):
        yield tensors
        return
    if depth:
        for key in sorted(node, key=(lambda k: _WRAPPERS.index(k) if k in _WRAPPERS else 99)):
            yield from _nested(node[key], depth - 1)
    if tensors:  # weights with a step counter or the like beside them
        yield tensors


def _module_tensors(module: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The state dict of a module that was pickled whole."""
    state = getattr(module, "__dict__", {})
    for name, tensor in {**state.get("_parameters", {}), **state.get("_buffers", {})}.items():
        if tensor is not None and name not in state.get("_non_persistent_buffers_set", ()):
            yield prefix + name, tensor
    for name, child in state.get("_modules", {}).items():
        yield from _module_tensors(child, f"{prefix}{name}.")


def _unprefixed(weights: StateDict) -> Iterator[StateDict]:
    """The weights without DataParallel's, torch.compile's and a trainer's prefixes."""
    weights = {key.replace("_orig_mod.", ""): tensor for key, tensor in weights.items()}
    while True:
        yield weights
        heads = {key.partition(".")[0] for key in weights}
        if len(heads) > 1 or not all("." in key for key in weights):
            break
        weights = {key.partition(".")[2]: tensor for key, tensor in weights.items()}
    # A GAN saved whole has its generator beside the discriminator.
    for head in sorted(heads & {"generator", "netG", "net_g", "gen", "G"}):
        prefix = f"{head}."
        if part := {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}:
            yield from _unprefixed(part)
