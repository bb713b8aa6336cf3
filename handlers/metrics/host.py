"""CPU, memory and disk figures, under TorchServe's own names."""

from __future__ import annotations

from contextlib import suppress

import psutil

from ..errors import summarise

_CPU_SAMPLE_SECONDS = 0.3


def figures() -> tuple[dict[str, float], list[str]]:
    """The figures by `Name.Unit`, and what could not be read."""
    found: dict[str, float] = {}
    problems = []
    for label, source in (("CPU", _cpu), ("memory", _memory), ("disk", _disk)):
        try:
            found |= source()
        except Exception as error:
            problems.append(f"{label}: {summarise(error)}")
    return found, problems


def worker_memory(pids: list[int]) -> dict[int, int]:
    """Resident bytes of the workers that are still alive."""
    resident = {}
    for pid in pids:
        with suppress(psutil.Error, OverflowError):
            resident[pid] = psutil.Process(pid).memory_info().rss
    return resident


def _cpu() -> dict[str, float]:
    return {"CPUUtilization.Percent": psutil.cpu_percent(_CPU_SAMPLE_SECONDS)}


def _memory() -> dict[str, float]:
    memory = psutil.virtual_memory()
    return {
        "MemoryUsed.Megabytes": memory.used / 2**20,
        "MemoryAvailable.Megabytes": memory.available / 2**20,
        "MemoryUtilization.Percent": memory.percent,
    }


def _disk() -> dict[str, float]:
    disk = psutil.disk_usage("/")
    return {
        "DiskUsage.Gigabytes": disk.used / 2**30,
        "DiskAvailable.Gigabytes": disk.free / 2**30,
        "DiskUtilization.Percent": disk.percent,
    }
