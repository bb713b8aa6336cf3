"""Sorts the Python API's keywords into files and settings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from .archiver.model import PathLike
from .model_flags import FILE_OPTIONS

_NOT_SETTINGS = ("name", *FILE_OPTIONS)


def sorted_out(options: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in options.items() if key not in _NOT_SETTINGS}
    others = {key: options[key] for key in _NOT_SETTINGS if options.get(key) is not None}
    if "extra_files" in others:
        others["extra_files"] = listed(others["extra_files"])
    return {**others, "settings": settings}


def listed(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)
