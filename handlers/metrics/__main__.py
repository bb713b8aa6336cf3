"""Speaks TorchServe's collector protocol: worker pids in; metrics, a blank line and pid:rss out.

One line that the frontend cannot parse stops collection for good, so every figure is checked.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
import socket
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

from . import gpu, host


def main() -> None:
    warnings.simplefilter("ignore")  # the frontend would log each as an error, every time
    pids = [int(word) for word in sys.stdin.readline().split(",") if word.strip().isdecimal()]
    workers = host.worker_memory(pids)
    figures, problems = host.figures()
    for name, value in figures.items():
        _emit(name, value, "Level:Host")
    _emit("MemoryUsed.Megabytes", sum(workers.values()) / 2**20, "Level:Workers")

    devices, gpu_problems = gpu.figures()
    for index, device in sorted(devices.items()):
        for name, value in device.items():
            _emit(name, value, f"Level:Host,device_id:{index}")
    print()
    for pid, resident in workers.items():
        print(f"{pid}:{resident}")
    if gpu_problems and not devices and not gpu.is_plugged_in():
        gpu_problems = []  # there is nothing for the tools to read
    what = "Some system metrics are missing" if devices or problems else "There are no GPU metrics"
    if problems or gpu_problems:
        _say_once(f"pixserve: {what}: {'; '.join(problems + gpu_problems)}")


def _emit(name: str, value: float, dimensions: str) -> None:
    if math.isfinite(value) and value >= 0:
        hostname = re.sub(r"[^\w.-]", "-", socket.gethostname())
        print(
            f"{name}:{value:.2f}|#{dimensions}|#hostname:{hostname},{int(time.time())}", flush=True
        )


def _say_once(line: str) -> None:
    """Each collection is a new process, so a file remembers what this server has been told."""
    server = f"{os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"
    said = hashlib.sha256(f"{server} {line}".encode()).hexdigest()[:24]
    with suppress(FileExistsError):
        with suppress(FileNotFoundError, PermissionError):
            Path(tempfile.gettempdir(), f".pixserve-said-{said}").touch(exist_ok=False)
        print(line, end="", file=sys.stderr)


if __name__ == "__main__":
    main()
