"""Turns what a user calls MODEL, and their flags, into files and settings."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..handlers.core.settings import Settings
from ..handlers.core.values import quoted
from ..handlers.errors import ModelError, SettingsError
from ..handlers.loading.source import Code, Source
from ..handlers.models.labels import read_labels
from . import catalogue, remote
from .chain_file import check_chain_settings, read_chain
from .config_file import read_settings
from .download import shown
from .finding import CHAIN_SUFFIXES, ForeignArchive, ModelSpec, find

logger = logging.getLogger("pixserve")

PathLike = str | os.PathLike[str]

FILE_OPTIONS = (
    *("model_file", "handler", "script", "warm_up"),
    *("requirements", "extra_files", "config"),
)
_NOT_SETTINGS = ("name", *FILE_OPTIONS)
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"


def resolve(
    model: PathLike | ModelSpec,
    scratch: Path,
    *,
    name: str | None = None,
    model_file: PathLike | None = None,
    handler: PathLike | None = None,
    script: PathLike | None = None,
    warm_up: PathLike | None = None,
    requirements: PathLike | None = None,
    extra_files: Sequence[PathLike] = (),
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> ModelSpec | ForeignArchive:
    """An archive is unpacked into `scratch`. `settings` outrank `config`, and both an archive's."""
    from_file, settings = read_settings(_existing(config)) if config else {}, settings or {}
    Settings().updated(settings)  # a typo is reported before anything is downloaded
    if name is not None:
        check_name(name)
    given: dict[str, Any] = {
        "model_file": model_file and _code(model_file),
        "handler": handler and _code(handler),
        "script": script and _existing(script),
        "warm_up": warm_up and _existing(warm_up),
    }
    given = {key: value for key, value in given.items() if value}

    if isinstance(model, ModelSpec):
        found: ModelSpec | ForeignArchive = model
    else:
        trusts_code = Settings().updated(from_file).updated(settings).trust_remote_code
        found = find(os.fspath(model), scratch, bool(script), bool(model_file), trusts_code)
    if isinstance(found, ModelSpec) and not script and _is_unread_chain(found.source):
        for_step = partial(resolve_ours, scratch=scratch)
        steps, own = read_chain(found.source.weights, {**from_file, **settings}, for_step)
        found = replace(found, source=replace(found.source, steps=steps), settings=own)
    if isinstance(found, ForeignArchive):
        if given or extra_files or from_file or settings.keys() - {"trust_remote_code"}:
            raise SettingsError(
                f"{_shown(model)} was not built by pixserve, "
                "so its files and settings cannot be changed. "
                "Give its weights file instead."
            )
        needs = _existing(requirements) if requirements else None
        return replace(found, name=name or found.name, requirements=needs)
    extras = (_existing(path, may_be_folder=True) for path in extra_files)
    source = replace(found.source, **given, extra_files=(*found.source.extra_files, *extras))
    if source.script and (source.model_file or source.handler):
        raise SettingsError(
            "A script loads its own model. Leave out `--model-file` and `--handler`."
        )
    if source.warm_up and not source.script:
        raise SettingsError("`--warm-up` is for a `--script`. Networks are warmed up with a photo.")
    chosen = found.settings.updated(from_file).updated(settings)
    if isinstance(chosen.labels, str):  # read now, so that they travel in the settings
        chosen = replace(chosen, labels=read_labels(Path(chosen.labels).expanduser()))
    if source.steps:
        check_chain_settings(chosen)
        if given or extra_files:
            raise SettingsError(
                "A chain takes no class, handler, script or extra file of its own. Give a step "
                "its `model_file` and `extra_files` in the chain's file."
            )
    source = replace(source, face_detector=_face_detector(source, chosen))
    chosen = replace(chosen, face_detector=Settings.face_detector)  # an archive carries the file
    return ModelSpec(
        name or found.name,
        source,
        chosen,
        _existing(requirements) if requirements else found.requirements,
    )


def check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name):
        raise SettingsError(
            f"The name {quoted(name)} cannot be part of a URL. Use letters, digits, '_', '-' and "
            "'.', and start with a letter or digit."
        )


def resolve_ours(model: PathLike, scratch: Path, **options: Any) -> ModelSpec:
    found = resolve(model, scratch, **options)
    if isinstance(found, ForeignArchive):
        raise ModelError(
            f"{_shown(model)} was not built by pixserve and brings its own handler, "
            "so it can only be "
            "served. Use `pixserve serve`, or give its weights file."
        )
    return found


def _is_unread_chain(source: Source) -> bool:
    return source.weights.suffix.lower() in CHAIN_SUFFIXES and not (source.steps or source.script)


def _face_detector(source: Source, settings: Settings) -> Path | None:
    is_named = settings.face_detector.lower() == Settings.face_detector
    if settings.region == "faces" and not source.script:
        if is_named:
            return source.face_detector or catalogue.face_detector()
        return _existing(settings.face_detector)
    if not any(step.source.face_detector for step in source.steps):
        for warning in settings.without_effect(["face_detector"], "`region` is not faces"):
            logger.warning("%s", warning)
    return None


def sorted_out(options: dict[str, Any]) -> dict[str, Any]:
    """Sorts the Python API's keywords into the arguments of `resolve`.

    A setting may also come within `settings`, since `output` and `region` are arguments too.
    """
    settings = {key: value for key, value in options.items() if key not in _NOT_SETTINGS}
    settings = {**(settings.pop("settings", None) or {}), **settings}
    others = {key: options[key] for key in _NOT_SETTINGS if options.get(key) is not None}
    if "extra_files" in others:
        others["extra_files"] = listed(others["extra_files"])
    return {**others, "settings": settings}


def listed(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _shown(model: PathLike | ModelSpec) -> str:
    text = model.name if isinstance(model, ModelSpec) else os.fspath(model)
    return shown(text) if remote.is_remote(text) else text


def _code(text: PathLike) -> Code:
    code = Code.parse(os.fspath(text))
    return Code(_existing(code.path), code.name)


def _existing(text: PathLike, may_be_folder: bool = False) -> Path:
    path = Path(text).expanduser()
    if not path.exists() or (path.is_dir() and not may_be_folder):
        raise SettingsError(f"There is no file {os.fspath(text)!r}. Check the path.")
    return path.resolve()
