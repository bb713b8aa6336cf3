"""The cores that this process may really use."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from pathlib import Path

from . import cgroup


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, int(cgroup.cpu_quota() or cores or 1)))


def threads_per_worker(workers: int) -> int:
    return max(1, usable_cores() // workers)


def cpu_name() -> str:
    facts = _cpuinfo()
    name = facts.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often report only the brand.
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts.get('model')})"
    return name


def cpu_flags() -> frozenset[str]:
    facts = _cpuinfo()
    return frozenset((facts.get("flags") or facts.get("Features", "")).split())


def _cpuinfo() -> dict[str, str]:
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        pairs = (line.partition(":") for line in first.splitlines())
        return {key.strip(): value.strip() for key, _, value in pairs}
    return {}
