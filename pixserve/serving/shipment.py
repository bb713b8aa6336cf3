"""A model, laid out as an archive for Ray's workers."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from ..archiver.layout import lay_out
from ..archiver.model import ForeignArchive, ModelSpec
from ..archiver.requirements import with_requirements
from ..handlers.core.settings import OVERRIDES, Settings
from ..handlers.errors import ModelError


@dataclass(frozen=True)
class Shipment:
    name: str
    folder: Path
    settings: Settings
    variables: dict[str, str]
    """For its workers' environment."""
    requirements: Path | None


def prepare(model: ModelSpec | ForeignArchive, scratch: Path, for_cluster: bool) -> Shipment:
    if isinstance(model, ForeignArchive):
        raise ModelError(
            f"{model.name} was not built by pixserve, and its handler needs TorchServe. "
            "Leave out `--engine ray`, or give its weights file."
        )
    folder, settings = Path(tempfile.mkdtemp(dir=scratch)), model.settings
    if for_cluster:
        settings = replace(settings, threads=settings.threads or 1)
    # A worker takes its share of its own machine, however many there are elsewhere.
    lay_out(replace(model, settings=replace(settings, workers=None)), folder)
    requirements = folder / "requirements.txt" if model.requirements else None
    variables = {key: os.environ[key] for key in {OVERRIDES} & os.environ.keys()}
    if not for_cluster:
        # Ray fills in the variable, from the driver's environment.
        path = {"PYTHONPATH": f"{folder}{os.pathsep}${{PYTHONPATH}}"}
        variables |= with_requirements(path, [requirements])
    return Shipment(model.name, folder, settings, variables, requirements)
