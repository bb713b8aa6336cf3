"""Presents an exported image model as the torch module that the pipeline runs."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.interface import Backend
from ..core.settings import Settings
from ..core.tensors import BYTES, Array, Tensors, TensorSpec
from ..core.values import quoted
from ..errors import ModelError, SettingsError
from ..images.layout import ImageSpec, image_axes, rearranged, with_channels


class ExportedNetwork(nn.Module):
    """Takes and gives N×C×H×W floats, whatever layout and type the model has."""

    def __init__(self, backend: Backend, image: ImageSpec, output: str, settings: Settings) -> None:
        super().__init__()
        self.backend, self.image, self.output = backend, image, output
        others = [spec for spec in backend.inputs if spec.name != image.spec.name]
        given = settings.model_args or {}
        self._numbers = {spec.name: _number_for(spec, given.get(spec.name, 1)) for spec in others}
        self.warnings = settings.without_effect(
            ["align_corners"], "the model runs as it was exported"
        )
        self.warnings += [
            f"The model also takes {spec.name!r}, which is set to 1. Give the value that it needs "
            f"as `--set 'model_args={{{spec.name}: 1}}'`."
            for spec in others
            if spec.name not in given
        ]
        self.warnings += [
            f"{quoted(name)} in the setting model_args has no effect, because the model has no "
            "such input. Leave it out."
            for name in given
            if name not in self._numbers
        ]

    @property
    def is_a_guess(self) -> bool:
        """Whether its file alone does not show it to take one picture."""
        return self.backend.inputs != [self.image.spec]

    @property
    def output_range(self) -> str | None:
        """Known only for plain integers. A quantised output spans whatever calibration saw."""
        spec = next(spec for spec in self.backend.outputs if spec.name == self.output)
        return "0..255" if spec.dtype.kind in "iu" and not spec.quantisation else None

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] != self.image.channels:
            raise ModelError(f"it takes {self.image.channels} channel, not {images.shape[1]}")
        results = []
        for image in images.numpy():
            outputs = self.backend({self.image.spec.name: self.image.tensor(image)} | self._numbers)
            results.append(_channels_first(outputs[self.output], self.image.axes)[:1])
        return torch.from_numpy(np.concatenate(results, dtype=np.float32))


def as_network(backend: Backend, settings: Settings) -> ExportedNetwork | None:
    """None if the model makes no pictures."""
    specs = [*backend.inputs, *(each for spec in backend.inputs for each in with_channels(spec))]
    images = [found for spec in specs if (found := ImageSpec.of(spec)) and "C" in found.axes]
    pictures: list[str] = []
    while images and not pictures:
        image = images.pop(0)
        with suppress(Exception):
            run = (
                backend.sample_run
                if image.spec in backend.inputs
                else backend.run_made_up(image.spec)
            )
            pictures = _pictures_among(*run, image)
    if not pictures and settings.task != "pictures":
        return None
    name, inputs = backend.path.name, " and ".join(map(str, backend.inputs))
    # A scalar has a default. An input with a shape has none, since it may well be a noise level.
    unfilled = {s.name for s in backend.inputs if s.shape or s.dtype == BYTES} - {
        *(settings.model_args or ())
    }
    if pictures and unfilled - {image.spec.name}:
        if image.spec not in backend.inputs and settings.task != "pictures":
            return None
        raise ModelError(
            f"{name} has {len(backend.inputs)} inputs, {inputs}, and a photo can fill only one. "
            "Give each other one a number with `--set 'model_args={name: 0.1}'`, supply them in a "
            "`--script`, or let callers send them all with "
            "`--set task=tensors`."
        )
    if not pictures:
        raise ModelError(
            f"{name} takes {inputs} and gives {' and '.join(map(str, backend.outputs))}, so it "
            "makes no picture of the same size or a whole multiple. Leave `task` at auto."
        )
    return ExportedNetwork(backend, image, pictures[0], settings)


def _number_for(spec: TensorSpec, value: object) -> Array:
    """A free side gets length one, over which most models spread the number."""
    if not isinstance(value, int | float) or (spec.dtype.kind != "f" and value % 1):
        raise SettingsError(
            f"The setting model_args gives {quoted(value)} for {spec}. Give a number of that type."
        )
    return np.full([side or 1 for side in spec.shape or ()], value, spec.dtype)


def _pictures_among(inputs: Tensors, outputs: Tensors, image: ImageSpec) -> list[str]:
    height, width = rearranged(inputs[image.spec.name], image.axes, "NCHW").shape[2:]
    found = []
    for name, array in outputs.items():
        if array.dtype.kind in "fiu" and image_axes(array.shape):
            tall, wide = _channels_first(array, image.axes).shape[2:]
            is_level = array.dtype.kind == "f" or array.dtype == np.uint8  # not a class map
            if (
                is_level
                and tall >= height
                and (tall, wide) == (tall // height * height, tall // height * width)
            ):
                found.append(name)
    return found


def _channels_first(array: Array, prefer: str) -> Array:
    if not (axes := image_axes(array.shape, prefer)):
        raise ModelError(f"it returns {array.shape}, which is no picture")
    return rearranged(array, axes, "NCHW")
