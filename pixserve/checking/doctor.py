"""Reports on this machine: what serving needs, and what would make it faster."""

from __future__ import annotations

import ctypes
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any, Literal

from ..handlers.core.values import printable
from ..handlers.errors import ServerError
from ..handlers.host import machine
from ..serving.ports import reserve
from ..serving.torchserve.java import find_java
from .findings import counted

_NEEDED = ("torch", "torchserve", "numpy", "Pillow", "PyYAML")
_OPTIONAL = (
    "onnxruntime",
    "openvino",
    "ai-edge-litert",
    "spandrel",
    "ray",
    "pillow-heif",
    "boto3",
    "nvidia-ml-py",
    "nvgpu",
)
_USEFUL_FLAGS = {"avx2", "fma", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "sve"}
_ASK_TORCH = """import torch
print("CUDA", torch.version.cuda, "and cuDNN", torch.backends.cudnn.version(), end=", ")
print("usable" if torch.cuda.is_available() else "no GPU")"""


@dataclass(frozen=True)
class Item:
    name: str
    found: str
    status: Literal["ok", "warning", "error"] = "ok"
    fix: str = ""


@dataclass(frozen=True)
class MachineReport:
    items: list[Item]

    @property
    def ok(self) -> bool:
        return all(item.status != "error" for item in self.items)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        return "\n".join(
            f"{item.status:8}{item.name:15}{item.found}"
            + (item.fix and f"\n{'':23}Fix: {item.fix}")
            for item in self.items
        )


def examine() -> MachineReport:
    python = Item("Python", f"{platform.python_version()} on {platform.platform()}")
    flags = " ".join(sorted(machine.cpu_flags() & _USEFUL_FLAGS)) or "none that speed a network up"
    cores = Item("CPU", f"{machine.cpu_name()}, {counted(machine.usable_cores(), 'usable core')}")
    items = [python, _java(), *_packages(), cores, Item("CPU features", flags), *_gpu(), *_ports()]
    return MachineReport(items)


def _java() -> Item:
    try:
        java = find_java()
    except ServerError as error:
        cause, _, fix = str(error).rpartition(". ")
        return Item("Java", cause, "error", fix)
    banner = _output(str(java), "-version")[1]
    return Item("Java", f"{next((line for line in banner if 'version' in line), '')} at {java}")


def _packages() -> Iterator[Item]:
    for name in (*_NEEDED, *_OPTIONAL):
        try:
            yield Item(name, metadata.version(name))
        except metadata.PackageNotFoundError:
            needed = Item(name, "not installed", "error", f"Run `pip install {name}`.")
            yield needed if name in _NEEDED else Item(name, "not installed (optional)")


def _gpu() -> Iterator[Item]:
    usable = False
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,memory.total,driver_version"
        usable, lines = _output("nvidia-smi", query, "--format=csv,noheader")
        if usable:
            yield Item("GPU", "; ".join(line.rpartition(",")[0] for line in lines))
            yield Item("Driver", lines[0].rpartition(",")[2].strip())
        else:
            yield Item("Driver", lines[0], "warning", "Reinstall the NVIDIA driver, and reboot.")
    else:
        yield Item("GPU", "no NVIDIA driver (nvidia-smi is not on PATH)")
    found = [name for name in ("libcuda.so.1", "libnvidia-ml.so.1") if _loads(name)]
    yield Item("GPU libraries", ", ".join(found) or "none")
    imports, lines = _output(sys.executable, "-c", _ASK_TORCH, seconds=120)
    answer = lines[-1].replace("CUDA None and cuDNN None", "built without CUDA")
    if not imports:
        yield Item("torch's GPU", answer, "error", "torch cannot be imported: reinstall it.")
    elif usable and not answer.endswith("usable"):
        yield Item("torch's GPU", answer, "warning", "Install a CUDA build that fits the driver.")
    else:
        yield Item("torch's GPU", answer)


def _ports() -> Iterator[Item]:
    for port in (8080, 8081, 8082, 7070, 7071):
        try:
            reserve("127.0.0.1", port, 0)
            yield Item(f"Port {port}", "free")
        except ServerError:
            fix = "Plain TorchServe needs it. `pixserve serve --port 0` picks free ones."
            yield Item(f"Port {port}", "in use", "warning", fix)


def _loads(library: str) -> bool:
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False


def _output(*command: str, seconds: float = 10) -> tuple[bool, list[str]]:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired):
        return False, [f"{command[0]} gave no answer"]
    lines = (done.stdout or done.stderr).strip().splitlines() or ["no output"]
    return done.returncode == 0, list(map(printable, lines))
