"""Opens an exported model on the first executor that has all of its operators."""

from __future__ import annotations

import re
from pathlib import Path

import torch

from ..errors import ModelError, install_hint, summarise
from ..loading.formats import EXPORTED
from ..settings import Settings
from ..tensors.port import BYTES
from .interface import Executor
from .lite_rt import LiteRtExecutor
from .onnx_runtime import OnnxExecutor
from .open_vino import OpenVinoExecutor
from .tensor_flow import TensorFlowExecutor

EXECUTORS: dict[str, tuple[type[Executor], ...]] = {
    "onnx": (OnnxExecutor, OpenVinoExecutor),
    "openvino": (OpenVinoExecutor,),
    "tflite": (LiteRtExecutor, OpenVinoExecutor),
    "saved_model": (OpenVinoExecutor, TensorFlowExecutor),
}


def open_executor(
    path: Path, kind: str, settings: Settings, threads: int, gpu_id: int | None = None
) -> Executor:
    gpu = _gpu(settings.device, gpu_id)
    faults, untried, lacks_operators = [], None, False
    for candidate in _candidates(path, kind, settings):
        if not candidate.is_installed():
            faults.append(f"{candidate.name} is missing. {_hint(candidate)}")
            continue
        executor = None
        try:
            executor = candidate(path, kind, threads, gpu)
            _ = executor.trial
        except Exception as error:
            lacking = _missing_operators(candidate, error)
            lacks_operators |= bool(lacking)
            if executor and not lacking and not _is_fully_known(executor):
                untried = untried or executor  # made-up inputs may be what it refuses
            cause = f"lacks the operator {lacking}" if lacking else f"fails ({_cause(error)})"
            faults.append(f"{candidate.name} {cause}.")
            continue
        if passed_over := [fault for fault in faults if " is missing. " not in fault]:
            executor.warnings.append(f"{' '.join(passed_over)} {executor.name} is used instead.")
        return _on_the_device_asked_for(executor, settings)
    if untried:
        untried.warnings.append(f"The model has answered no made-up input: {' '.join(faults)}")
        return _on_the_device_asked_for(untried, settings)
    damaged = "" if lacks_operators else "If it is cut off or damaged, copy it again. "
    raise ModelError(
        f"{path.name} is {EXPORTED[kind]} that cannot run here: {' '.join(faults)} {damaged}"
        "Export it with standard operators, or run it your own way with `--script`."
    )


def needed_by(runtime: str, kind: str) -> list[type[Executor]]:
    """LiteRT is what reads a TFLite file's quantisation, whichever executor runs it."""
    return [e for e in EXECUTORS[kind] if e.name == runtime or e is LiteRtExecutor]


def _candidates(path: Path, kind: str, settings: Settings) -> list[type[Executor]]:
    """The one that was asked for comes first. The others are its fall-backs."""
    candidates = sorted(EXECUTORS[kind], key=lambda executor: executor.name != settings.runtime)
    subject, first = f"{path.name} is {EXPORTED[kind]}", candidates[0]
    if settings.runtime not in {"auto", first.name}:
        raise ModelError(
            f"{subject}, which runtime={settings.runtime} cannot run. "
            f"Choose auto or {' or '.join(executor.name for executor in candidates)}."
        )
    if settings.precision not in {"auto", "fp32"}:
        raise ModelError(f"{subject}, which runs as it was exported. Leave `precision` at auto.")
    installed = [executor for executor in candidates if executor.is_installed()]
    likeliest = installed[0] if installed and settings.runtime == "auto" else first
    for executor in needed_by(likeliest.name, kind):
        if not executor.is_installed():
            raise ModelError(f"{subject}, which needs {executor.package}. {_hint(executor)}")
    return candidates


def _hint(executor: type[Executor]) -> str:
    return install_hint(executor.extra, executor.package)


def _gpu(device: str, gpu_id: int | None) -> int | None:
    if device.startswith("cuda:"):
        return int(device.partition(":")[2])
    wanted = device == "cuda" or (
        device == "auto" and (gpu_id is not None or torch.cuda.is_available())
    )
    return (gpu_id or 0) if wanted else None


def _on_the_device_asked_for(executor: Executor, settings: Settings) -> Executor:
    if executor.device == "cpu" and settings.device not in {"auto", "cpu"}:
        raise ModelError(
            f"device={settings.device} was asked for, "
            f"but {executor.name} runs {executor.path.name} "
            "on the CPU here. A GPU needs onnxruntime-gpu or tensorflow with CUDA; or use "
            "`--set device=auto`."
        )
    return executor


def _is_fully_known(executor: Executor) -> bool:
    return all(
        port.shape is not None and None not in port.shape[1:] and port.dtype != BYTES
        for port in executor.inputs
    )


def _missing_operators(executor: type[Executor], error: Exception) -> str:
    found = re.finditer(executor.names_missing_operator, str(error))
    names = {name.strip() for match in found for name in match[match.lastindex or 0].split(",")}
    return ", ".join(sorted(names))


def _cause(error: Exception) -> str:
    """OpenVINO says where an error passed before it says what it was."""
    text = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:\s*", "", str(error))
    return summarise(error if text == str(error) else RuntimeError(text)).rstrip(".")
