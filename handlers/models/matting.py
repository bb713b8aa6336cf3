"""`task=mask`: a segmenter sees the whole photo, and its matte cuts the subject out."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor
from torch import Tensor
from torch.nn import functional

from ..backends.interface import Backend
from ..core import machine
from ..core.model import Call, Control, Field, Kind, Signature
from ..core.parameters import Parameter
from ..core.settings import Settings
from ..core.tensors import Array, Tensors
from ..core.values import quoted
from ..errors import BadRequest, ModelError, summarise
from ..images import resample
from ..images.decode.raster import row_blocks
from ..images.layout import ImageSpec
from ..images.picture import Picture, Pixels
from ..images.tensors import NotFinite
from ..loading.outputs import choose_output
from ..loading.source import Source
from ..runtimes.benchmark import time_backends
from ..samples import PORTRAIT, sample
from .classifier import photo_tensor
from .pictures import PictureModel

logger = logging.getLogger("pixserve")

_USUAL_SIZE = "512x512"
_GUIDE_SIDE = 512
_RADIUS = 2
"""Of the guided filter's window, in the model's own pixels."""
_FLAT = 1e-3
"""A window whose colours vary less than this holds no edge for the matte to follow."""
_PARAMETERS = {"background": Parameter("text", "transparent"), "matte": Parameter("boolean", False)}


class Matting(PictureModel):
    signature = Signature(
        (
            Field("image", Kind.PICTURE),
            *(
                Field(k, Kind.PARAMETER, required=False, parameter=p)
                for k, p in _PARAMETERS.items()
            ),
        ),
        (Field("image", Kind.PICTURE),),
    )

    def __init__(self, backend: Backend, source: Source, settings: Settings) -> None:
        super().__init__(source, settings)
        self.backend, self.threads = backend, backend.threads
        takes = " and ".join(map(str, backend.inputs))
        if len(backend.inputs) != 1 or not (image := ImageSpec.of(backend.inputs[0])):
            raise ModelError(
                f"task=mask needs a model that takes one photo, and this takes {takes}. If it "
                "takes one size only, give that as `--set input_size=WIDTHxHEIGHT`."
            )
        self._image = image
        self._sized = replace(settings, input_size=settings.input_size or _USUAL_SIZE)
        try:
            outputs = self._outputs(Picture(sample(PORTRAIT, 256, 256)))
        except Exception as error:
            raise ModelError(
                f"The model fails on a sample photo: {summarise(error).rstrip('.')}. If it takes "
                "one size only, give that as `--set input_size=WIDTHxHEIGHT`."
            ) from error
        fitting = [name for name, array in outputs.items() if _scores(array) is not None]
        if not fitting:
            gives = " and ".join(f"{name!r} as {array.shape}" for name, array in outputs.items())
            raise ModelError(f"The model gives {gives}, and so no matte. Leave `task` at auto.")
        self._output, self._warnings = choose_output(list(outputs), fitting, settings, "matte")
        self._gives_logits = _are_logits(outputs[self._output])
        idle = ["output_range", "align_corners", "top_k", "inputs", "memory_mb", "tune_seconds"]
        self._warnings += backend.warnings + settings.without_effect(idle, "task is mask")
        for warning in self._warnings:
            logger.warning("%s", warning)

    def share_machine(self, workers: int) -> None:
        self.backend.use_threads(self.settings.threads or machine.threads_per_worker(workers))
        self.threads = self.backend.threads
        torch.set_num_threads(self.threads)

    def benchmark(self, side: int) -> dict[str, Any]:
        return time_backends(self.backend, self.settings)

    def describe(self) -> dict[str, Any]:
        return {
            "task": "pictures",
            "architecture": "segmenter",
            "range": self.settings.range,
            "runtime": self.backend.name,
            "device": self.backend.device,
            "threads": self.threads,
            "warnings": self._warnings,
        }

    def _make(self, call: Call, picture: Picture, control: Control) -> Picture:
        chosen = self.parameters_of(call)
        colour = _colour(chosen["background"])
        if colour and chosen["matte"]:
            raise BadRequest("A matte has no background. Give `matte` or `background`, not both.")
        with control.computing():
            scores = self._outputs(picture)[self._output]
        alpha = along_edges(_matte(scores, self._gives_logits), picture, control)
        if picture.alpha is not None:
            np.minimum(alpha, picture.alpha, out=alpha)
        notes = {**picture.notes, "Runtime": self.backend.label}
        if chosen["matte"]:
            return Picture(np.dstack([alpha] * 3), None, notes)
        if colour:
            return Picture(_over(picture.rgb, alpha, colour), None, notes)
        return Picture(picture.rgb, alpha, notes)

    def _outputs(self, picture: Picture) -> Tensors:
        return self.backend(
            {self._image.spec.name: photo_tensor(picture, self._image, self._sized)}
        )


def along_edges(matte: Array, picture: Picture, control: Control) -> Pixels:
    """Enlarges a matte to the picture with a fast guided filter (He and Sun, 2015).

    In each small window the matte is fitted as a linear function of the photo's colour. Those
    functions are smooth, so they can be enlarged, and then applied to the photo's own pixels.
    """
    peak = float(np.iinfo(picture.rgb.dtype).max)
    longer = max(picture.height, picture.width)
    share = min(1, max(_GUIDE_SIDE, *matte.shape) / longer)
    size = (max(1, round(picture.height * share)), max(1, round(picture.width * share)))
    small = resample.resize(Picture(picture.rgb), *size, Image.Resampling.BOX)
    guide = torch.from_numpy(small.rgb.astype(np.float32) / peak).permute(2, 0, 1)
    target = _resized(torch.from_numpy(matte)[None], size)
    radius = max(1, round(_RADIUS * max(size) / max(matte.shape)))

    def mean(planes: Tensor) -> Tensor:
        for window, padding in (
            ((1, 2 * radius + 1), (0, radius)),
            ((2 * radius + 1, 1), (radius, 0)),
        ):
            planes = functional.avg_pool2d(planes, window, 1, padding, count_include_pad=False)
        return planes

    colour, level = mean(guide), mean(target)
    spread = mean(guide[:, None] * guide) - colour[:, None] * colour
    shared = mean(guide * target) - colour * level
    # Cramer's rule, since a solver takes far longer over so many 3×3 systems.
    rows = spread + _FLAT * torch.eye(3)[..., None, None]
    minors = torch.linalg.cross(rows.roll(-1, 0), rows.roll(-2, 0), dim=1)
    slopes = (minors * shared).sum(1) / (minors[0] * rows[0]).sum(0)
    offset = (level - (slopes * colour).sum(0)) * peak + 0.5
    lines = _resized(mean(torch.cat([slopes, offset])), (size[0], picture.width))

    alpha = np.empty(picture.rgb.shape[:2], picture.rgb.dtype)
    places = ((torch.arange(picture.height) + 0.5) * (size[0] / picture.height) - 0.5).clamp(min=0)
    for block in row_blocks(picture.height, picture.width):
        above = places[block].long()
        below = (above + 1).clamp(max=size[0] - 1)
        line = lines[:, above].lerp_(lines[:, below], places[block].frac()[:, None])
        rgb = torch.from_numpy(picture.rgb[block].astype(np.float32))
        for channel in range(3):
            line[3].addcmul_(line[channel], rgb[..., channel])
        alpha[block] = line[3].clamp_(0, peak).numpy()
        control.checkpoint(block.stop / picture.height)
    return alpha


def _resized(planes: Tensor, size: tuple[int, int]) -> Tensor:
    shrinks = size[0] < planes.shape[1] or size[1] < planes.shape[2]
    return functional.interpolate(planes[None], size, mode="bilinear", antialias=shrinks)[0]


def _scores(array: Array) -> Array | None:
    """Classes×H×W, or None if the output is no map."""
    array = array[0] if array.ndim == 4 else array
    array = array[None] if array.ndim == 2 else array
    if array.ndim != 3 or array.dtype.kind not in "fiub":
        return None
    scores = array if array.shape[0] <= array.shape[2] else array.transpose(2, 0, 1)
    return scores if min(scores.shape[1:]) >= 8 else None


def _are_logits(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(array.min() < -0.01 or array.max() > 1.01)


def _matte(array: Array, gives_logits: bool) -> Array:
    """H×W in 0..1. Of several classes, the first is the background and the rest are the subject."""
    scores = _scores(array)
    assert scores is not None
    if scores.dtype.kind != "f":  # levels, or each pixel's class
        is_levels = scores.dtype == np.uint8 and scores.max() > 127
        return (scores[0] / 255 if is_levels else scores[0] > 0).astype(np.float32)
    tensor = torch.tensor(scores, dtype=torch.float32)
    if not tensor.isfinite().all():
        raise NotFinite
    if gives_logits or _are_logits(scores):
        tensor = tensor.sigmoid() if len(tensor) == 1 else tensor.softmax(0)
    return (tensor[0] if len(tensor) == 1 else 1 - tensor[0]).clamp(0, 1).numpy()


def _colour(text: str) -> tuple[int, ...] | None:
    if (text := text.strip().lower()) == "transparent":
        return None
    for spelling in (text, f"#{text}"):  # in a URL, a # would have to be escaped
        try:
            return ImageColor.getrgb(spelling)[:3]
        except ValueError:
            continue
    raise BadRequest(
        f"The input background is {quoted(text)}, but must be transparent or a colour, as in "
        "background=white or background=00b140."
    )


def _over(rgb: Pixels, alpha: Pixels, colour: tuple[int, ...]) -> Pixels:
    peak, result = np.iinfo(rgb.dtype).max, np.empty_like(rgb)
    behind = torch.tensor(colour).clamp(0, 255) * (peak / 255)
    for rows in row_blocks(*alpha.shape):
        cover = torch.from_numpy(alpha[rows, :, None] / np.float32(peak))
        front = torch.from_numpy(rgb[rows].astype(np.float32))
        result[rows] = torch.lerp(behind, front, cover).add_(0.5).numpy()
    return result
