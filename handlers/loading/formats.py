"""Tells a weights file's format from its bytes, whatever its name says."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Literal

from .. import sniff
from ..errors import ModelError

WEIGHT_SUFFIXES = {".pt", ".pth", ".safetensors", ".pt2", ".ckpt", ".bin"}
Format = Literal["checkpoint", "safetensors", "torchscript", "pt2"]


def weights_format(path: Path) -> Format:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if head.startswith(b"PK\x03\x04"):
        return _zip_format(path)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if head.startswith(b"\x80"):
        return "checkpoint"
    other = "a TFLite model" if head[4:8] == b"TFL3" else None
    other = "an ONNX model" if head[:1] == b"\x08" and path.suffix == ".onnx" else other
    advice = sniff.advice(head) or "Give a state dict, safetensors, TorchScript or .pt2 file."
    raise ModelError(
        f"{path.name} is {other or sniff.describe(head)}, not PyTorch weights. {advice}"
    )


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
    raise ModelError(
        f"{path.name} is a zip archive of other files, not PyTorch weights. "
        "Unpack it and give the weights file inside."
    )
