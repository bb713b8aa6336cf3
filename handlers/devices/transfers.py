"""Copies to and from a CUDA GPU through pinned memory, which is several times as fast."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_PINNED_BYTES = 2**26
"""torch keeps pinned memory for good, and the system cannot swap it out."""


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """An upload waits for nothing."""
    if device.type == "cpu":
        return download(tensor)()
    if device.type == "cuda" and tensor.is_cpu and tensor.nbytes <= _MOST_PINNED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts the copy. Any thread may then call what it returns, which waits for it."""
    if not tensor.is_cuda or tensor.nbytes > _MOST_PINNED_BYTES:
        whole = tensor.cpu()
        return lambda: whole
    pinned = tensor.to("cpu", non_blocking=True)
    arrival = torch.cuda.Event(blocking=True)  # a thread that spins would take a codec's core
    arrival.record(torch.cuda.current_stream(tensor.device))

    def arrived() -> Tensor:
        arrival.synchronize()
        return pinned

    return arrived
