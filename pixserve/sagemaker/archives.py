"""The model.tar.gz files of a deploy: built if need be, and checked."""

from __future__ import annotations

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..archiver.build import build_model
from ..archiver.layout import SAMPLE_REQUEST, SERVE_CONFIG, makes_pictures
from ..archiver.model import PathLike
from ..archiver.unpacking import unpack
from ..handlers.errors import ModelError, SettingsError
from ..handlers.loading import source
from .hosting import EndpointOptions

logger = logging.getLogger("pixserve")

SUFFIX = ".tar.gz"


@dataclass(frozen=True)
class Archive:
    name: str
    path: Path
    workers: int
    takes_images: bool
    """And returns them. A script, a classifier or another's handler may do anything."""
    has_requirements: bool
    sample: Path | None = None
    """A request that it must answer: its warm-up, or else one with the inputs that it needs."""


def prepare(
    models: Sequence[PathLike], options: Mapping[str, Any], scratch: Path, hosting: EndpointOptions
) -> list[Archive]:
    options = {key: value for key, value in options.items() if value not in (None, [], {})}
    # Ray's image counts the GPUs itself, and several models share them out among themselves.
    gpus = 0 if hosting.on_ray else hosting.gpu_count if len(models) == 1 else int(hosting.has_gpu)
    archives = [
        _prepare(model, options, Path(tempfile.mkdtemp(dir=scratch)), hosting.engine, gpus)
        for model in models
    ]
    if gpus > archives[0].workers:
        logger.warning(
            "%s has %d GPUs, and %s uses only %d. Add `--set workers=%d` to use them all.",
            *(hosting.instance_type, gpus, archives[0].name, archives[0].workers, gpus),
        )
    names = [archive.name for archive in archives]
    if len(set(names)) < len(names):
        raise SettingsError(
            f"Two models have the same name ({', '.join(names)}). Rename one's file."
        )
    for archive in archives:
        if archive.has_requirements and len(archives) > 1:
            raise SettingsError(
                f"{archive.name} needs packages, which AWS's image does not install on an endpoint "
                "with several models. They are those of its requirements.txt, or the runtime of "
                "an exported model or of `region=faces`. Deploy it on its own."
            )
    return archives


def check(archive: Archive, hosting: EndpointOptions, sample: PathLike | None) -> None:
    from ..checking import checker

    logger.info("Checking %s, which runs its code here...", archive.name)
    report = checker.check(
        archive.path,
        endpoint=hosting.kind,
        workers=archive.workers,
        memory_mb=hosting.memory_mb,
        gpu=hosting.has_gpu,
        sample=sample,
    )
    if not report.ok:
        raise ModelError(
            f"{archive.name} would fail on SageMaker, so nothing was deployed. If it needs what "
            f"only the instance has, such as a GPU, add `--skip-check`.\n{report}"
        )
    logger.info("%s", report)


def _prepare(
    model: PathLike, options: Mapping[str, Any], folder: Path, engine: str, gpus: int
) -> Archive:
    given = Path(model).expanduser()
    packed = given.name.endswith(SUFFIX) and given.is_file()
    path, contents = given, folder / "contents"
    if as_it_is := packed and not options:
        contents.mkdir()
        unpack(path, contents)
    if not as_it_is or (engine == "ray" and not (contents / SERVE_CONFIG).is_file()):
        logger.info("Building %s...", os.fspath(model))
        path = build_model(model, folder / f"model{SUFFIX}", engine == "ray", options, gpus)
        shutil.rmtree(contents, ignore_errors=True)
        contents.mkdir()
        unpack(path, contents)
    manifest, config = _read(contents / source.MANIFEST, "model"), _read(contents / source.CONFIG)
    has_requirements = (contents / "code/requirements.txt").is_file()
    pictures = makes_pictures(contents)
    code = config.get(source.SECTION)
    sample = _sample_in(contents, code if isinstance(code, dict) else {})
    sample = sample and sample.rename(folder / f"sample{sample.suffix}")
    shutil.rmtree(contents)

    name = given.name.removesuffix(SUFFIX)
    if not packed or name == "model":  # which is what nearly every archive is called
        name = str(manifest.get("modelName", name))
    workers = config.get("minWorkers")
    takes_images = pictures and isinstance(code, dict) and "script" not in code
    return Archive(
        name,
        path,
        workers if isinstance(workers, int) else 1,
        takes_images,
        has_requirements,
        sample,
    )


def _sample_in(contents: Path, code: Mapping[str, Any]) -> Path | None:
    path = (contents / str(code.get("warm_up", SAMPLE_REQUEST))).resolve()
    return path if path.is_relative_to(contents.resolve()) and path.is_file() else None


def _read(path: Path, section: str | None = None) -> dict[str, Any]:
    """Another's archive may have anything there. Reporting that is the check's job."""
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        parsed = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
        return dict(parsed[section] if section else parsed)
    return {}
