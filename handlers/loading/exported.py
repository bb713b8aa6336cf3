"""Presents an exported image model as the torch module that the pipeline runs."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.interface import Backend
from ..core.model import Kind
from ..core.settings import Settings
from ..core.tensors import BYTES, Array, Tensors
from ..core.values import quoted
from ..errors import ModelError
from ..images.layout import ImageSpec, image_axes, rearranged, with_channels
from .arguments import Argument, Form, from_specs, photo_first
from .outputs import choose_output


class ExportedNetwork(nn.Module):
    """Takes and gives N×C×H×W floats, whatever layout and type the model has."""

    def __init__(
        self, backend: Backend, image: ImageSpec, pictures: dict[str, int], settings: Settings
    ) -> None:
        """`pictures` are the outputs that may be the picture, each with its channels."""
        super().__init__()
        self.backend, self.image = backend, image
        self.arguments = from_specs(backend.inputs, image, settings)
        names = [spec.name for spec in backend.outputs]
        self.output, self.warnings = choose_output(names, list(pictures), settings)
        self._has_four_channels = 4 in (image.channels, pictures[self.output])
        self.warnings += settings.without_effect(
            ["align_corners"], "the model runs as it was exported"
        )
        numbers = {a.name: a.field for a in self.arguments.further if a.field.parameter}
        said = {**(settings.model_args or {}), **(settings.inputs or {})}
        self.warnings += [
            f"The model also takes {name!r}, which is 1 unless a request gives it. Set its default "
            f"with `--set 'inputs={{{name}: 1}}'`."
            for name, field in numbers.items()
            if name not in said and not field.required
        ]
        self.warnings += [
            f"{quoted(name)} in the setting model_args has no effect, because the model has no "
            "such input. Leave it out."
            for name in settings.model_args or ()
            if name not in numbers
        ]

    @property
    def is_a_guess(self) -> bool:
        """Whether its file alone does not show it to be a model of pictures."""
        needs_more = any(each.field.required for each in self.arguments.further)
        is_plain = needs_more or not self.arguments.further
        return self._has_four_channels or not (is_plain and self.image.spec in self.backend.inputs)

    @property
    def sample_run(self) -> tuple[Tensors, Tensors]:
        return _sample_run(self.backend, self.image)

    @property
    def output_range(self) -> str | None:
        """Known only for plain integers. A quantised output spans whatever calibration saw."""
        spec = next(spec for spec in self.backend.outputs if spec.name == self.output)
        return "0..255" if spec.dtype.kind in "iu" and not spec.quantisation else None

    def forward(self, images: Tensor, /, **further: Tensor) -> Tensor:
        if images.shape[1] != self.image.channels:
            raise ModelError(f"it takes {self.image.channels} channel, not {images.shape[1]}")
        results = []
        for row, image in enumerate(images.cpu().numpy()):
            feeds = {
                a.name: _feed(a, further[a.name].cpu().numpy(), row) for a in self.arguments.further
            }
            outputs = self.backend({self.image.spec.name: self.image.tensor(image)} | feeds)
            results.append(_channels_first(outputs[self.output], self.image.axes)[:1])
        return torch.from_numpy(np.concatenate(results, dtype=np.float32)).to(images.device)


def as_network(backend: Backend, settings: Settings) -> ExportedNetwork | None:
    """None if the model makes no pictures."""
    specs = photo_first(backend.inputs)
    specs += [each for spec in specs for each in with_channels(spec)]
    images = [it for spec in specs if (it := ImageSpec.of(spec, alpha=True)) and "C" in it.axes]
    pictures: dict[str, int] = {}
    while images and not pictures and all(spec.dtype != BYTES for spec in backend.inputs):
        image = images.pop(0)
        with suppress(Exception):
            pictures = _pictures_among(*_sample_run(backend, image), image)
    if pictures:
        return ExportedNetwork(backend, image, pictures, settings)
    if settings.task != "pictures":
        return None
    raise ModelError(
        f"{backend.path.name} takes {' and '.join(map(str, backend.inputs))} and gives "
        f"{' and '.join(map(str, backend.outputs))}, so it makes no picture of the same size or a "
        "whole multiple. Leave `task` at auto."
    )


def _sample_run(backend: Backend, image: ImageSpec) -> tuple[Tensors, Tensors]:
    return backend.sample_run if image.spec in backend.inputs else backend.run_made_up(image.spec)


def _feed(argument: Argument, values: Array, row: int) -> Array:
    spec = argument.field.spec
    assert spec
    if argument.form is Form.TENSOR:
        return spec.from_real(values) if spec.quantisation else values.astype(spec.dtype)
    image, values = ImageSpec.of(spec), values[row % len(values)]
    assert image
    is_levels = argument.field.kind is Kind.MASK and image.range == "0..255"
    return image.tensor(values * 255 if is_levels else values)


def _pictures_among(inputs: Tensors, outputs: Tensors, image: ImageSpec) -> dict[str, int]:
    """Those with four channels come last, since they are likelier to be features."""
    height, width = rearranged(inputs[image.spec.name], image.axes, "NCHW").shape[2:]
    found = {}
    for name, array in outputs.items():
        is_level = array.dtype.kind == "f" or array.dtype == np.uint8  # not a class map
        if is_level and image_axes(array.shape, alpha=True):
            channels, tall, wide = _channels_first(array, image.axes).shape[1:]
            if tall >= height and (tall, wide) == (tall // height * height, tall // height * width):
                found[name] = channels
    return dict(sorted(found.items(), key=lambda entry: entry[1] == 4))


def _channels_first(array: Array, prefer: str) -> Array:
    if not (axes := image_axes(array.shape, prefer, alpha=True)):
        raise ModelError(f"it returns {array.shape}, which is no picture")
    return rearranged(array, axes, "NCHW")
