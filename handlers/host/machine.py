"""The cores and the memory that this process may really use, in a container too."""

from __future__ import annotations

import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
NEEDS_GPU = "PIXSERVE_NEEDS_GPU"
"""With `true`, `device=auto` never gives way to the CPU, since a GPU is being paid for."""
GPU_NEIGHBOURS = "PIXSERVE_GPU_NEIGHBOURS"
"""How many workers share this one's GPU, where Ray has hidden the machine's other GPUs from it."""
ALL_WORKERS = "PIXSERVE_ALL_WORKERS"
"""How many workers share the memory, with those of the server's other models."""
SERVER_PID = "PIXSERVE_SERVER_PID"
"""For a worker that was forked for its server, and so is not that server's own child."""
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""In each version of cgroups: the limit, the usage, and what starts the keys of memory.stat."""
_BRIEF_SPIN = "31415"
"""About a tenth of libgomp's own count. It is no round number, so that a user's is told from it."""


def user_chose_the_spin() -> bool:
    count = os.environ.get("GOMP_SPINCOUNT", _BRIEF_SPIN)
    return count != _BRIEF_SPIN or "OMP_WAIT_POLICY" in os.environ


def brief_spin() -> dict[str, str]:
    """Variables for a worker, whose idle threads would else spin on cores that the reply needs."""
    return {} if user_chose_the_spin() else {"GOMP_SPINCOUNT": _BRIEF_SPIN}


def cpu_quota() -> float | None:
    """How many cores' worth of time this process may use, if that is limited."""
    quotas = []
    for folder in _folders("cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    limits = [
        int(word)
        for folder in _folders("memory")
        for name, _, _ in _MEMORY_FILES
        for word in _words(folder / name)
        if word.isdigit()
    ]
    return min(limits, default=None)


def _folders(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in both cgroup versions: any may hold the limit."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for level in (relative, *relative.parents):
                yield ROOT / (controller if controllers else "") / level


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, int(cpu_quota() or cores or 1)))


def server_pid() -> int:
    return int(os.environ.get(SERVER_PID) or os.getppid())


def threads_per_worker(workers: int) -> int:
    """Only one model's workers divide the cores. The kernel shares them among busy models."""
    return max(1, usable_cores() // workers)


@contextmanager
def keeping_priority() -> Iterator[None]:
    """Takes back the real-time priority that a library gives this thread and those that it starts.

    Such threads would keep every other thread on the machine from its core.
    """
    if sys.platform != "linux":
        yield
        return
    usual, earlier = (os.sched_getscheduler(0), os.sched_getparam(0)), _threads()
    try:
        yield
    finally:
        for thread in 0, *(_threads() - earlier):
            with suppress(OSError):  # it may have ended
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, *usual)


def _threads() -> set[int]:
    return {int(path.name) for path in Path("/proc/self/task").glob("*")}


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


def host_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, memory_limit() or physical)


def available_memory() -> int:
    """What can be taken without swapping or passing a limit. Cached files give way."""
    import psutil

    left = [psutil.virtual_memory().available]
    for folder in _folders("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            words, counts = (
                _words(folder / limit) + _words(folder / usage),
                _words(folder / "memory.stat"),
            )
            if len(words) == 2 and all(map(str.isdigit, words)):
                stat = dict(zip(counts[::2], counts[1::2], strict=False))
                cached = sum(
                    int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
                )
                left.append(int(words[0]) - int(words[1]) + cached)
    return min(left)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    return f"{signal.strsignal(-status)} (signal {-status}){hint}"
