"""The Python API. It mirrors the command line.

Every function takes MODEL as the command line does, and these keywords: `model_file`, `handler`,
`script`, `warm_up`, `requirements`, `extra_files`, `config`, and any setting,
 as in `load("net.pth", range="0..255")`.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .archiver.build import build_archive
from .archiver.catalogue import DEFAULT_MODEL
from .archiver.model import Model, PathLike, resolve, resolve_ours
from .archiver.requirements import install_missing
from .handlers.errors import SettingsError
from .model_flags import FILE_OPTIONS
from .server.launcher import Server
from .server.ports import ipv4_address

if TYPE_CHECKING:
    from .files.runner import Report
    from .handlers.pipeline import Pipeline
    from .scripted import ScriptedModel

_LARGEST_BENCH_SIDE = 2048
_NOT_SETTINGS = ("name", *FILE_OPTIONS)


def load(model: PathLike = DEFAULT_MODEL, **options: Any) -> Pipeline | ScriptedModel:
    """Loads a model into this process. Call the result with an image to get a PIL image."""
    scratch = Path(tempfile.mkdtemp(prefix="pixserve-"))
    try:
        loaded = _in_this_process(resolve_ours(model, scratch, **_sorted_out(options)))
    except BaseException:
        shutil.rmtree(scratch)
        raise
    # An unpacked archive's code may read its extra files at any time.
    weakref.finalize(loaded, shutil.rmtree, scratch, ignore_errors=True)
    return loaded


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

    plan = plan_jobs(_listed(inputs), os.fspath(output), format, quality)
    return run_jobs(load(model, **options), plan, progress)


def build(model: PathLike, output: PathLike, **options: Any) -> Path:
    """Writes a self-contained archive, once the model has answered a sample image."""
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = resolve_ours(model, Path(scratch), **_sorted_out(options))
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


def serve(
    models: PathLike | Sequence[PathLike] = DEFAULT_MODEL,
    *,
    port: int = 8080,
    host: str = "127.0.0.1",
    no_auth: bool = False,
    **options: Any,
) -> Server:
    """Starts TorchServe in the background, and returns once every model has answered an image."""
    address, models = ipv4_address(host), _listed(models) or [DEFAULT_MODEL]
    if not address.is_loopback and not no_auth:
        raise SettingsError(
            f"On {host}, anyone who can reach this machine could use the server. "
            "If your network or a proxy in front keeps them out, add `--no-auth`."
        )
    if len(models) > 1 and options.get("name"):
        raise SettingsError("`--name` names one model. Several take their files' names.")
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = [resolve(model, Path(scratch), **_sorted_out(options)) for model in models]
        return Server(found, str(address), port)


def _sorted_out(options: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in options.items() if key not in _NOT_SETTINGS}
    others = {key: options[key] for key in _NOT_SETTINGS if options.get(key) is not None}
    if "extra_files" in others:
        others["extra_files"] = _listed(others["extra_files"])
    return {**others, "settings": settings}


def _listed(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _in_this_process(model: Model) -> Pipeline | ScriptedModel:
    from .handlers.pipeline import Pipeline
    from .scripted import ScriptedModel

    if model.requirements and (packages := install_missing(model.requirements)):
        sys.path.insert(0, str(packages))
    if model.source.script:
        return ScriptedModel(model)
    pipeline = Pipeline(model.source, model.settings)
    if model.source.handler:
        _attach_handler(pipeline, model)
    return pipeline


def _attach_handler(pipeline: Pipeline, model: Model) -> None:
    from ts.context import Context

    from .handlers.errors import ModelError, PixserveError
    from .handlers.loading.user_code import explain
    from .handlers.settings import SECTION
    from .handlers.torchserve.custom import create_handler

    config = {SECTION: model.settings.to_stored()}
    folder = str(model.source.weights.parent)
    try:
        handler = create_handler(model.source.handler)
        handler.pipeline, handler.guarding = pipeline, False
        handler.initialize(Context(model.name, folder, {}, 1, None, "", model_yaml_config=config))
    except PixserveError:
        raise
    except Exception as error:
        raise ModelError(f"The handler failed to start: {explain(error)}. Correct it.") from error
