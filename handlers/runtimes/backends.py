"""The runtimes that hand the network to a backend, as its own file or as an ONNX export."""

from __future__ import annotations

import copy
import logging
import time
from collections import OrderedDict
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..backends.interface import Backend
from ..backends.lite_rt import LiteRtBackend
from ..backends.onnx_runtime import OnnxBackend
from ..backends.open_vino import OpenVinoBackend
from ..core.traits import RANGES
from ..errors import summarise
from ..images.tensors import psnr
from ..loading.network import Network
from .eager import EagerRuntime
from .interface import LEAST_DB, LOSSY, Runtime, Unavailable
from .onnx_export import for_any_size, for_one_size, quantised

logger = logging.getLogger("pixserve")

_MOST_EXPORTS, _MOST_SIZES_SEEN = 3, 64
_USUAL_EXPORT_SECONDS = 5.0


class ExportedRuntime(Runtime):
    """A file that has no translation, on its own engine."""

    follows_inputs = True

    def __init__(self, network: Network, backend: Backend, threads: int) -> None:
        super().__init__(network, "exported", threads)
        backend.use_threads(threads)
        self._backend = backend
        self.name = backend.name  # type: ignore[misc]

    def __call__(self, images: Tensor) -> Tensor:
        return self.network.module(images)

    def abort(self) -> None:
        self._backend.abort()

    @property
    def label(self) -> str:
        return self._backend.label

    @property
    def is_reference(self) -> bool:
        return True


class _BackendRuntime(Runtime):
    """Runs a translated network's own file, or else an export for any size.

    A network whose Python depends on the image's size has no such export. It runs in torch, and is
    exported for a size once it has spent as long on that size as an export takes. So a size that
    comes once costs nothing extra, and video frames and tiles get the backend's speed.
    """

    backend: ClassVar[type[Backend]]

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self._eager, self._export_seconds = (
            EagerRuntime(network, "fp32", threads),
            _USUAL_EXPORT_SECONDS,
        )
        self._exports, self._spent = (
            OrderedDict[torch.Size, Backend](),
            OrderedDict[torch.Size, float](),
        )
        self._any_size: Backend | None = None
        self._running: Backend | None = None
        self._file: nn.Module | None = None
        if network.exported:
            exported = copy.copy(network.exported)
            if (exported.backend.name, precision) != (self.name, "fp32"):
                exported.backend = self._open(None, exported.backend.kind)
            exported.backend.use_threads(self.threads)
            self._running, self._file = exported.backend, network.around(exported, network.device)
            self.follows_inputs = True  # type: ignore[misc]
        elif model := for_any_size(network):
            self._any_size = self._open(quantised(model, network) if precision == LOSSY else model)
        elif precision == LOSSY:
            raise Unavailable("its Python depends on the image's size, and int8 needs one export")
        else:
            self.has_layers = True  # type: ignore[misc]

    def __call__(self, images: Tensor) -> Tensor:
        if self._file:
            return self._file(images)
        if backend := self._any_size or self._exports.get(images.shape):
            return self._run(backend, images)
        if self._spent.get(images.shape, 0) >= self._export_seconds:
            try:
                return self._export(images)
            except Exception as error:
                logger.warning("%s stays in torch: %s.", self.network.name, summarise(error))
                self._export_seconds = float("inf")
        started, result = time.perf_counter(), self._eager(images)
        self._spent[images.shape] = self._spent.pop(images.shape, 0) + time.perf_counter() - started
        if len(self._spent) > _MOST_SIZES_SEEN:
            self._spent.popitem(last=False)
        return result

    def specialise(self, images: Tensor) -> None:
        if not (self._file or self._any_size or images.shape in self._exports):
            self._export(images)

    def abort(self) -> None:
        if self._running:
            self._running.abort()

    def release_memory(self) -> None:
        super().release_memory()
        for backend in {self._running, *self._exports.values()}:
            if backend:
                backend.release_memory()

    def _export(self, images: Tensor) -> Tensor:
        started, expected = time.perf_counter(), self._eager(images)
        backend = self._open(for_one_size(self.network, images))
        result = self._run(backend, images)
        if (decibels := psnr(result, expected, RANGES[self.network.traits.range])) < LEAST_DB:
            raise Unavailable(f"its export for one size drifts to {decibels:.1f} dB from fp32")
        self._exports[images.shape], self._export_seconds = backend, time.perf_counter() - started
        self._spent.pop(images.shape, None)
        if len(self._exports) > _MOST_EXPORTS:
            self._exports.popitem(last=False)
        return result

    def _open(self, model: bytes | None, kind: str = "onnx") -> Backend:
        path = self.network.source.weights
        return self.backend(path, kind, self.threads, None, model, self.precision)

    def _run(self, backend: Backend, images: Tensor) -> Tensor:
        self._running = backend
        outputs = backend.run({backend.inputs[0].name: images.contiguous().numpy()})
        return torch.from_numpy(next(iter(outputs.values())))


class OnnxRuntime(_BackendRuntime):
    name = package = "onnxruntime"
    backend = OnnxBackend
    precisions = ("fp32", "int8")
    memory_factor = 4.0


class OpenVinoRuntime(_BackendRuntime):
    name = package = "openvino"
    backend = OpenVinoBackend
    precisions = ("fp32", "bf16", "fp16")
    memory_factor = 3.0


class LiteRtRuntime(_BackendRuntime):
    """Only for a TFLite file."""

    name, package, backend = "litert", "ai-edge-litert", LiteRtBackend
