"""The runtimes that hand the network to a backend, as its own file or as an ONNX export."""

from __future__ import annotations

import copy
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..backends.lite_rt import LiteRtBackend
from ..backends.onnx_runtime import OnnxBackend
from ..backends.open_vino import OpenVinoBackend
from ..core.model import Control
from ..core.traits import RANGES
from ..errors import Cancelled, summarise
from ..images.tensors import psnr
from ..loading.binding import UNBOUND, Binding
from ..loading.network import Network
from ..targets.interface import Unavailable
from .eager import EagerRuntime
from .interface import LEAST_DB, LOSSY, Runtime
from .onnx_export import example, for_any_size, for_one_size, quantised

logger = logging.getLogger("pixserve")

_MOST_EXPORTS, _MOST_SIZES_SEEN = 3, 64
_USUAL_EXPORT_SECONDS = 5.0


class ExportedRuntime(Runtime):
    """A file that has no translation, on its own engine."""

    takes_inputs = True

    def __init__(self, network: Network, backend: Backend, threads: int) -> None:
        super().__init__(network, "exported", threads)
        backend.use_threads(threads)
        self._backend = backend
        self.name = backend.name  # type: ignore[misc]

    def __call__(self, images: Tensor) -> Tensor:
        return self.network.module(images)

    def forward(self, fresh: Callable[[], Tensor], binding: Binding, control: Control) -> Tensor:
        with control.abortable(self._backend.abort):
            return self.network.module(fresh(), binding)

    @property
    def label(self) -> str:
        return self._backend.label

    @property
    def is_reference(self) -> bool:
        return True


class _ExportsBySize:
    """For a network whose Python depends on the image's size, and so has no export for all sizes.

    It runs in torch, and is exported for a size once it has spent as long on that size as an export
    takes. So a size that comes once costs nothing extra, and video frames and tiles get the
    backend's speed.
    """

    def __init__(self, eager: Runtime, opened: Callable[[bytes], Backend]) -> None:
        self.backends = OrderedDict[torch.Size, Backend]()
        self.least_decibels = math.inf
        self._eager, self._opened = eager, opened
        self._spent, self._export_seconds = OrderedDict[torch.Size, float](), _USUAL_EXPORT_SECONDS

    def run_without_one(self, images: Tensor, control: Control) -> Tensor:
        if self._spent.get(images.shape, 0) >= self._export_seconds:
            try:
                with control.computing():
                    return self.export(images)
            except Cancelled:
                raise
            except Exception as error:
                logger.warning("%s stays in torch: %s.", self._eager.network.name, summarise(error))
                self._export_seconds = math.inf
        started, result = time.perf_counter(), self._eager.forward(images.clone, UNBOUND, control)
        self._spent[images.shape] = self._spent.pop(images.shape, 0) + time.perf_counter() - started
        if len(self._spent) > _MOST_SIZES_SEEN:
            self._spent.popitem(last=False)
        return result

    def export(self, images: Tensor) -> Tensor:
        """Returns what the new export makes of them."""
        network, started, expected = self._eager.network, time.perf_counter(), self._eager(images)
        backend = self._opened(for_one_size(network, images))
        result = _through(backend, images)
        if (decibels := psnr(result, expected, RANGES[network.traits.range])) < LEAST_DB:
            raise Unavailable(f"its export for one size drifts to {decibels:.1f} dB from fp32")
        self.backends[images.shape], self._export_seconds = backend, time.perf_counter() - started
        self.least_decibels = min(self.least_decibels, decibels)
        self._spent.pop(images.shape, None)
        if len(self.backends) > _MOST_EXPORTS:
            self.backends.popitem(last=False)
        return result


class BackendRuntime(Runtime):
    """Runs a translated network's own file, or else an export of the network."""

    backend: ClassVar[type[Backend]]

    def __init__(self, network: Network, precision: str, threads: int | None) -> None:
        super().__init__(network, precision, threads)
        self._running: Backend | None = None
        self._by_size: _ExportsBySize | None = None
        self._module: torch.nn.Module | None = None
        if network.exported:
            exported = copy.copy(network.exported)
            if (exported.backend.name, precision) != (self.name, "fp32"):
                exported.backend = self._open(None, exported.backend.kind)
            exported.backend.use_threads(self.threads)
            self._running, self._module = exported.backend, network.around(exported, network.device)
            self.takes_inputs = True  # type: ignore[misc]
        elif model := for_any_size(network):
            self._running = self._open(quantised(model, network) if precision == LOSSY else model)
        elif precision == LOSSY:
            raise Unavailable("its Python depends on the image's size, and int8 needs one export")
        else:
            self._by_size = _ExportsBySize(EagerRuntime(network, "fp32", threads), self._open)
            if network.settings.runtime == self.name:  # nothing will time it, and so export it
                self.specialise(example(network))

    def __call__(self, images: Tensor) -> Tensor:
        return self.forward(lambda: images, UNBOUND, Control())

    def forward(self, fresh: Callable[[], Tensor], binding: Binding, control: Control) -> Tensor:
        images = fresh()
        if self._by_size and images.shape not in self._by_size.backends:
            return self._by_size.run_without_one(images, control)
        backend = self._by_size.backends[images.shape] if self._by_size else self._running
        assert backend
        with control.abortable(backend.abort):
            return self._module(images, binding) if self._module else _through(backend, images)

    @property
    def starts_as_reference(self) -> bool:
        return self._by_size is not None

    @property
    def changed_decibels(self) -> float:
        return self._by_size.least_decibels if self._by_size else math.inf

    def specialise(self, images: Tensor) -> None:
        if self._by_size and images.shape not in self._by_size.backends:
            self._by_size.export(images)

    def release_memory(self) -> None:
        super().release_memory()
        for backend in self._by_size.backends.values() if self._by_size else [self._running]:
            if backend:
                backend.release_memory()

    def _open(self, model: bytes | None, kind: str = "onnx") -> Backend:
        path = self.network.source.weights
        return self.backend(path, kind, self.threads, None, model, self.precision)


def _through(backend: Backend, images: Tensor) -> Tensor:
    outputs = backend.run({backend.inputs[0].name: images.contiguous().numpy()})
    return torch.from_numpy(next(iter(outputs.values())))


class OnnxRuntime(BackendRuntime):
    name = package = "onnxruntime"
    backend = OnnxBackend
    precisions = ("fp32", "int8")
    memory_factor = 4.0


class OpenVinoRuntime(BackendRuntime):
    name = package = "openvino"
    backend = OpenVinoBackend
    precisions = ("fp32", "bf16", "fp16")
    memory_factor = 3.0


class LiteRtRuntime(BackendRuntime):
    """Only for a TFLite file."""

    name, package, backend = "litert", "ai-edge-litert", LiteRtBackend
