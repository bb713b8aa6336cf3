"""The files that belong to a model's file, which it finds by their relative paths."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ModelError, summarise
from .formats import weights_format


def files_of(path: Path) -> list[Path]:
    """The model's own file first, if it is not a folder."""
    if weights_format(path) == "saved_model":
        parts = ("saved_model.pb", "fingerprint.pb", "variables/**/*", "assets*/**/*")
        return [file for part in parts for file in sorted(path.glob(part)) if file.is_file()]
    places = places_of(path)
    for place in places:
        if not (path.parent / place).is_file():
            raise ModelError(
                f"{path.name} keeps its weights in {place!r}, which is not beside it. "
                "Copy it there."
            )
    return [path, *(path.parent / place for place in places)]


def places_of(path: Path) -> list[str]:
    """The paths that an IR or ONNX file refers to, relative to its folder."""
    kind = weights_format(path)
    if kind == "openvino" and b'type="Const"' in path.read_bytes():
        return [path.with_suffix(".bin").name]
    places = sorted(set(_external_data(_graph_of(path)))) if kind == "onnx" else []
    for place in places:
        if Path(place).is_absolute() or ".." in Path(os.path.normpath(place)).parts:
            raise ModelError(
                f"{path.name} refers to {place!r}, outside its own folder. "
                "Save it again with its data beside it."
            )
    return places


def _graph_of(path: Path) -> Any:
    import onnx

    try:
        return onnx.ModelProto.FromString(path.read_bytes())
    except Exception as error:
        raise ModelError(
            f"{path.name} is cut off or damaged ({summarise(error, 120)}). "
            "Copy or download it again."
        ) from None


def _external_data(message: Any) -> Iterator[str]:
    """Tensors may lie in subgraphs, functions and attributes, so every message is visited."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _external_data(inner)
