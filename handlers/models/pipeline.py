"""A generator, which is a model that turns a picture into a picture."""

from __future__ import annotations

import logging
import timeit
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from ..core import machine
from ..core.device import load_on_best_device, worker_memory
from ..core.limits import Limits
from ..core.memory import reuse_freed_memory
from ..core.model import Call, Control, Field, Kind, Outcome, Signature, Values
from ..core.settings import Settings
from ..errors import BadRequest, TooLarge
from ..images import resample
from ..images.picture import Picture, Pixels
from ..images.reading import ImageLike, as_picture
from ..loading.exported import ExportedNetwork
from ..loading.network import Network, load_network
from ..loading.source import Source
from ..runtimes.benchmark import time_runtimes
from ..runtimes.choice import Choice, choose_runtime
from ..samples import PORTRAIT, sample
from ..tiling.tiler import Batcher, Tiler
from ..tiling.tiles import Footprint
from .base import BatchedModel, attempt

logger = logging.getLogger("pixserve")

_PACE_SIDE = 320
_CPU_BAND_BUDGET = 2200 * 2**20
"""Exact bands are as fast as a whole run, so by default a CPU worker takes no more than this."""


class Hooks(Protocol):
    """The three steps between decoding and encoding. Each may return a PIL image instead."""

    def preprocess(self, picture: Picture, /) -> Picture | Image.Image: ...
    def inference(self, picture: Picture, /) -> Picture | Image.Image: ...
    def postprocess(self, picture: Picture, /) -> Picture | Image.Image: ...


class Pipeline(BatchedModel):
    """Runs a picture of any size through a network, on the fastest runtime, between two hooks."""

    _stages = ("preprocess", "inference", "postprocess")

    def __init__(
        self,
        source: Source,
        settings: Settings,
        gpu_id: int | None = None,
        workers: int = 1,
        exported: ExportedNetwork | None = None,
        *,
        loaded: tuple[Network, str | None] | None = None,
    ) -> None:
        """`loaded` is a network that is in memory already, and why it is not on the GPU."""
        super().__init__(source, settings)
        self.hooks: Hooks = self
        self.custom_inference = False
        """Whether `hooks` overrides `inference`, which must then see every picture."""
        reuse_freed_memory()
        torch.set_num_threads(settings.threads or machine.threads_per_worker(workers))
        self.network: Network
        self.network, self.device_warning = loaded or load_on_best_device(
            "cpu" if exported else settings.device,  # a backend takes arrays, wherever it runs
            gpu_id,
            lambda device: load_network(source, settings, device, exported),
        )
        self.limits = Limits(settings, self.network.traits)
        self.signature = _signature(exported)
        self.threads = 0
        self.choice: Choice
        self.share_machine(workers)
        for warning in self.warnings():
            logger.warning("%s", warning)

    def __call__(self, image: ImageLike, max_side: int | None = None) -> Image.Image:
        """Runs a PIL image, an array, a file's bytes or a path, and returns an RGB(A) image."""
        return self.process(self.decode(image, max_side)).to_pil()

    def process(self, picture: Picture) -> Picture:
        """Runs the three hooks on a picture that `decode` returned."""
        (result,) = self._run_one({self.signature.inputs[0].name: picture}).values()
        return result

    def run(self, calls: Sequence[Call], control: Control) -> Iterator[tuple[Call, Outcome]]:
        raw = [call for call in calls if isinstance(next(iter(call.inputs.values())), np.ndarray)]
        # A hook calls `inference` with a picture alone, so the tiler holds the control meanwhile.
        self.tiler.control = control
        try:
            yield from super().run([call for call in calls if call not in raw], control)
        finally:
            self.tiler.control = self.control
        for call in raw:
            yield call, attempt(call, "inference", self._run_own_tensors, call, control)

    def attach(self, handler: Any) -> None:
        self.hooks, self.custom_inference = handler, handler.overrides_inference
        handler.pipeline = self
        handler.model, handler.device = self.network.module, self.network.device

    @property
    def fitter(self) -> Tiler:
        """An older name for `tiler`."""
        return self.tiler

    def share_machine(self, workers: int) -> None:
        settings, device = self.settings, self.network.device
        threads = settings.threads or machine.threads_per_worker(workers)
        if threads != self.threads:
            earlier = self.choice if self.threads else None
            self.threads = threads
            torch.set_num_threads(threads)
            self.choice = choose_runtime(self.network, settings, threads, earlier)
            self.tiler = Tiler(self.network, self.choice.runtime, self.choice.band_runtime)
            self.tiler.control = self.control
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

    def seconds_a_pixel(self) -> float:
        size = self.network.traits.fixed_size or (_PACE_SIDE, _PACE_SIDE)
        picture = Picture(sample(PORTRAIT, *size))
        seconds = min(timeit.repeat(lambda: self.inference(picture), repeat=2, number=1))
        return seconds / (picture.width * picture.height)

    def benchmark(self, side: int) -> dict[str, Any]:
        return time_runtimes(self.network, self.choice, self.threads, side)

    def warnings(self) -> list[str]:
        found = [self.device_warning] if self.device_warning else []
        found += self.network.warnings
        found += self.settings.without_effect(["top_k"], "the model makes pictures")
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

    def _before(self, call: Call) -> Picture:
        (picture,) = call.inputs.values()
        return _apply_hook(self.hooks.preprocess, picture)

    def _shape(self, picture: Picture) -> Hashable:
        return picture.rgb.shape

    def _most_together(self, picture: Picture) -> int:
        return self.most_together(picture)

    def _compute(self, pictures: list[Picture], control: Control) -> list[Picture]:
        if len(pictures) > 1:
            return self.inference_together(pictures)
        return [_apply_hook(self.hooks.inference, pictures[0])]

    def _after(self, call: Call, picture: Picture) -> Values:
        name = next(each.name for each in self.signature.outputs if each.kind is Kind.PICTURE)
        return {name: _apply_hook(self.hooks.postprocess, picture)}

    def _run_own_tensors(self, call: Call, control: Control) -> Values:
        """Runs an exported model whole, for a caller who knows its own inputs and outputs."""
        backend = self.network.backend
        if not backend:
            raise BadRequest("The model takes pictures, not tensors. Give it a `Picture`.")
        array = max(call.inputs.values(), key=np.size)
        pixels = array.size // (3 if 3 in array.shape else 1)
        most = Footprint(self.network).pixels_within(self.memory_bytes)
        if pixels > most and not self.network.traits.fixed_size:  # that size has run at load
            raise TooLarge(
                f"The tensor has {pixels:,} pixels, and {most:,} fit in `memory_mb` at once. "
                "Send an image file, which may have any size."
            )
        with control.computing():
            return backend.answer(backend.conform(call.inputs, call.loose))


def _signature(exported: ExportedNetwork | None) -> Signature:
    if not exported:
        return Signature((Field("image", Kind.PICTURE),), (Field("image", Kind.PICTURE),))
    inputs = [
        Field(spec.name, Kind.PICTURE, spec)
        if spec.name == exported.image.spec.name
        else Field(spec.name, Kind.TENSOR, spec, required=False)
        for spec in exported.backend.inputs
    ]
    inputs.sort(key=lambda each: not each.required)  # a photo goes to the first
    outputs = (
        Field(o.name, Kind.PICTURE if o.name == exported.output else Kind.TENSOR, o.dequantised())
        for o in exported.backend.outputs
    )
    return Signature(tuple(inputs), tuple(outputs))


def _with_alpha(source: Picture, rgb: Pixels, notes: dict[str, str]) -> Picture:
    alpha = None if source.alpha is None else resample.scale_alpha(source.alpha, *rgb.shape[:2])
    return Picture(rgb, alpha, {**source.notes, **notes})


def _apply_hook(hook: Any, picture: Picture) -> Picture:
    result = as_picture(hook(picture))
    return result if result is picture else replace(result, notes={**picture.notes, **result.notes})
