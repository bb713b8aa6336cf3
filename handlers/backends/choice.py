"""Opens an exported model on the first backend that has all of its operators."""

from __future__ import annotations

import re
from pathlib import Path

import torch

from ..core.settings import Settings
from ..core.tensors import BYTES
from ..errors import ModelError, install_hint, summarise
from .formats import EXPORTED
from .interface import Backend
from .lite_rt import LiteRtBackend
from .onnx_runtime import OnnxBackend
from .open_vino import OpenVinoBackend
from .tensor_flow import TensorFlowBackend

BACKENDS: dict[str, tuple[type[Backend], ...]] = {
    "onnx": (OnnxBackend, OpenVinoBackend),
    "openvino": (OpenVinoBackend,),
    "tflite": (LiteRtBackend, OpenVinoBackend),
    "saved_model": (OpenVinoBackend, TensorFlowBackend),
}


def open_backend(
    path: Path, kind: str, settings: Settings, threads: int, gpu_id: int | None = None
) -> Backend:
    gpu = _gpu(settings.device, gpu_id)
    faults, passed_over, untried, lacks_operators = [], [], None, False
    for candidate in _candidates(path, kind, settings):
        if not candidate.is_installed():
            faults.append(f"{candidate.name} is missing. {_hint(candidate)}")
            continue
        backend = None
        try:
            backend = candidate(path, kind, threads, gpu)
            _ = backend.sample_run
        except Exception as error:
            lacking = _missing_operators(candidate, error)
            lacks_operators |= bool(lacking)
            if backend and not lacking and not _is_fully_known(backend):
                untried = untried or backend  # made-up inputs may be what it refuses
            cause = f"lacks the operator {lacking}" if lacking else f"fails ({_cause(error)})"
            faults.append(f"{candidate.name} {cause}.")
            passed_over.append(faults[-1])
            continue
        if passed_over:
            backend.warnings.append(f"{' '.join(passed_over)} {backend.name} is used instead.")
        return _on_the_device_asked_for(backend, settings)
    if untried:
        untried.warnings.append(f"The model has answered no made-up input: {' '.join(faults)}")
        return _on_the_device_asked_for(untried, settings)
    damaged = "" if lacks_operators else "If it is cut off or damaged, copy it again. "
    raise ModelError(
        f"{path.name} is {EXPORTED[kind]} that cannot run here: {' '.join(faults)} {damaged}"
        "Export it with standard operators, or run it your own way with `--script`."
    )


def needed_by(runtime: str, kind: str) -> list[type[Backend]]:
    """LiteRT is what reads a TFLite file's quantisation, whichever backend runs it."""
    return [e for e in BACKENDS[kind] if e.name == runtime or e is LiteRtBackend]


def _candidates(path: Path, kind: str, settings: Settings) -> list[type[Backend]]:
    """The one that was asked for comes first. The others are its fall-backs."""
    candidates = sorted(BACKENDS[kind], key=lambda backend: backend.name != settings.runtime)
    subject, first = f"{path.name} is {EXPORTED[kind]}", candidates[0]
    if settings.runtime not in {"auto", first.name}:
        raise ModelError(
            f"{subject}, which runtime={settings.runtime} cannot run. "
            f"Choose auto or {' or '.join(backend.name for backend in candidates)}."
        )
    if settings.precision not in {"auto", "fp32"}:
        raise ModelError(f"{subject}, which runs as it was exported. Leave `precision` at auto.")
    installed = [backend for backend in candidates if backend.is_installed()]
    likeliest = installed[0] if installed and settings.runtime == "auto" else first
    for backend in needed_by(likeliest.name, kind):
        if not backend.is_installed():
            raise ModelError(f"{subject}, which needs {backend.package}. {_hint(backend)}")
    return candidates


def _hint(backend: type[Backend]) -> str:
    return install_hint(backend.extra, backend.package)


def _gpu(device: str, gpu_id: int | None) -> int | None:
    if device.startswith("cuda:"):
        return int(device.partition(":")[2])
    wanted = device == "cuda" or (
        device == "auto" and (gpu_id is not None or torch.cuda.is_available())
    )
    return (gpu_id or 0) if wanted else None


def _on_the_device_asked_for(backend: Backend, settings: Settings) -> Backend:
    if backend.device == "cpu" and settings.device not in {"auto", "cpu"}:
        raise ModelError(
            f"device={settings.device} was asked for, "
            f"but {backend.name} runs {backend.path.name} "
            "on the CPU here. A GPU needs onnxruntime-gpu or tensorflow with CUDA; or use "
            "`--set device=auto`."
        )
    return backend


def _is_fully_known(backend: Backend) -> bool:
    return all(
        spec.shape is not None and None not in spec.shape[1:] and spec.dtype != BYTES
        for spec in backend.inputs
    )


def _missing_operators(backend: type[Backend], error: Exception) -> str:
    found = re.finditer(backend.names_missing_operator, str(error))
    names = {name.strip() for match in found for name in match[match.lastindex or 0].split(",")}
    return ", ".join(sorted(names))


def _cause(error: Exception) -> str:
    """OpenVINO says where an error passed before it says what it was."""
    text = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:\s*", "", str(error))
    return summarise(error if text == str(error) else RuntimeError(text)).rstrip(".")
