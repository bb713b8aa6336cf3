"""Works out which of an archive's files a wrong path was meant to reach."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath

_WEIGHTS = (".pt", ".pth", ".pt2", ".ckpt", ".onnx", ".tflite", ".safetensors")
_NOT_A_FILE = (
    r"(?:No such file or directory|Not a directory|Is a directory): ['\"]?([^'\"\n]+)",
    r"The provided filename (.+) (?:does not exist|is a directory)",
    r"Load model from (.+?) failed.*File doesn't exist",
)


def is_weights(name: str) -> bool:
    return name.lower().endswith(_WEIGHTS)


def wanted_path(message: str) -> str | None:
    matches = (re.search(pattern, message) for pattern in _NOT_A_FILE)
    return next((match[1].replace("\\\\", "\\") for match in matches if match), None)


def likely_file(wanted: str, files: list[str]) -> str | None:
    """The only file of that name, or else the only weights."""
    name = PureWindowsPath(wanted).name.lower()  # this class splits at either kind of slash
    namesakes = [file for file in files if PureWindowsPath(file).name.lower() == name]
    candidates = namesakes or [file for file in files if is_weights(file) and is_weights(name)]
    return candidates[0] if len(candidates) == 1 else None
