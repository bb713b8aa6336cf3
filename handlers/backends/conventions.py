"""What a model's file records of its pixels: colour order, scaling and gamma."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..core.tensors import Array
from ..core.traits import RANGES
from ..core.values import quoted
from ..errors import ModelError

T = TypeVar("T")

_PIXEL_FORMATS = {"Gray8": None, "Rgb8": "rgb", "Bgr8": "bgr", "Rgba8": "rgb", "Bgra8": "bgr"}
_GAMMAS = {"SRGB": False, "Linear": True}
_PIXEL_RANGES = {
    "NominalRange_0_255": RANGES["0..255"],
    "Normalized_0_1": RANGES["0..1"],
    "Normalized_1_1": RANGES["-1..1"],
    "NominalRange_16_235": (16.0, 235.0),
}
_NORMALIZATION_OPTIONS, _BOX_PROPERTIES, _BOUNDARIES, _RATIO = 1, 3, 1, 0


@dataclass(frozen=True)
class Conventions:
    """Of one tensor. None stands for what the file does not say."""

    channels: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """The tensor holds (level - mean) / std, for levels of 0..255 in its own order of colours."""
    is_linear: bool = False
    """Whether the levels are of linear light, and not of sRGB."""

    def spanning(self, low: float, high: float) -> Conventions:
        """A copy in which black is `low` and white is `high`."""
        std = 255 / (high - low)
        return replace(self, mean=(-low * std,), std=(std,))

    @property
    def range(self) -> str | None:
        """The usual range that the scaling amounts to, if there is one."""
        if not (self.mean and self.std):
            return None
        ends = (np.array([[0], [255]]) - self.mean) / self.std
        for label, (low, high) in RANGES.items():
            if np.abs(ends - [[low], [high]]).max() <= (high - low) / 255:  # 128 stands for 127.5
                return label
        return None


def from_onnx(metadata: Mapping[str, str], name: str, file: Path | None) -> Conventions:
    """As ONNX's page on metadata has it. `file` says which tensors are images."""
    said = {key.lower(): value for key, value in metadata.items()}

    def entry(key: str, meanings: Mapping[str, T]) -> T | None:
        if not (value := said.get(key.lower())):
            return None
        for spelling, meaning in meanings.items():
            if spelling.lower() == value.strip().lower():
                return meaning
        raise ModelError(
            f"The model's metadata gives {key} as {quoted(value)}, and ONNX defines only "
            f"{', '.join(meanings)}. Correct or remove that entry."
        )

    channels = entry("Image.BitmapPixelFormat", _PIXEL_FORMATS)
    is_linear = bool(entry("Image.ColorSpaceGamma", _GAMMAS))
    bounds = entry("Image.NominalPixelRange", _PIXEL_RANGES)
    if not (channels or is_linear or bounds) or (file and not _is_described(name, file)):
        return Conventions()
    found = Conventions(channels, is_linear=is_linear)
    return found.spanning(*bounds) if bounds else found


def _is_described(name: str, file: Path) -> bool:
    """The metadata is for the tensors that are denoted as images. Many files denote none."""
    with suppress(ImportError):
        import onnx

        graph = onnx.load(file, "protobuf", load_external_data=False).graph
        images = [v.name for v in (*graph.input, *graph.output) if v.type.denotation == "IMAGE"]
        return name in images or not images
    return True


def from_tflite(file: Path, index: int) -> Conventions:
    """The NormalizationOptions of one input. The slots are those of metadata_schema.fbs."""
    inputs = [tensor for graph in _described_graph(file) for tensor in graph.tables(2)]
    for unit in (unit for tensor in inputs[index : index + 1] for unit in tensor.tables(4)):
        if unit.byte(0) == _NORMALIZATION_OPTIONS and (options := unit.table(1)):
            mean, std = (tuple(options.vector(slot, "<f4").tolist()) for slot in (0, 1))
            return Conventions("rgb", mean, std)
    return Conventions()


def tflite_boxes(file: Path) -> tuple[dict[str, int], list[int]] | None:
    """A detector's outputs by their roles, and where a box has its left, top, right and bottom.

    These are the roles, and the one kind of box, that TFLite's own ObjectDetector reads.
    """
    outputs = [tensor for graph in _described_graph(file) for tensor in graph.tables(3)]
    roles = {each.vector(0, "u1").tobytes().decode("latin-1"): n for n, each in enumerate(outputs)}
    if roles.keys() != {"location", "category", "score", "number of detections"}:
        return None
    content = outputs[roles["location"]].table(3)
    box = content.table(1) if content and content.byte(0) == _BOX_PROPERTIES else None
    if not box or (box.byte(1), box.byte(2)) != (_BOUNDARIES, _RATIO):
        return None
    return roles, box.vector(0, "<u4").tolist() or [0, 1, 2, 3]


def _described_graph(file: Path) -> list[_Table]:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(file.read_bytes())
    entries = (model.Metadata(n) for n in range(model.MetadataLength()))
    if not (entry := next((e for e in entries if e.Name() == b"TFLITE_METADATA"), None)):
        return []
    return _Table(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes(), 0).tables(3)[:1]


class _Table:
    """A flatbuffer's table, read by the numbers of its slots."""

    def __init__(self, content: bytes, pointer: int) -> None:
        from flatbuffers.table import Table

        self._own = Table(content, Table(content, 0).Indirect(pointer))

    def byte(self, slot: int) -> int:
        field = self._field(slot)
        return int(self._own.Bytes[self._own.Pos + field]) if field else 0

    def table(self, slot: int) -> _Table | None:
        field = self._field(slot)
        return _Table(self._own.Bytes, self._own.Pos + field) if field else None

    def tables(self, slot: int) -> list[_Table]:
        start, count = self._span(slot)
        return [_Table(self._own.Bytes, start + 4 * n) for n in range(count)]

    def vector(self, slot: int, dtype: str) -> Array:
        start, count = self._span(slot)
        return np.frombuffer(self._own.Bytes, dtype, count, start)

    def _span(self, slot: int) -> tuple[int, int]:
        field = self._field(slot)
        return (self._own.Vector(field), self._own.VectorLen(field)) if field else (0, 0)

    def _field(self, slot: int) -> int:
        return int(self._own.Offset(4 + 2 * slot))
