"""Presents an exported image model as the torch module that the pipeline runs."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.interface import Backend
from ..core.settings import Settings
from ..core.tensors import Array, Tensors
from ..errors import ModelError
from ..images.layout import ImageSpec, image_axes, rearranged


class ExportedNetwork(nn.Module):
    """Takes and gives N×C×H×W floats, whatever layout and type the model has."""

    def __init__(self, backend: Backend, image: ImageSpec, output: str) -> None:
        super().__init__()
        self.backend, self.image, self.output = backend, image, output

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
            outputs = self.backend({self.image.spec.name: self.image.tensor(image)})
            results.append(_channels_first(outputs[self.output], self.image.axes)[:1])
        return torch.from_numpy(np.concatenate(results, dtype=np.float32))


def as_network(backend: Backend, settings: Settings) -> ExportedNetwork | None:
    """None if the model makes no pictures."""
    images = [image for spec in backend.inputs if (image := ImageSpec.of(spec))]
    images = [image for image in images if "C" in image.axes]
    pictures: list[str] = []
    if images:
        with suppress(Exception):
            pictures = _pictures_among(*backend.sample_run, images[0])
    if not pictures and settings.task != "pictures":
        return None
    name, inputs = backend.path.name, " and ".join(map(str, backend.inputs))
    if pictures and len(backend.inputs) > 1:
        raise ModelError(
            f"{name} has {len(backend.inputs)} inputs, {inputs}, and a photo can fill only one. "
            "Supply the rest in a `--script`, or let callers send them all with "
            "`--set task=tensors`."
        )
    if not pictures:
        raise ModelError(
            f"{name} takes {inputs} and gives {' and '.join(map(str, backend.outputs))}, so it "
            "makes no picture of the same size or a whole multiple. Leave `task` at auto."
        )
    return ExportedNetwork(backend, images[0], pictures[0])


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
