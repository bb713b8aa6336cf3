"""Presents an exported image model as the torch module that the pipeline runs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.interface import Backend
from ..core.model import Kind
from ..core.settings import Settings
from ..core.tensors import BYTES, Array, Tensors
from ..core.values import quoted
from ..devices.device import CPU
from ..errors import ModelError
from ..images.layout import ImageSpec, image_axes, rearranged, with_channels
from .arguments import Argument, Arguments, Form, from_specs, is_bare, photo_first
from .margins import may_be_unpadded
from .outputs import choose_output
from .probing import find_interface
from .programs import Size
from .temporal import Found, find_wiring
from .undecided import Undecided
from .wiring import Feeds


class ExportedNetwork(nn.Module):
    """Takes and gives N×C×H×W floats, whatever layout and type the model has."""

    def __init__(
        self,
        backend: Backend,
        image: ImageSpec,
        pictures: dict[str, int],
        settings: Settings,
        timed: Found | None = None,
    ) -> None:
        """`pictures` are the outputs that may be the picture, each with its channels."""
        super().__init__()
        self.backend, self.image, self._pictures = backend, image, pictures
        self.wiring, self._timed = timed.wiring if timed else None, timed
        self.arguments = (
            self.wiring.arguments if self.wiring else from_specs(backend.inputs, image, settings)
        )
        self.output = ""
        """Until it is chosen, `forward` returns every output by its name."""
        self.is_unpadded = False
        self.warnings = settings.without_effect(
            ["align_corners"], "the model runs as it was exported"
        )
        numbers = [each.name for each in self.arguments.further if each.field.parameter]
        self.warnings += [
            f"{quoted(name)} in the setting model_args has no effect, because the model has no "
            "such input. Leave it out."
            for name in settings.model_args or ()
            if name not in numbers
        ]

    @property
    def is_a_guess(self) -> bool:
        """Whether its file alone does not show it to be a model of pictures."""
        if self.wiring:
            return False
        further = self.arguments.further
        is_plain = not further or any(e.field.required and not is_bare(e.spec) for e in further)
        return self.may_be_features or not (is_plain and self.image.spec in self.backend.inputs)

    @property
    def may_be_features(self) -> bool:
        channels = {self._pictures[self.output]} if self.output else set(self._pictures.values())
        return self.image.channels == 4 or (
            3 not in channels and (self.is_unpadded or 4 in channels)
        )

    @property
    def by_name(self) -> Arguments:
        """How `forward` takes them."""
        return replace(self.arguments, positional=(self.arguments.photo,))

    @property
    def sample_run(self) -> tuple[Tensors, Tensors]:
        if self._timed:
            feeds = _as_arrays(self.backend, self._timed.feeds)
            return feeds, self.backend(feeds)
        return _sample_run(self.backend, self.image)

    @property
    def output_range(self) -> str | None:
        """Known only for plain integers. A quantised output spans whatever calibration saw."""
        spec = next(spec for spec in self.backend.outputs if spec.name == self.output)
        return "0..255" if spec.dtype.kind in "iu" and not spec.quantisation else None

    def forward(self, images: Tensor, /, **further: Tensor) -> Any:
        if self.wiring:
            run = partial(_in_tensors, self.backend, images.device)
            return self.wiring.call(run, images, further, self.output)
        if images.shape[1] != self.image.channels:
            raise ModelError(f"it takes {self.image.channels} channel, not {images.shape[1]}")
        results = []
        for row, image in enumerate(images.cpu().numpy()):
            feeds = {
                a.name: _feed(a, further[a.name].cpu().numpy(), row) for a in self.arguments.further
            }
            results.append(self.backend({self.image.spec.name: self.image.tensor(image)} | feeds))

        def picture(name: str) -> Tensor:
            rows = [_channels_first(outputs[name], self.image.axes)[:1] for outputs in results]
            return torch.from_numpy(np.concatenate(rows, dtype=np.float32)).to(images.device)

        if self.output:
            return picture(self.output)
        return {n: picture(n) if n in self._pictures else torch.empty(0) for n in results[0]}


def as_timed_network(backend: Backend, settings: Settings) -> ExportedNetwork | None:
    """None unless the model sees time."""
    run, name = partial(_in_tensors, backend, CPU), backend.path.name
    found = find_wiring(run, backend.inputs, settings, CPU, name, backend.kind != "tflite")
    if not (found and found.photo):
        return None
    image, pictures = ImageSpec(found.photo, "NCHW"), dict.fromkeys(found.wiring.pictures, 3)
    network = ExportedNetwork(backend, image, pictures, settings, found)
    known = replace(settings, range=settings.range or image.range or found.wiring.usual_range)
    chosen = find_interface(network, [network.by_name], known, CPU, found.size, bool(image.size))
    network.output = chosen.output or ""
    return network


def _as_arrays(backend: Backend, feeds: Feeds) -> Tensors:
    return {spec.name: spec.from_real(feeds[spec.name].cpu().numpy()) for spec in backend.inputs}


def _in_tensors(backend: Backend, device: torch.device, feeds: Feeds) -> dict[str, Tensor]:
    outputs = backend(_as_arrays(backend, feeds)).items()
    return {name: torch.from_numpy(array.astype(np.float32)).to(device) for name, array in outputs}


def as_network(backend: Backend, settings: Settings) -> ExportedNetwork | None:
    """None if the model makes no pictures."""
    specs = photo_first(backend.inputs)
    specs += [each for spec in specs for each in with_channels(spec)]
    images = [it for spec in specs if (it := ImageSpec.of(spec, alpha=True)) and "C" in it.axes]
    pictures: dict[str, int] = {}
    while images and not pictures and all(spec.dtype != BYTES for spec in backend.inputs):
        image = images.pop(0)
        with suppress(Exception):
            inputs, outputs = _sample_run(backend, image)
            size = rearranged(inputs[image.spec.name], image.axes, "NCHW").shape[2:]
            pictures, are_whole = _pictures_among(outputs, image, size)
    if pictures:
        network = ExportedNetwork(backend, image, pictures, settings)
        network.is_unpadded = not are_whole
        if are_whole and (settings.output is not None or len(pictures) == 1):
            network.output = choose_output(list(outputs), list(pictures), settings)
            return network
        known = replace(settings, range=settings.range or image.range)
        try:
            found = find_interface(network, [network.by_name], known, CPU, size, bool(image.size))
        except Undecided as error:
            if settings.task == "pictures" or not network.may_be_features:
                raise
            backend.warnings.append(f"The model is served for tensors only. {error}")
            return None
        if found.output and found.size:
            network.output = found.output
            return network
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


def _pictures_among(outputs: Tensors, image: ImageSpec, size: Size) -> tuple[dict[str, int], bool]:
    """The channels of each, and whether they are whole multiples of the input's size."""
    (height, width), whole, cut = size, {}, {}
    for name, array in outputs.items():
        is_level = array.dtype.kind == "f" or array.dtype == np.uint8  # not a class map
        if is_level and image_axes(array.shape, alpha=True):
            channels, tall, wide = _channels_first(array, image.axes).shape[1:]
            if tall >= height and (tall, wide) == (tall // height * height, tall // height * width):
                whole[name] = channels
            elif may_be_unpadded(size, (tall, wide)):
                cut[name] = channels
    return whole or cut, bool(whole)


def _channels_first(array: Array, prefer: str) -> Array:
    if not (axes := image_axes(array.shape, prefer, alpha=True)):
        raise ModelError(f"it returns {array.shape}, which is no picture")
    return rearranged(array, axes, "NCHW")
