"""`task=generate`: a seed gives noise, and the network draws a picture from it."""

from __future__ import annotations

import logging
import math
import secrets
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.interface import Backend
from ..backends.pytorch import TorchBackend
from ..core.model import SEED, Call, Control, Field, Kind, Signature, Values
from ..core.settings import Settings
from ..core.steps import Steps
from ..core.tensors import Array, Tensors, TensorSpec
from ..devices.dispatch import drawing_on_the_cpu
from ..errors import BadRequest, ModelError, SettingsError, summarise
from ..host import machine
from ..images.frames import Frames
from ..images.layout import ImageSpec, rearranged
from ..images.picture import Picture
from ..images.tensors import write_pixels
from ..loading import latents
from ..loading.outputs import choose_output
from ..loading.source import Source
from ..tuning.benchmark import time_backends
from .pictures import PictureModel

logger = logging.getLogger("pixserve")

_SAMPLE_SEEDS = 8
_DRAWN_SEEDS = 2**32


class Sampler(PictureModel):
    def __init__(self, backend: Backend, source: Source, settings: Settings) -> None:
        super().__init__(source, settings)
        self._backend, self.threads = backend, backend.threads
        module = backend.network if isinstance(backend, TorchBackend) else None
        self._noise = latents.noise_among(backend.inputs, settings)
        classes = latents.classes_of(module) if module else None
        others = (spec for spec in backend.inputs if spec not in self._noise)
        self._fields = [latents.field_for(spec, settings, classes) for spec in others]
        self._fields += latents.keywords_of(module, settings) if module else []
        names = [spec.name for spec in self._noise] + [each.name for each in self._fields]
        latents.check_declared(names, settings)
        self.signature = Signature(
            (SEED, *self._fields),
            (Field("image", Kind.PICTURE),),
            why_no_clips="The model draws from a seed, so it takes no clip.",
            task="generate",
        )
        self._has_own_noise = False
        samples = self._samples()
        self._output, self._axes = self._picture_in(samples[0])
        self._range = settings.output_range or settings.range or self._range_of(samples)
        again = self._samples(1)[0][self._output]
        self._has_own_noise = not np.allclose(again, samples[0][self._output], atol=1e-4)
        if self._has_own_noise and not module:
            raise ModelError(
                f"{source.weights.name} draws noise of its own, so a seed would not decide its "
                "picture. Export it with all its noise as inputs."
            )
        for warning in backend.warnings:
            logger.warning("%s", warning)

    def share_machine(self, workers: int) -> None:
        self._backend.use_threads(self.settings.threads or machine.threads_per_worker(workers))
        self.threads = self._backend.threads

    def benchmark(self, side: int) -> dict[str, Any]:
        return time_backends(self._backend, self.settings)

    def describe(self) -> dict[str, Any]:
        backend = self._backend
        facts = {"task": "generate", "range": self._range, "runtime": backend.name}
        return facts | {
            "device": backend.device,
            "threads": self.threads,
            "warnings": backend.warnings,
        }

    def _make(self, call: Call, frames: Frames, control: Control) -> Steps[Frames]:
        yield from ()  # a backend's run cannot be put aside
        inputs = self.parameters_of(call)
        seed = secrets.randbelow(_DRAWN_SEEDS) if inputs["seed"] is None else inputs["seed"]
        with control.abortable(self._backend.abort):
            made = self._run(seed, inputs)[self._output]
        planes = torch.from_numpy(rearranged(made, self._axes, "NCHW")[:1].astype(np.float32))
        order = [2, 1, 0] if self.settings.channels == "bgr" else [0, 1, 2]
        planes = planes[:, {1: [0] * 3, 3: order, 4: [*order, 3]}[planes.shape[1]]]
        levels = np.empty((*planes.shape[2:], planes.shape[1]), np.uint8)
        write_pixels(planes, self._range, levels)
        alpha = levels[..., 3] if levels.shape[2] == 4 else None
        notes = {"Seed": str(seed), "Runtime": self._backend.label}
        return Frames.of(Picture(levels[..., :3], alpha, notes))

    def _run(self, seed: int, inputs: Values) -> Tensors:
        generator = torch.Generator().manual_seed(seed)
        feeds = {spec.name: self._drawn(spec, generator) for spec in self._noise}
        feeds |= {each.name: _feed(each, inputs[each.name]) for each in self._fields}
        with drawing_on_the_cpu(generator) if self._has_own_noise else nullcontext():
            return self._backend.answer(feeds)

    def _drawn(self, spec: TensorSpec, generator: torch.Generator) -> Array:
        noise: Tensor = torch.randn(latents.for_one(spec, self.settings), generator=generator)
        return spec.from_real(noise.numpy())

    def _samples(self, count: int = _SAMPLE_SEEDS) -> list[Tensors]:
        inputs = {
            each.name: each.parameter.example if each.parameter else np.zeros(_shape_of(each))
            for each in self._fields
        }
        try:
            return [self._run(seed, inputs) for seed in range(count)]
        except BadRequest as error:
            raise ModelError(f"It fails on sample noise. {summarise(error)}") from error

    def _picture_in(self, outputs: Tensors) -> tuple[str, str]:
        specs = {k: ImageSpec.of(TensorSpec(k, a.dtype, a.shape), True) for k, a in outputs.items()}
        if not (pictures := {name: image.axes for name, image in specs.items() if image}):
            gives = " and ".join(f"{name!r} as {array.shape}" for name, array in outputs.items())
            raise ModelError(
                f"The model gives {gives}, and so no picture. Reshape its result to [N, C, H, W] "
                "with 1, 3 or 4 channels, or set `task=tensors`."
            )
        name = choose_output(list(outputs), list(pictures), self.settings)
        return name, pictures[name]

    def _range_of(self, samples: list[Tensors]) -> str:
        """Pictures have dark parts and bright ones, so together they come near both ends."""
        low, high = np.percentile([each[self._output] for each in samples], [1, 99])
        if -2 < low < -0.25 and high < 2:
            return "-1..1"
        for label, peak in ("0..1", 1), ("0..255", 255):
            if -0.05 < low / peak < 0.25 and 0.5 < high / peak < 1.1:
                return label
        raise SettingsError(
            f"The model's pictures lie between {low:.3g} and {high:.3g}, which does not show what "
            "is black and what is white. Give `--set range=0..1`, `-1..1` or `0..255`."
        )


def _shape_of(field: Field) -> tuple[int, ...]:
    return tuple(side or 1 for side in (field.spec and field.spec.shape) or ())


def _feed(field: Field, value: Any) -> Array:
    if not field.spec:
        return np.asarray(value)
    shape = _shape_of(field)
    if field.is_one_hot and not isinstance(value, np.ndarray):
        value = np.arange(math.prod(shape)) == value
    if np.size(value) != math.prod(shape):
        raise BadRequest(
            f"The input {field.name} has {np.size(value):,} values. Send {field.spec}."
        )
    return field.spec.from_real(np.reshape(value, shape).astype(np.float64))
