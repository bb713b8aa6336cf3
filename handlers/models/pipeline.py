"""A model's whole path from an image file to a finished picture. It knows no server."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import Any, Protocol

import torch
from PIL import Image

from ..core import machine
from ..core.device import load_on_best_device, worker_memory
from ..core.limits import Limits
from ..core.memory import reuse_freed_memory
from ..core.settings import Settings
from ..images import resample
from ..images.picture import Picture, Pixels
from ..images.reading import ImageLike, as_picture, read_picture
from ..loading.exported import ExportedNetwork
from ..loading.imports import local_modules
from ..loading.network import Network, load_network
from ..loading.source import Source
from ..runtimes.choice import Choice, choose_runtime
from ..tiling.tiler import Batcher, Tiler

logger = logging.getLogger("pixserve")

_CPU_BAND_BUDGET = 2200 * 2**20
"""Exact bands are as fast as a whole run, so by default a CPU worker takes no more than this."""


class Hooks(Protocol):
    """The three steps between decoding and encoding. Each may return a PIL image instead."""

    def preprocess(self, picture: Picture, /) -> Picture | Image.Image: ...
    def inference(self, picture: Picture, /) -> Picture | Image.Image: ...
    def postprocess(self, picture: Picture, /) -> Picture | Image.Image: ...


class Pipeline:
    def __init__(
        self,
        source: Source,
        settings: Settings,
        gpu_id: int | None = None,
        workers: int = 1,
        exported: ExportedNetwork | None = None,
    ) -> None:
        self.settings = settings
        self.hooks: Hooks = self
        self.custom_inference = False
        """Whether `hooks` overrides `inference`, which must then see every picture."""
        reuse_freed_memory()
        torch.set_num_threads(settings.threads or machine.threads_per_worker(workers))
        self.network: Network
        self.network, self.device_warning = load_on_best_device(
            "cpu" if exported else settings.device,  # a backend takes arrays, wherever it runs
            gpu_id,
            lambda device: load_network(source, settings, device, exported),
        )
        self.limits = Limits(settings, self.network.traits)
        self.threads = 0
        self.choice: Choice
        self.share_machine(workers)
        for warning in self.warnings():
            logger.warning("%s", warning)

    def __call__(self, image: ImageLike, max_side: int | None = None) -> Image.Image:
        """Runs a PIL image, an array, a file's bytes or a path, and returns an RGB(A) image."""
        return self.process(self.decode(image, max_side)).to_pil()

    @property
    def fingerprint(self) -> str:
        """Changes with anything besides the input that a result depends on."""
        handler, settings = self.network.source.handler, self.settings
        code = [path.read_bytes() for path in local_modules(handler.path)] if handler else []
        parts = (self.network.fingerprint, settings.max_side, settings.precision, code)
        return hashlib.sha256(repr((parts, handler and handler.name)).encode()).hexdigest()

    def share_machine(self, workers: int) -> None:
        """Takes this worker's share of the cores and the memory."""
        settings, device = self.settings, self.network.device
        threads = settings.threads or machine.threads_per_worker(workers)
        if threads != self.threads:
            earlier = self.choice if self.threads else None
            self.threads = threads
            torch.set_num_threads(threads)
            self.choice = choose_runtime(self.network, settings, threads, earlier)
            self.tiler = Tiler(self.network, self.choice.runtime, self.choice.band_runtime)
            self._batcher = Batcher(self.tiler)
            traits = self.network.traits
            logger.info(
                "%s (x%d, range %s) %s", self.network.name, traits.scale, traits.range, self.choice
            )
        self.memory_bytes = worker_memory(device, workers)
        if settings.memory_mb:
            self.memory_bytes = settings.memory_mb * 2**20
        elif device.type == "cpu" and not self.tiler.inexact_because:
            self.memory_bytes = min(self.memory_bytes, _CPU_BAND_BUDGET)

    def watch(
        self, progress: Callable[[], None], computing: Callable[[], AbstractContextManager[object]]
    ) -> None:
        """For a watchdog: `progress` is called after each band, and passes run in `computing`."""
        self.tiler.on_progress, self.tiler.while_computing = progress, computing

    def decode(self, image: ImageLike, max_side: int | None = None) -> Picture:
        return read_picture(image, self.limits, max_side)

    def process(self, picture: Picture) -> Picture:
        for hook in (self.hooks.preprocess, self.hooks.inference, self.hooks.postprocess):
            picture = apply_hook(hook, picture)
        return picture

    def preprocess(self, picture: Picture) -> Picture:
        return picture

    def inference(self, picture: Picture) -> Picture:
        rgb, notes = self.tiler.run(resample.fill_transparent(picture), self.memory_bytes)
        return _with_alpha(picture, rgb, notes)

    def most_together(self, picture: Picture) -> int:
        """How many pictures of this size `inference_together` may take."""
        if self.custom_inference:
            return 1
        return self._batcher.most_together(picture.rgb, self.memory_bytes)

    def inference_together(self, pictures: list[Picture]) -> list[Picture]:
        results, notes = self._batcher.run([resample.fill_transparent(p) for p in pictures])
        return [_with_alpha(p, rgb, notes) for p, rgb in zip(pictures, results, strict=True)]

    def postprocess(self, picture: Picture) -> Picture:
        return picture

    def warnings(self) -> list[str]:
        found = [self.device_warning] if self.device_warning else []
        if reason := self.tiler.inexact_because:
            which = "Larger images" if self.network.traits.fixed_size else "Images beyond memory_mb"
            found.append(
                f"{which} will run in blended tiles, which may differ from a whole run, "
                f"because {reason}."
            )
        backend = self.network.backend
        return found + (backend.warnings if backend else []) + self.choice.warnings()

    def describe(self) -> dict[str, Any]:
        return {
            "task": "pictures",
            "architecture": self.network.name,
            **asdict(self.network.traits),
            "runtime": self.choice.runtime.name,
            "precision": self.choice.runtime.precision,
            "device": str(self.network.device),
            "threads": self.threads,
            "memory_mb": self.memory_bytes // 2**20,
            "large_images": "blended tiles" if self.tiler.inexact_because else "exact bands",
            "warnings": self.warnings(),
            "trials": [asdict(each) for each in self.choice.measurements],
        }


def _with_alpha(source: Picture, rgb: Pixels, notes: dict[str, str]) -> Picture:
    alpha = None if source.alpha is None else resample.scale_alpha(source.alpha, *rgb.shape[:2])
    return Picture(rgb, alpha, {**source.notes, **notes})


def apply_hook(hook: Any, picture: Picture) -> Picture:
    result = as_picture(hook(picture))
    return result if result is picture else replace(result, notes={**picture.notes, **result.notes})
