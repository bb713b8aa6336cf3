"""Reads a detector's outputs, in the ways that its file's metadata or its library lays down."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..backends.conventions import tflite_boxes
from ..backends.interface import Backend
from ..core.tensors import Array, Tensors
from ..errors import InferenceError, ModelError
from ..images import resample
from ..images.picture import Picture

Size = tuple[int, int]

_OVERLAP, _MOST_BOXES, _GREY = 0.7, 300, 114
"""Ultralytics' defaults."""


class Detections(NamedTuple):
    boxes: Array
    """N×4: left, top, right and bottom."""
    scores: Array
    classes: Array

    def rows(self, chosen: Any) -> Detections:
        return Detections(*(each[chosen] for each in self))


@dataclass(frozen=True)
class Letterbox:
    """Where the photo lies in a network's input. Sizes are a height and a width."""

    size: Size
    inner: Size
    border: int

    @classmethod
    def of(cls, photo: Picture, size: Size, border: int | None) -> Letterbox:
        """With no level for a `border`, the photo is stretched."""
        scale = min(size[0] / photo.height, size[1] / photo.width)
        inner = max(1, round(photo.height * scale)), max(1, round(photo.width * scale))
        return cls(size, size if border is None else inner, border or 0)

    def values(self, photo: Picture, as_values: Callable[[Picture], Array]) -> Array:
        small = resample.resize(photo, *self.inner, Image.Resampling.BILINEAR)
        spare = np.subtract(self.size, self.inner)
        margins, peak = [(n // 2, n - n // 2) for n in spare], np.iinfo(small.rgb.dtype).max
        rgb = np.pad(small.rgb, [*margins, (0, 0)], constant_values=self.border * peak // 255)
        alpha = None if small.alpha is None else np.pad(small.alpha, margins, constant_values=peak)
        return as_values(Picture(rgb, alpha))

    def shares(self, boxes: Array) -> Array:
        """From pixels of the network's input."""
        corner = np.subtract(self.size, self.inner)[::-1] // 2
        return (boxes - np.tile(corner, 2)) / np.tile(self.inner[::-1], 2)


class Decoder(ABC):
    labels: tuple[str, ...] = ()
    border: int | None = None
    settings: Mapping[str, Any] = {}
    """Its library's defaults."""
    is_recorded = True
    """Whether the file itself says that it is a detector."""

    @abstractmethod
    def __call__(self, outputs: Tensors, size: Size, min_score: float) -> Detections:
        """The boxes are in pixels of an input of this height and width."""


def decoder_for(backend: Backend) -> Decoder | None:
    said, names = backend.metadata, [spec.name for spec in backend.outputs]
    if said.get("task") == "detect" and "names" in said:
        return Ultralytics(said)
    if backend.kind == "tflite" and (found := tflite_boxes(backend.path)):
        return TfLite({role: names[index] for role, index in found[0].items()}, found[1])
    return TorchVision() if {"boxes", "labels", "scores"} <= {*map(_own_name, names)} else None


class Ultralytics(Decoder):
    def __init__(self, said: Mapping[str, str]) -> None:
        try:
            names, size = (ast.literal_eval(said.get(key, "()")) for key in ("names", "imgsz"))
            self.labels = tuple(str(names[index]) for index in range(len(names)))
            height, width = map(int, size or (640, 640))
        except (ValueError, SyntaxError, TypeError, LookupError, RecursionError) as error:
            raise ModelError(
                f"The model's metadata has `names` or `imgsz` that cannot be read ({error!r}). "
                "Export it again, or set `task=tensors`."
            ) from None
        self.settings = {"range": "0..1", "input_size": f"{width}x{height}", "min_score": 0.25}
        # RT-DETR is shown a stretched photo, and answers in shares of it.
        self._is_detr = "RTDETR" in said.get("head", "") + said.get("description", "").upper()
        self.border = None if self._is_detr else _GREY

    def __call__(self, outputs: Tensors, size: Size, min_score: float) -> Detections:
        table = next(iter(outputs.values()))[0].astype(np.float32)
        if self._is_detr or table.shape[1:] == (6,):  # it has suppressed duplicates itself
            if table.shape[1] == 6:
                found = Detections(table[:, :4], table[:, 4], table[:, 5])
            else:
                found = Detections(table[:, :4], table[:, 4:].max(1), table[:, 4:].argmax(1))
            if self._is_detr:
                found = found._replace(boxes=_corners(found.boxes) * np.tile(size[::-1], 2))
            return found.rows(found.scores > min_score)
        if len(table) != 4 + len(self.labels):
            raise InferenceError(
                f"The model gives {table.shape}, which is no table of boxes for its "
                f"{len(self.labels)} classes. Load it with `task=tensors`."
            )
        table = table[:, table[4:].max(0) > min_score]
        return _distinct(Detections(_corners(table[:4].T), table[4:].max(0), table[4:].argmax(0)))


class TfLite(Decoder):
    def __init__(self, names: Mapping[str, str], order: list[int]) -> None:
        self._names, self._order = names, order

    def __call__(self, outputs: Tensors, size: Size, min_score: float) -> Detections:
        boxes, scores, classes, count = (
            outputs[self._names[role]][0]
            for role in ("location", "score", "category", "number of detections")
        )
        found = Detections(boxes[:, self._order] * np.tile(size[::-1], 2), scores, classes)
        return found.rows(np.flatnonzero(scores[: int(count.item())] > min_score))


class TorchVision(Decoder):
    is_recorded = False

    def __call__(self, outputs: Tensors, size: Size, min_score: float) -> Detections:
        named = {_own_name(name): array.ravel() for name, array in outputs.items()}
        found = Detections(named["boxes"].reshape(-1, 4), named["scores"], named["labels"])
        found = found.rows(found.scores > min_score)
        boxes = found.boxes
        if len(boxes) and (boxes.max() < 2 or (boxes[:, 2:] < boxes[:, :2]).any()):
            raise InferenceError(
                "The model's boxes are not left, top, right and bottom in pixels, as "
                "torchvision's are. Load it with `task=tensors`, or decode them in a `--script`."
            )
        return found


def _own_name(name: str) -> str:
    """A torch module's list of one dict has names such as `output_0_boxes`."""
    return name.removeprefix("output_0_")


def _corners(boxes: Array) -> Array:
    """From a centre, a width and a height."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _distinct(found: Detections) -> Detections:
    """Non-maximum suppression within each class."""
    found = found.rows(np.argsort(-found.scores, kind="stable"))
    boxes, left, kept = found.boxes, np.arange(len(found.scores)), list[int]()
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    while len(left) and len(kept) < _MOST_BOXES:
        kept.append(best := left[0])
        left = left[1:]
        ends = np.minimum(boxes[left, 2:], boxes[best, 2:])
        shared = (ends - np.maximum(boxes[left, :2], boxes[best, :2])).clip(0).prod(1)
        is_apart = shared <= _OVERLAP * (areas[left] + areas[best] - shared)
        left = left[is_apart | (found.classes[left] != found.classes[best])]
    return found.rows(kept)
