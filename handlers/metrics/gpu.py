"""Per-GPU figures from NVML, else nvgpu, else nvidia-smi.

A driver call can hang or crash, so each source is asked in a child process with a time limit.
"""

from __future__ import annotations

import importlib.util
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..errors import summarise

Readings = dict[str, dict[str, Any]]
"""By GPU index: `busy` in percent, `used` and `total` in MiB. Any may be missing or junk."""

_TIMEOUT_SECONDS = 4.0
_DEVICES = Path("/dev")
_FIELDS = ("busy", "used", "total")


def figures() -> tuple[dict[int, dict[str, float]], list[str]]:
    """Each GPU's figures by `Name.Unit`, and the trouble met on the way, if there was any."""
    known, problems = readings()
    return _named(known), problems


def readings() -> tuple[dict[int, dict[str, float]], list[str]]:
    """The same by the keys of `Readings`."""
    known: dict[int, dict[str, float]] = {}
    problems, failed = [], False
    for name, (present, _) in _SOURCES.items():
        if not present():
            problems.append(f"{name} is not installed")
            continue
        try:
            given = _ask(name)
        except RuntimeError as error:
            problems.append(f"{name} {error}")
            failed = True
            continue
        for index, reading in given.items():
            numbers = {key: float(value) for key, value in reading.items() if _is_number(value)}
            known[int(index)] = numbers | known.get(int(index), {})
        if known and all(len(numbers) == len(_FIELDS) for numbers in known.values()):
            return known, problems if failed else []
        problems.append(f"{name} gives {'only some figures' if given else 'no GPU'}")
    return known, problems


def is_plugged_in() -> bool:
    """Whether this machine has an NVIDIA GPU, however its tools fare."""
    return any(any(_DEVICES.glob(name)) for name in ("nvidia[0-9]*", "dxg"))  # dxg is WSL's


def _named(known: dict[int, dict[str, float]]) -> dict[int, dict[str, float]]:
    named: dict[int, dict[str, float]] = {index: {} for index in known}
    for index, numbers in known.items():
        if "busy" in numbers:
            named[index]["GPUUtilization.Percent"] = numbers["busy"]
        if "used" in numbers:
            named[index]["GPUMemoryUsed.Megabytes"] = numbers["used"]
        if "used" in numbers and numbers.get("total"):
            named[index]["GPUMemoryUtilization.Percent"] = 100 * numbers["used"] / numbers["total"]
    return named


def _is_number(value: object) -> bool:
    return str(value).replace(".", "", 1).isdecimal()


def _ask(source: str) -> Readings:
    child = psutil.Popen(
        [sys.executable, "-m", __name__, source],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    try:
        answer = json.loads(child.communicate(timeout=_TIMEOUT_SECONDS)[0].splitlines()[-1])
    except subprocess.TimeoutExpired:
        with suppress(psutil.Error):
            for process in [child, *child.children(recursive=True)]:
                process.kill()
        raise RuntimeError(f"gave no answer in {_TIMEOUT_SECONDS:.0f} s") from None
    except (ValueError, IndexError):
        raise RuntimeError("crashed") from None
    if isinstance(answer, str):
        raise RuntimeError(f"failed ({answer})")
    return {index: reading for index, reading in answer.items() if index.isdecimal()}


def _from_nvml() -> Readings:
    import pynvml

    pynvml.nvmlInit()
    readings: Readings = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        reading = readings[str(index)] = {}
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            with suppress(pynvml.NVMLError):  # MIG has no utilisation
                reading["busy"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            reading |= {"used": memory.used // 2**20, "total": memory.total // 2**20}
    return readings


def _from_nvgpu() -> Readings:
    import nvgpu

    return {g["index"]: {"used": g["mem_used"], "total": g["mem_total"]} for g in nvgpu.gpu_info()}


def _from_nvidia_smi() -> Readings:
    query = "--query-gpu=index,utilization.gpu,memory.used,memory.total"
    table = subprocess.check_output(
        ["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True
    )
    rows = ([cell.strip() for cell in line.split(",")] for line in table.splitlines())
    return {row[0]: dict(zip(_FIELDS, row[1:], strict=True)) for row in rows if len(row) == 4}


_SOURCES: dict[str, tuple[Callable[[], object], Callable[[], Readings]]] = {
    "NVML": (lambda: importlib.util.find_spec("pynvml"), _from_nvml),
    "nvgpu": (lambda: importlib.util.find_spec("nvgpu"), _from_nvgpu),
    "nvidia-smi": (lambda: shutil.which("nvidia-smi"), _from_nvidia_smi),
}

if __name__ == "__main__":
    try:
        print("\n" + json.dumps(_SOURCES[sys.argv[1]][1]()))
    except Exception as error:
        print("\n" + json.dumps(summarise(error, 100)))
