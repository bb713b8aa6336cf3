"""A model that is laid out on disk for an engine's workers, and how Ray's are laid out."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from ..archiver.finding import ForeignArchive, ModelSpec
from ..archiver.layout import BUNDLE, lay_out
from ..archiver.requirements import with_requirements
from ..handlers.core.settings import OVERRIDES, Settings
from ..handlers.errors import ModelError, SettingsError
from ..handlers.host.files import files_in
from ..handlers.loading.source import CONFIG, MANIFEST, NO_EFFECT_ON_RESULTS, SECTION, digest

_VERSION_DIGITS = 12
_OF_ENGINE = ("workers", "batch_size", "batch_delay_ms", "max_queue")
"""TorchServe reads these from the model's folder, so no variable can change them."""


@dataclass(frozen=True)
class Shipment:
    name: str
    folder: Path
    settings: Settings
    variables: dict[str, str] = field(default_factory=dict)
    """For its workers' environment, on Ray."""
    requirements: Path | None = None
    versions: tuple[str, ...] = ("1.0",)
    """What /predictions/NAME/VERSION may name."""
    is_ours: bool = True
    """False for an archive that brings a handler of its own."""
    decodes_pictures: bool = False
    """False if the user's code gets the request's bytes, so that our limits may not apply."""
    version: str = ""
    """Names its files and settings, and so is the same on every server."""


@dataclass(frozen=True)
class RayStore:
    folder: Path
    address: str | None
    max_workers: int | None

    def add(self, model: ModelSpec | ForeignArchive) -> Shipment:
        shipment = prepare(model, self.folder, for_cluster=self.address is not None)
        least = shipment.settings.workers or 1
        if self.max_workers is not None and self.max_workers < least:
            raise SettingsError(
                f"`--max-workers` is {self.max_workers}, below the {least} that {model.name} "
                "starts with. Raise it, or lower `--workers`."
            )
        return shipment

    def engine(self, shipments: Sequence[Shipment]) -> tuple[Any, ...]:
        """Returns the engine's class and arguments."""
        return f"{__package__}.ray.engine:RayEngine", self.address, self.max_workers, shipments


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
    settings, decodes = as_served(settings), decodes_pictures(model)
    facts: dict[str, Any] = {"decodes_pictures": decodes, "version": version_of(folder, settings)}
    return Shipment(model.name, folder, settings, variables, requirements, **facts)


def version_of(folder: Path, settings: Settings | None) -> str:
    """`settings` are None for an archive that pixserve did not build, of which all files count."""
    places, facts = [path.relative_to(folder) for path in files_in(folder)], {}
    if settings:
        places = [p for p in places if p.parts[0] != BUNDLE and str(p) not in {MANIFEST, CONFIG}]
        facts = {k: v for k, v in settings.to_stored().items() if k not in NO_EFFECT_ON_RESULTS}
        facts[SECTION] = yaml.safe_load((folder / CONFIG).read_bytes())[SECTION]
    names = [place.as_posix() for place in places]
    return digest((facts, names), (folder / name for name in names))[:_VERSION_DIGITS]


def as_served(settings: Settings) -> Settings:
    """The gateway must hold requests to the limits that the workers will read."""
    return replace(settings.overridden(), **{name: getattr(settings, name) for name in _OF_ENGINE})


def decodes_pictures(model: ModelSpec | ForeignArchive) -> bool:
    return isinstance(model, ModelSpec) and not (model.source.script or model.source.handler)
