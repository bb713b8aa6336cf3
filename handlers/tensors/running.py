"""Runs a caller's tensors on an executor."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from ..errors import BadRequest, OutOfMemory, summarise
from ..executors.interface import Executor
from ..failures import is_out_of_memory
from .conform import by_port, conform, what_came
from .port import Tensors


def run_tensors(
    executor: Executor,
    tensors: Tensors,
    loose: bool,
    computing: Callable[[], AbstractContextManager[object]],
) -> Tensors:
    tensors = by_port(tensors, executor.inputs)
    fitted = conform(tensors, executor.inputs, executor.takes_one_at_a_time, loose)
    try:
        with computing():
            return executor(fitted)
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"Memory ran out on {what_came(tensors)}. Send less.") from None
        # It has run other inputs, or could not be tried: these are the likeliest cause.
        raise BadRequest(
            f"The model expected {' and '.join(map(str, executor.inputs))}, and failed on "
            f"{what_came(tensors)} ({summarise(error).rstrip('.')}). Check their shapes and values."
        ) from error
