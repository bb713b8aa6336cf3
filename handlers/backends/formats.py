"""Tells a model file's format from its bytes, and finds the other files that belong to it."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from ..blobs import sniff
from ..errors import ModelError, summarise
from ..host.files import stamp
from .repository import files_in_repository, is_repository

WEIGHT_SUFFIXES = {
    ".pt",
    ".pth",
    ".safetensors",
    ".pt2",
    ".ckpt",
    ".bin",
    ".onnx",
    ".tflite",
    ".xml",
}
Format = Literal[
    "checkpoint",
    "safetensors",
    "torchscript",
    "pt2",
    "onnx",
    "openvino",
    "tflite",
    "saved_model",
    "repository",
]
EXPORTED = {
    "onnx": "an ONNX model",
    "openvino": "an OpenVINO IR",
    "tflite": "a TFLite model",
    "saved_model": "a TensorFlow SavedModel",
}
"""The formats that a backend opens. Some are then translated for torch."""
SAVED_MODEL = "saved_model.pb"

_KERAS = "Export it from Keras with `model.export(FOLDER)`, and give that folder."


def weights_format(path: Path) -> Format:
    if (path / SAVED_MODEL).is_file():
        return "saved_model"
    if is_repository(path):
        return "repository"
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"PK\x03\x04"):
        return _zip_format(path)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if head.startswith(b"\x80"):
        return "checkpoint"
    # ONNX has no signature: it opens with its version, and then one of its other fields.
    if re.match(rb"\x08[\x03-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]", head):
        return "onnx"
    if re.match(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<net\s", head):
        return "openvino"
    advice = _KERAS if head.startswith(b"\x89HDF") else sniff.advice(head)
    formats = "a state dict, safetensors, TorchScript, .pt2, ONNX, IR, TFLite or a SavedModel"
    raise ModelError(
        f"{path.name} is {sniff.describe(head)}, not a model. {advice or f'Give {formats}.'}"
    )


def is_exported(path: Path) -> bool:
    try:
        return weights_format(path) in EXPORTED
    except ModelError:
        return False


def _zip_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, OSError):
        raise ModelError(
            f"{path.name} is cut off or damaged: its zip index is missing. "
            "Copy or download it again."
        ) from None
    names = {member.rsplit("/", 1)[-1] for member in members}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "data.pkl" in names:
        return "torchscript" if "constants.pkl" in names else "checkpoint"
    if "model.weights.h5" in names:
        raise ModelError(f"{path.name} is a Keras archive. {_KERAS}")
    raise ModelError(
        f"{path.name} is a zip archive of other files, not a model. "
        "Unpack it and give the weights file inside."
    )


def files_of(path: Path) -> list[Path]:
    """The model's own file first, if it is not a folder."""
    if (kind := weights_format(path)) == "repository":
        return files_in_repository(path)
    if kind == "saved_model":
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
    places = _onnx_places(path.absolute(), tuple(stamp(path) or ())) if kind == "onnx" else []
    for place in places:
        if Path(place).is_absolute() or ".." in Path(os.path.normpath(place)).parts:
            raise ModelError(
                f"{path.name} refers to {place!r}, outside its own folder. "
                "Save it again with its data beside it."
            )
    return places


@lru_cache(16)
def _onnx_places(path: Path, version: object) -> list[str]:
    """Parsing a large file takes seconds, so it is done once for each version of the file."""
    import onnx

    try:
        return sorted(set(_external_data(onnx.ModelProto.FromString(path.read_bytes()))))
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
