"""Finds networks that remember earlier pictures, in themselves or through their arguments."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.interface import Backend
from ..backends.pytorch import TorchBackend, named_outputs
from ..core.tensors import Array
from ..errors import ModelError
from .arguments import is_secondary, optional_tensors, photo_first
from .leaks import leaks
from .pairing import STATE

_ROUNDING = 1e-5
"""Of the largest value: results that differ by less, on average, are the same."""
_ALIKE = 1.5


def refuse_kept_state(
    name: str, run: Callable[[Array], Array], example: Array, resized: Array | None = None
) -> None:
    """Raises if the result for `example` depends on what ran before it.

    `resized` runs in between, since some networks start afresh at each new size.
    """
    dark, bright = np.flip(example) / 4, example.max() - example / 4

    def after(*earlier: Array | None) -> Array | None:
        for each in earlier:
            if each is not None:
                with suppress(Exception):
                    run(each.astype(example.dtype))
        with suppress(Exception), _seeded():
            return np.nan_to_num(run(example.copy()).astype(np.float64))
        return None

    # State that a probe left at another size may fail one run. Whoever runs it next reports two.
    if (first := after()) is None and (first := after()) is None:
        return

    def change(one: Array | None, other: Array | None) -> float:
        if one is None or other is None or one.shape != other.shape:
            return math.inf
        return float(np.abs(one - other).mean())

    if change(first, second := after(resized, dark)) <= _ROUNDING * np.abs(first).max():
        return
    results = first, second, after(), after(bright, bright, bright), after(dark)
    changes = [change(*pair) for pair in itertools.combinations(results, 2)]
    if max(changes) >= _ALIKE * min(changes):  # noise is the same whatever came before
        raise _keeps_state(name)


def refuse_leaks(name: str, run: Callable[[Tensor], Any], *unseen: Tensor) -> None:
    """`unseen` are two inputs whose shapes are new to the network."""
    with _seeded():
        if leaks(run, *unseen):
            raise _keeps_state(name)


def _keeps_state(name: str) -> ModelError:
    return ModelError(
        f"{name} keeps state between calls: its result for one input depends on another that it "
        "has seen. One caller's picture could so reach the next caller's result. Clear that "
        "state at the start of `forward`, or export the model without it."
    )


@contextmanager
def _seeded() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                seed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def refuse_state_in(backend: Backend) -> None:
    """For a model that makes no pictures. Its largest input is varied."""
    if not backend.may_keep_state:
        return
    try:
        inputs = backend.sample_run[0]
    except Exception:
        return
    name, example = max(inputs.items(), key=lambda entry: entry[1].size)
    if example.dtype in (np.uint8, np.int8):  # a made-up photo is flat
        example = np.random.default_rng(0).integers(128, size=example.shape).astype(example.dtype)

    def run(array: Array) -> Array:
        return np.concatenate([each.ravel() for each in backend(inputs | {name: array}).values()])

    if example.dtype.kind in "fiu":
        refuse_kept_state(backend.path.name, run, example)
    if isinstance(backend, TorchBackend) and example.ndim:
        tensors = {key: torch.tensor(each, device=backend.device) for key, each in inputs.items()}
        is_free = any(spec.shape and not spec.shape[-1] for spec in backend.inputs)
        refuse_leaks(
            backend.path.name,
            lambda tensor: backend.network(*(tensors | {name: tensor}).values()),
            *(torch.cat([tensors[name]] * copies, -1 if is_free else 0) for copies in (2, 3)),
        )


def state_inputs(backend: Backend, served: str | None = None) -> tuple[str, ...]:
    """The inputs that take what the model gave for the frame before. `served` is its picture."""
    if len(backend.inputs) == 1 and not isinstance(backend, TorchBackend):
        return ()
    with suppress(Exception):
        inputs, outputs = backend.sample_run
        photo = photo_first(backend.inputs)[0].name
        further = {name: array for name, array in inputs.items() if name != photo}
        spare = [array for name, array in outputs.items() if name != served and len(outputs) > 1]
        if (found := _handed_on(further, spare)) or not isinstance(backend, TorchBackend):
            return found
        tensors = [torch.tensor(array, device=backend.device) for array in inputs.values()]
        network = backend.network
        return state_arguments(network, lambda **more: network(*tensors, **more), {}, served)
    return ()


def state_arguments(
    module: nn.Module, call: Callable[..., Any], further: Mapping[str, Any], served: str | None
) -> tuple[str, ...]:
    """As `state_inputs`, for a `forward`. `call` runs it with `further`, and any more keywords."""
    optional = [name for name in optional_tensors(module) if name not in further]
    if not (optional or further):
        return ()
    with torch.inference_mode(), _seeded():
        result = call()
    outputs = named_outputs(result)
    spare = [tensor for name, tensor in outputs.items() if name != served and len(outputs) > 1]
    if found := (*_handed_on(further, spare), *filter(STATE.fullmatch, optional)):
        return found
    if not (spare and isinstance(result, list | tuple | dict)):
        return ()
    whole = result.values() if isinstance(result, dict) else result
    parts = [part for part in whole if part is not outputs.get(served or "")]
    optional = [name for name in optional if not is_secondary(name)]
    # States are taken in the order in which they are given back, or else as one tuple.
    guesses = [dict(zip(optional, parts[-len(optional) :], strict=False))]
    guesses += [{name: part} for name in optional for part in (*parts, tuple(parts))]
    for guess in filter(None, guesses):
        with suppress(Exception), torch.inference_mode(), _seeded():
            if not all(map(torch.equal, outputs.values(), named_outputs(call(**guess)).values())):
                return tuple(guess)
    return ()


def _handed_on(further: Mapping[str, Any], spare: Sequence[Array | Tensor]) -> tuple[str, ...]:
    shapes = [tuple(each.shape) for each in spare if each.ndim > 1]
    return tuple(
        name
        for name, value in further.items()
        if getattr(value, "ndim", 0) > 1
        and (STATE.fullmatch(name) or (tuple(value.shape) in shapes and not is_secondary(name)))
    )
