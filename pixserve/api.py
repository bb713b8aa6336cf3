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
from .ray import is_ray

if TYPE_CHECKING:
    from .files.ledger import Report

_LARGEST_BENCH_SIDE = 2048


def run(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    format: str | None = None,
    quality: int | None = None,
    progress: bool = False,
    engine: str = "local",
    address: str | None = None,
    **options: Any,
) -> Report:
    """Runs files and folders through a model. Files that fail are in the report's `failed`.

    `engine="ray"` spreads them over a local Ray or the cluster at `address`, and takes s3:// too.
    """
    from .files.jobs import plan_jobs
    from .files.runner import run_jobs
    from .files.s3 import SCHEME
    from .ray.files import run_on_ray

    on_s3 = any(os.fspath(path).startswith(SCHEME) for path in [*listed(inputs), output])
    if not is_ray(engine, "local") and (on_s3 or address is not None):
        raise SettingsError("`--address` and s3:// are for Ray. Add `--engine ray`.")
    plan = plan_jobs(listed(inputs), os.fspath(output), format, quality)
    if engine == "local":
        from .handlers.results import check_format
        from .handlers.tensors.model import TensorModel

        loaded = load(model, **options)
        if isinstance(loaded, TensorModel) and plan.journal and not format:
            plan = plan_jobs(listed(inputs), os.fspath(output), "json", quality)
        check_format(plan.options.format, makes_pictures=not isinstance(loaded, TensorModel))
        return run_jobs(loaded, plan, progress)
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = resolve_ours(model, Path(scratch), **sorted_out(options))
        return run_on_ray(found, plan, address, progress)


def build(model: PathLike, output: PathLike, *, engine: str = "torchserve", **options: Any) -> Path:
    """Writes a self-contained archive, once the model has answered a sample image.

    With `engine="ray"`, it is a model.tar.gz that AWS's Ray Serve image can start too.
    """
    for_ray = is_ray(engine, "torchserve")
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = resolve_ours(model, Path(scratch), **sorted_out(options))
        build_archive(found, Path(output), Path(scratch), for_ray)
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
