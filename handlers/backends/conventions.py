"""What a model's file records of its pixels: colour order, scaling and gamma."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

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
_NORMALIZATION_OPTIONS = 1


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
    from ai_edge_litert import schema_py_generated as schema
    from flatbuffers import number_types, table

    def tables(parent: Any, slot: int) -> list[Any]:
        if not (field := parent.Offset(4 + 2 * slot)):
            return []
        places = (parent.Vector(field) + 4 * n for n in range(parent.VectorLen(field)))
        return [table.Table(parent.Bytes, parent.Indirect(place)) for place in places]

    def floats(parent: Any, slot: int) -> tuple[float, ...]:
        field = parent.Offset(4 + 2 * slot)
        return tuple(parent.GetVectorAsNumpy(number_types.Float32Flags, field).tolist())

    model = schema.Model.GetRootAs(file.read_bytes())
    entries = (model.Metadata(n) for n in range(model.MetadataLength()))
    if not (entry := next((e for e in entries if e.Name() == b"TFLITE_METADATA"), None)):
        return Conventions()
    content = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()
    root = table.Table(content, int.from_bytes(content[:4], "little"))
    inputs = [tensor for graph in tables(root, 3)[:1] for tensor in tables(graph, 2)]
    for unit in (unit for tensor in inputs[index : index + 1] for unit in tables(tensor, 4)):
        if unit.GetSlot(4, 0, number_types.Uint8Flags) == _NORMALIZATION_OPTIONS:
            options = table.Table(content, unit.Indirect(unit.Pos + unit.Offset(6)))
            return Conventions("rgb", floats(options, 0), floats(options, 1))
    return Conventions()
