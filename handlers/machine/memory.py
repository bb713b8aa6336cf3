"""The memory that one worker may really use for an image."""

from __future__ import annotations

import os

import torch

from . import cgroup

_MIB = 2**20
_SERVER_BYTES = 400 * _MIB
_IDLE_WORKER_BYTES = 500 * _MIB
_LEAST_BYTES = 128 * _MIB


def host_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, cgroup.memory_limit() or physical)


def worker_memory(device: torch.device, workers: int) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        neighbours = -(-workers // torch.cuda.device_count())
        ours = free + torch.cuda.memory_reserved(device)
        return max(_LEAST_BYTES, int(0.8 * min(ours, total / neighbours)))
    share = (host_memory() - _SERVER_BYTES) / workers - _IDLE_WORKER_BYTES
    return max(_LEAST_BYTES, int(0.6 * share))
