"""Chooses the device and a worker's share of its memory. A broken GPU gives way to the CPU."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Collection
from typing import TypeVar

import torch

from ..core.failures import is_out_of_memory
from ..core.values import boolean
from ..errors import ModelError, SettingsError, summarise
from ..host.machine import ALL_WORKERS, GPU_NEIGHBOURS, NEEDS_GPU, host_memory

CPU, MPS = torch.device("cpu"), torch.device("mps")
Loaded = TypeVar("Loaded")


def load_on_best_device(
    wanted: str,
    gpu_id: int | None,
    load: Callable[[torch.device], Loaded],
    kinds: Collection[str] = ("cuda", "mps"),
) -> tuple[Loaded, str | None]:
    """Returns what `load` made and, if a GPU had to be passed over, why.

    `auto` takes a GPU only if it is of one of the `kinds`, or is paid for.
    """
    is_paid_for = wanted == "auto" and _needs_gpu()
    device = _preferred("cuda" if is_paid_for else wanted, gpu_id)
    if device == CPU or (wanted == "auto" and not is_paid_for and device.type not in kinds):
        return load(CPU), None
    try:
        _try_out(device)
        return load(device), None
    except Exception as error:
        cause = summarise(error).rstrip(".")
    if is_paid_for:
        raise ModelError(
            f"{NEEDS_GPU} is set, but the model does not run on {device}: {cause}. Check that the "
            "host's NVIDIA driver suits the image's CUDA, or use a machine without a GPU."
        )
    if wanted != "auto":
        raise ModelError(
            f"device={wanted} was asked for, but the model does not run on {device}: {cause}. "
            "Fix that, or use `--set device=auto` to allow the CPU."
        )
    # If the model itself is at fault, this raises its error without blaming the GPU.
    return load(CPU), f"The GPU {device} is unusable, so the CPU is used: {cause}."


def lost_gpu(wanted: str, gpu_id: int | None) -> str | None:
    """The error that CUDA now gives for every call in this process, if there is one."""
    if torch.cuda.is_available() and (device := _preferred(wanted, gpu_id)).type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            return None if is_out_of_memory(error) else summarise(error)
    return None


def _needs_gpu() -> bool:
    try:
        return boolean(os.environ.get(NEEDS_GPU) or False)
    except ValueError as expected:
        raise SettingsError(f"{NEEDS_GPU} must be {expected}.") from None


def _preferred(wanted: str, gpu_id: int | None) -> torch.device:
    if wanted not in {"auto", "cuda"}:
        return torch.device(wanted)
    if wanted == "cuda" or torch.cuda.is_available() or _nvidia_gpu_present():
        return torch.device("cuda", gpu_id or 0)
    return MPS if torch.backends.mps.is_available() else CPU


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
    workers = max(workers, int(os.environ.get(ALL_WORKERS, 1)))
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        neighbours = int(os.environ.get(GPU_NEIGHBOURS) or -(-workers // torch.cuda.device_count()))
        ours = free + torch.cuda.memory_reserved(device)
        return max(_LEAST_BYTES, int(0.8 * min(ours, total / neighbours)))
    share = (host_memory() - _SERVER_BYTES) / workers - _IDLE_WORKER_BYTES
    return max(_LEAST_BYTES, int(0.6 * share))
