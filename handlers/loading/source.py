"""The files that make up a model, and how an archive records them."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ModelError

MANIFEST = "MAR-INF/MANIFEST.json"
SECTION = "pixserveFiles"
"""The key of model-config.yaml that holds what the manifest has no place for."""


@dataclass(frozen=True)
class Code:
    """A user's Python file and, if they named it, the class to use from it."""

    path: Path
    name: str | None = None

    @classmethod
    def parse(cls, text: str | Path) -> Code:
        """Reads `FILE.py` or `FILE.py:Name`."""
        match = re.fullmatch(r"(.+):([^\W\d]\w*)", str(text))
        return cls(Path(match[1]), match[2]) if match else cls(Path(text))

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)


@dataclass(frozen=True)
class Source:
    weights: Path
    model_file: Code | None = None
    handler: Code | None = None
    script: Path | None = None
    """With a script, `weights` is any file or folder."""
    warm_up: Path | None = None
    """A request that the script must answer."""

    @classmethod
    def in_archive(
        cls, folder: Path, manifest: Mapping[str, Any], config: Mapping[str, Any]
    ) -> Source:
        model, ours = manifest.get("model", {}), config.get(SECTION) or {}
        if not model.get("serializedFile"):
            raise ModelError(
                "The archive names no weights. Pack it again with `--serialized-file WEIGHTS`."
            )
        model_file = ours.get("model_file") or model.get("modelFile")
        handler = ours.get("handler")
        return cls(
            folder / model["serializedFile"],
            Code.parse(folder / model_file) if model_file else None,
            Code.parse(folder / handler) if handler else None,
            *(folder / ours[key] if key in ours else None for key in ("script", "warm_up")),
        )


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
