"""What TorchServe's own handlers need. TorchServe installs none of it."""

from __future__ import annotations

import re
from importlib import metadata, util
from pathlib import Path

_VISION = "image_classifier|image_segmenter|object_detector|vision_handler"
_VISION_PACKAGES = ("captum", "torchvision")

SEARCH_FAILED = re.compile(rf"No module named '(ts\.torch_handler\.|({_VISION}|text_classifier)')")
"""TorchServe looks for a handler in the archive, then among its own. One search always fails."""


def missing_packages(folder: Path, handler: str) -> list[str]:
    """Lines for pip, if this archive uses a stock vision handler that cannot be imported here."""
    imports = re.compile(rf"ts\.torch_handler(\.|\s+import\s.*)({_VISION})".encode())
    is_used = re.fullmatch(_VISION, handler) or any(
        imports.search(path.read_bytes()) for path in folder.glob("*.py") if path.is_file()
    )
    missing = [name for name in _VISION_PACKAGES if is_used and not util.find_spec(name)]
    missing = [name for name in missing if not (folder / name).exists()]
    # Left to itself, pip would take the newest torchvision, and another torch for it.
    return missing and [*missing, f"torch=={metadata.version('torch')}"]
