"""Fits a caller's arrays to a model's inputs, or says what was expected and what came."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import BadRequest
from ..values import quoted
from .port import BYTES, Array, Port, Tensors, described

MOST_ROWS = 4096
"""Of a request to a model that must be run row by row."""


def by_port(tensors: Tensors, ports: Sequence[Port]) -> Tensors:
    """A lone tensor goes to a lone input whatever it is called: exports rename them."""
    if len(tensors) == len(ports) == 1:
        return {ports[0].name: next(iter(tensors.values()))}
    if set(tensors) != {port.name for port in ports}:
        raise _mismatch(ports, tensors, "Send each input by its name.")
    return tensors


def conform(tensors: Tensors, ports: Sequence[Port], row_by_row: bool, loose: bool) -> Tensors:
    """With `loose`, the batch's axis may be left out, and rows may be flat."""
    if row_by_row:
        ports = [replace(port, shape=(None, *(port.shape or ())[1:])) for port in ports]
    fitted = {}
    for port in ports:
        array = tensors[port.name]
        array = _reshaped(array, port) if loose else array
        if not port.fits(array.shape):
            raise _mismatch(ports, tensors, "Send that shape; ? is any length.")
        if not array.size:
            raise _mismatch(ports, tensors, "Send at least one value.")
        fitted[port.name] = cast(array, port)
    if row_by_row:
        rows = {len(array) for array in fitted.values()}
        if len(rows) > 1 or max(rows) > MOST_ROWS:
            raise _mismatch(ports, tensors, f"Send as many rows of each, {MOST_ROWS:,} at most.")
    return fitted


def what_came(tensors: Tensors) -> str:
    shown = [
        (f"{quoted(name)} as " if name else "") + described(array.dtype, array.shape)
        for name, array in list(tensors.items())[:8]
    ]
    return " and ".join(shown) or "no tensor"


def _mismatch(ports: Sequence[Port], tensors: Tensors, fix: str) -> BadRequest:
    expected = " and ".join(map(str, ports))
    return BadRequest(f"The model expected {expected}, but got {what_came(tensors)}. {fix}")


def _reshaped(array: Array, port: Port) -> Array:
    if not port.shape or port.fits(array.shape):
        return array
    if port.fits((1, *array.shape)):
        return array[None]
    row = [side for side in port.shape[1:] if side is not None]
    is_known = len(row) == len(port.shape) - 1
    if is_known and array.ndim in (1, 2) and array.shape[-1] == math.prod(row):
        return array.reshape(math.prod(array.shape[:-1]), *row)
    return array


def cast(array: Array, port: Port) -> Array:
    """To the port's type, unless that would change a value. Floats may be quantised."""
    if array.dtype == port.dtype:
        return np.require(array, requirements=["C", "A"])
    if not array.size:
        return array.astype(port.dtype)
    if BYTES in (array.dtype, port.dtype):
        raise _mismatch([port], {port.name: array}, "Send that type.")
    least, most = array.min(), array.max()
    if port.quantisation and array.dtype.kind == "f":
        (low, high), step = port.real_range, port.quantisation[0]
        if low - step <= least and most <= high + step:
            return port.from_real(array)
    with np.errstate(all="ignore"):
        result = array.astype(port.dtype, order="C")
        if port.dtype.kind == "f":
            kept = np.isfinite(result) == np.isfinite(array)
        else:
            kept = (result == array) & ((result < 0) == (array < 0))
    if not np.all(kept):
        real = " Or send floats from {:.4g} to {:.4g}." if port.quantisation else ""
        raise BadRequest(
            f"The model expected {port}, but got {array.dtype.name} values from {least} to {most}, "
            f"some of which that type cannot hold. Send {port.dtype.name} values."
            + (real and real.format(*port.real_range))
        )
    return result
