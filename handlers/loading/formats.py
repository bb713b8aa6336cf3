"""Tells a weights file's format from its bytes, whatever its name says."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path
from typing import Literal

from .. import sniff
from ..errors import ModelError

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
    "checkpoint", "safetensors", "torchscript", "pt2", "onnx", "openvino", "tflite", "saved_model"
]
EXPORTED = {
    "onnx": "an ONNX model",
    "openvino": "an OpenVINO IR",
    "tflite": "a TFLite model",
    "saved_model": "a TensorFlow SavedModel",
}
"""The formats that are run by an executor, not by torch."""
SAVED_MODEL = "saved_model.pb"

_KERAS = "Export it from Keras with `model.export(FOLDER)`, and give that folder."


def weights_format(path: Path) -> Format:
    if (path / SAVED_MODEL).is_file():
        return "saved_model"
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
