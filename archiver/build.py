"""Writes a model's archive, once it has answered a sample image."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..handlers.backends.formats import is_exported, weights_format
from ..handlers.backends.repository import is_repository
from ..handlers.core import endpoint
from ..handlers.core.settings import OVERRIDES, Settings
from ..handlers.errors import FileError, ModelError
from ..handlers.host.machine import describe_exit
from ..handlers.loading.source import Source
from ..handlers.wire.inputs import sample_request
from ..handlers.worker.startup import explain_deaths
from . import dry_run
from .finding import ModelSpec
from .layout import ENTRY, SAMPLE_REQUEST, add_ray_files, lay_out, note_task
from .model import PathLike, resolve_ours, sorted_out
from .packing import is_for_sagemaker, pack
from .requirements import TRANSLATION, with_requirements, with_runtimes

logger = logging.getLogger("pixserve")


def build_model(
    model: PathLike, output: Path, for_ray: bool, options: Mapping[str, Any], gpus: int = 0
) -> Path:
    """Builds what a user calls MODEL. `options` are the keywords of the Python API.

    With `gpus`, the archive says how to use them all, for a server that cannot work that out.
    """
    with tempfile.TemporaryDirectory(prefix="pixserve-") as scratch:
        found = resolve_ours(model, Path(scratch), **sorted_out(dict(options)))
        if gpus:
            found = replace(found, settings=found.settings.for_gpus(gpus))
        build_archive(found, output, Path(scratch), for_ray)
    return output


def build_archive(
    model: ModelSpec, output: Path, scratch: Path, for_ray: bool = False
) -> dict[str, Any]:
    """Returns what the dry run found out about the model."""
    for_sagemaker = is_for_sagemaker(output)
    if for_ray and not for_sagemaker:
        raise FileError(
            f"AWS's Ray Serve image takes a .tar.gz, unlike {output.name!r}. For `pixserve serve "
            "--engine ray`, any archive will do: leave out `--engine` here."
        )
    facts = _dry_run(model, scratch / "dry run")
    source, settings = _with_ranges(model.source, model.settings, facts)
    model = replace(model, source=source, settings=settings)
    if for_sagemaker and (runtimes := list(_runtimes_of(source, facts))):
        model = replace(model, requirements=with_runtimes(model, runtimes, scratch))
    lay_out(model, scratch / "final", for_sagemaker)
    inputs, draws = facts["further_inputs"], facts.get("task") == "generate"
    if draws or any(each["x-required"] for each in inputs.values()):
        (scratch / "final" / SAMPLE_REQUEST).write_bytes(sample_request(inputs, draws))
    note_task(scratch / "final", facts.get("task", "pictures"))
    if for_ray:
        add_ray_files(scratch / "final", model.name)
    pack(scratch / "final", output)
    return facts


def _with_ranges(source: Source, settings: Settings, facts: Any) -> tuple[Source, Settings]:
    """The value ranges are stored, so that a server never has to guess them again."""
    steps = []
    for step in source.steps:
        inner, own = _with_ranges(step.source, step.settings, facts["steps"][step.name])
        steps.append(replace(step, source=inner, settings=own))
    task = facts["task"] if facts.get("task") == "objects" else settings.task
    return replace(source, steps=tuple(steps)), replace(
        settings, range=facts.get("range"), task=task
    )


def _runtimes_of(source: Source, facts: Any) -> Iterator[tuple[str, str]]:
    """The runtime and the format of each model in it that torch alone cannot run."""
    if _is_exported(source):
        yield facts.get("engine", facts["runtime"]), weights_format(source.weights)
        if "engine" in facts and facts["precision"] != "exported":
            yield TRANSLATION, weights_format(source.weights)
    if not source.script and is_repository(source.weights):
        yield "transformers", "repository"
    if source.face_detector:
        yield "onnxruntime", "onnx"
    for step in source.steps:
        yield from _runtimes_of(step.source, facts["steps"][step.name])


def _is_exported(source: Source) -> bool:
    return not source.script and is_exported(source.weights)


def _dry_run(model: ModelSpec, folder: Path) -> dict[str, Any]:
    # The runtime is chosen where the model is served, which may have a GPU that this machine lacks.
    settings = model.settings
    automatic = settings.runtime == "auto" and settings.precision != "int8"
    if _is_exported(model.source):
        settings = replace(settings, device="auto")
    elif automatic or settings.runtime == "cudagraph" or settings.device not in {"auto", "cpu"}:
        settings = replace(settings, runtime="torch", precision="fp32", device="auto")
    lay_out(replace(model, settings=settings), folder)
    report = folder.with_suffix(".json")
    foreign = {OVERRIDES, endpoint.VARIABLE, *endpoint.SET_WHEN_SERVING}
    environment = {key: value for key, value in os.environ.items() if key not in foreign}
    child = subprocess.run(
        [sys.executable, dry_run.__file__, folder, model.name, ENTRY, report],
        cwd=folder,
        env=with_requirements(environment, [model.requirements]),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    logger.debug("%s", child.stdout)
    if not report.exists():
        last_words = "".join(child.stdout.strip().splitlines()[-1:])
        cause = explain_deaths(
            [path.read_text().partition("\n")[2] for path in folder.glob(".*.loading")]
        )
        raise ModelError(
            f"The model {model.name} took its process down with {describe_exit(child.returncode)}. "
            f"{cause or f'Its last output: {last_words!r}. Use --verbose for the rest.'}"
        )
    facts: dict[str, Any] = json.loads(report.read_text())
    if "error" in facts:
        raise ModelError(facts["error"])
    for warning in facts["warnings"]:
        logger.warning("%s", warning)
    return facts
