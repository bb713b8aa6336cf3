"""Loads a model's files into whatever answers its requests."""

from __future__ import annotations

import torch

from ..backends.choice import open_backend
from ..backends.formats import EXPORTED, weights_format
from ..backends.interface import Backend
from ..backends.pytorch import TorchBackend
from ..core import machine
from ..core.device import load_on_best_device
from ..core.settings import Settings
from ..errors import ModelError, SettingsError
from ..images.layout import ImageSpec
from ..loading.exported import as_network
from ..loading.network import load_module
from ..loading.probing import NotPictures
from ..loading.source import Source
from .pipeline import Pipeline
from .tensors import TensorModel


def open_model(
    source: Source, settings: Settings, gpu_id: int | None = None, workers: int = 1
) -> Pipeline | TensorModel:
    if settings.labels and settings.task == "pictures":
        raise SettingsError("`labels` is for a classifier, and `task` is pictures. Leave one out.")
    threads = settings.threads or machine.threads_per_worker(workers)
    wants_tensors = settings.task == "tensors" or bool(settings.labels)
    if (kind := weights_format(source.weights)) in EXPORTED:
        if source.model_file:
            raise ModelError(
                f"{source.weights.name} is {EXPORTED[kind]}, which needs no class. "
                "Leave out `--model-file`."
            )
        backend = open_backend(source.weights, kind, settings, threads, gpu_id)
        if not wants_tensors and (network := as_network(backend, settings)):
            return Pipeline(source, settings, gpu_id, workers, network)
    elif wants_tensors:
        backend = _in_torch(source, settings, threads, gpu_id)
    else:
        try:
            return Pipeline(source, settings, gpu_id, workers)
        except NotPictures:
            backend = _in_torch(source, settings, threads, gpu_id)
            if settings.task == "pictures" or not _is_plainly_about_tensors(backend):
                raise
    if source.handler:
        raise ModelError(
            f"{source.weights.name} makes no pictures, so a handler's hooks would get none. "
            "Use `--script` instead of `--handler`."
        )
    return TensorModel(backend, source, settings)


def _in_torch(source: Source, settings: Settings, threads: int, gpu_id: int | None) -> Backend:
    def load(device: torch.device) -> Backend:
        loaded = load_module(source, settings, device)
        return TorchBackend(loaded, threads, device, settings.input_height_and_width)

    backend, warning = load_on_best_device(settings.device, gpu_id, load)
    backend.warnings += [warning] if warning else []
    if settings.runtime not in {"auto", "torch"} or settings.precision not in {"auto", "fp32"}:
        raise SettingsError(
            "A torch model that makes no pictures runs in torch fp32. Leave `runtime` and "
            "`precision` at auto, or export it to ONNX."
        )
    return backend


def _is_plainly_about_tensors(backend: Backend) -> bool:
    """Otherwise it is likelier to be a generator with a fault."""
    takes_photos = any(map(ImageSpec.of, backend.inputs))
    gives_images = any(len(spec.shape or ()) > 2 for spec in backend.outputs)
    return bool(backend.outputs) and not (takes_photos and gives_images)
