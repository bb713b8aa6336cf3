"""The Python API. It mirrors the command line.

Every function takes MODEL as the command line does, and these keywords: `model_file`, `handler`,
`script`, `warm_up`, `requirements`, `extra_files`, `config`, and any setting,
as in `load("net.pth", range="0..255")`.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .archiver.build import build_archive
from .archiver.catalogue import DEFAULT_MODEL
from .archiver.model import PathLike, resolve_ours
from .handlers.errors import SettingsError
from .in_process import load
from .keywords import listed, sorted_out

if TYPE_CHECKING:
    from .files.runner import Report

_LARGEST_BENCH_SIDE = 2048


def run(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    format: str | None = None,
    quality: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Report:
    """Runs files and folders through a model. Files that fail are in the report's `failed`."""
    from .files.jobs import plan_jobs
    from .files.runner import run_jobs

    plan = plan_jobs(listed(inputs), os.fspath(output), format, quality)
    return run_jobs(load(model, **options), plan, progress)


def build(model: PathLike, output: PathLike, **options: Any) -> Path:
    """Writes a self-contained archive, once the model has answered a sample image."""
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = resolve_ours(model, Path(scratch), **sorted_out(options))
        build_archive(found, Path(output), Path(scratch))
    return Path(output)


def bench(model: PathLike = DEFAULT_MODEL, *, size: int = 512, **options: Any) -> dict[str, Any]:
    """Times every runtime on a `size`×`size` image, as `pixserve bench --json` prints it."""
    from .runtime_table import measure
    from .scripted import ScriptedModel

    if not 1 <= size <= _LARGEST_BENCH_SIDE:
        raise SettingsError(f"The size is {size}, but must be from 1 to {_LARGEST_BENCH_SIDE}.")
    loaded = load(model, **options)
    if isinstance(loaded, ScriptedModel):
        raise SettingsError("A script runs its own way, so there are no runtimes to compare.")
    return measure(loaded, size)
