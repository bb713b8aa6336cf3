"""Chooses the device and a worker's share of its memory. A broken GPU gives way to the CPU."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from typing import TypeVar

import torch

from ..errors import ModelError, summarise
from .machine import host_memory

CPU = torch.device("cpu")
Loaded = TypeVar("Loaded")


def load_on_best_device(
    wanted: str, gpu_id: int | None, load: Callable[[torch.device], Loaded]
) -> tuple[Loaded, str | None]:
    """Returns what `load` made and, if a GPU had to be passed over, why."""
    device = _preferred(wanted, gpu_id)
    if device == CPU:
        return load(CPU), None
    try:
        _try_out(device)
        return load(device), None
    except Exception as error:
        cause = summarise(error).rstrip(".")
    if wanted != "auto":
        raise ModelError(
            f"device={wanted} was asked for, but the model does not run on {device}: {cause}. "
            "Fix that, or use `--set device=auto` to allow the CPU."
        )
    # If the model itself is at fault, this raises its error without blaming the GPU.
    return load(CPU), f"The GPU {device} is unusable, so the CPU is used: {cause}."


def _preferred(wanted: str, gpu_id: int | None) -> torch.device:
    if wanted not in {"auto", "cuda"}:
        return torch.device(wanted)
    if wanted == "cuda" or torch.cuda.is_available() or _nvidia_gpu_present():
        return torch.device("cuda", gpu_id or 0)
    return torch.device("mps") if torch.backends.mps.is_available() else CPU


def _nvidia_gpu_present() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in {"", "-1"}
    return not hidden and shutil.which("nvidia-smi") is not None


def _try_out(device: torch.device) -> None:
    if device.type == "cuda" and not torch.backends.cuda.is_built():
        raise ModelError(f"torch {torch.__version__} was built without CUDA; install a CUDA build")
    ones = torch.ones(1, 1, 3, 3, device=device)
    torch.conv2d(ones, ones).item()


_MIB = 2**20
_SERVER_BYTES = 400 * _MIB
_IDLE_WORKER_BYTES = 500 * _MIB
_LEAST_BYTES = 128 * _MIB


def worker_memory(device: torch.device, workers: int) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        neighbours = -(-workers // torch.cuda.device_count())
        ours = free + torch.cuda.memory_reserved(device)
        return max(_LEAST_BYTES, int(0.8 * min(ours, total / neighbours)))
    share = (host_memory() - _SERVER_BYTES) / workers - _IDLE_WORKER_BYTES
    return max(_LEAST_BYTES, int(0.6 * share))
