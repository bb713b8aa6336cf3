"""Loads a model's files into whatever answers its requests."""

from __future__ import annotations

import torch

from .errors import ModelError, SettingsError
from .executors.choice import open_executor
from .executors.interface import Executor
from .executors.pytorch import TorchExecutor
from .loading.exported import as_network
from .loading.formats import EXPORTED, weights_format
from .loading.network import load_module
from .loading.probe_size import NotPictures
from .loading.source import Source
from .machine import cpu
from .machine.device import load_on_best_device
from .pipeline import Pipeline
from .settings import Settings
from .tensors.image_port import ImagePort
from .tensors.model import TensorModel


def open_model(
    source: Source, settings: Settings, gpu_id: int | None = None, workers: int = 1
) -> Pipeline | TensorModel:
    if settings.labels and settings.task == "pictures":
        raise SettingsError("`labels` is for a classifier, and `task` is pictures. Leave one out.")
    threads = settings.threads or cpu.threads_per_worker(workers)
    wants_tensors = settings.task == "tensors" or bool(settings.labels)
    if (kind := weights_format(source.weights)) in EXPORTED:
        if source.model_file:
            raise ModelError(
                f"{source.weights.name} is {EXPORTED[kind]}, which needs no class. "
                "Leave out `--model-file`."
            )
        executor = open_executor(source.weights, kind, settings, threads, gpu_id)
        if not wants_tensors and (network := as_network(executor, settings)):
            return Pipeline(source, settings, gpu_id, workers, network)
    elif wants_tensors:
        executor = _in_torch(source, settings, threads, gpu_id)
    else:
        try:
            return Pipeline(source, settings, gpu_id, workers)
        except NotPictures:
            executor = _in_torch(source, settings, threads, gpu_id)
            if settings.task == "pictures" or not _is_plainly_about_tensors(executor):
                raise
    if source.handler:
        raise ModelError(
            f"{source.weights.name} makes no pictures, so a handler's hooks would get none. "
            "Use `--script` instead of `--handler`."
        )
    return TensorModel(executor, source, settings)


def _in_torch(source: Source, settings: Settings, threads: int, gpu_id: int | None) -> Executor:
    def load(device: torch.device) -> Executor:
        loaded = load_module(source, settings, device)
        return TorchExecutor(loaded, threads, device, settings.input_height_and_width)

    executor, warning = load_on_best_device(settings.device, gpu_id, load)
    executor.warnings += [warning] if warning else []
    if settings.runtime not in {"auto", "torch"} or settings.precision not in {"auto", "fp32"}:
        raise SettingsError(
            "A torch model that makes no pictures runs in torch fp32. Leave `runtime` and "
            "`precision` at auto, or export it to ONNX."
        )
    return executor


def _is_plainly_about_tensors(executor: Executor) -> bool:
    """Otherwise it is likelier to be a generator with a fault."""
    takes_photos = any(map(ImagePort.of, executor.inputs))
    gives_images = any(len(port.shape or ()) > 2 for port in executor.outputs)
    return bool(executor.outputs) and not (takes_photos and gives_images)
