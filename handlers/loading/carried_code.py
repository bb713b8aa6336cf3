"""Finds the packages that an archive carries for its architecture."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

from .source import MANIFEST

FOLDER = "architecture-code"
"""Laid out like site-packages."""


def carried_with(weights: Path) -> Path | None:
    """Only within an archive: code that merely lies beside a weights file is never run."""
    archive = weights.absolute().parent.parent
    found = (archive / MANIFEST).is_file() and (archive / FOLDER).is_dir()
    return archive / FOLDER if found else None


def make_importable(weights: Path) -> None:
    folder = carried_with(weights)
    if folder and str(folder) not in sys.path:
        # An archive's own handler runs the code that it was tried with. In a user's process,
        # their installed packages must not be shadowed.
        ours = Path(__file__).resolve().is_relative_to(folder.parent.resolve())
        sys.path.insert(0 if ours else len(sys.path), str(folder))
        importlib.invalidate_caches()
