"""Turns what a user calls MODEL, and their flags, into files and settings."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..handlers import settings as stored
from ..handlers.errors import ModelError, SettingsError
from ..handlers.loading import source as files
from ..handlers.loading.formats import weights_format
from ..handlers.loading.source import Code, Source
from ..handlers.settings import Settings
from ..handlers.values import nearest, quoted
from . import catalogue, mar
from .config_file import read_settings, read_yaml

PathLike = str | os.PathLike[str]

USER_FILES = "user-files"
"""An archive's folder for the user's code and extra files."""

_WEIGHT_SUFFIXES = {".pt", ".pth", ".safetensors", ".pt2", ".ckpt", ".bin"}
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"


@dataclass(frozen=True)
class Model:
    name: str
    source: Source
    settings: Settings
    extra_files: tuple[Path, ...] = ()


@dataclass(frozen=True)
class ForeignArchive:
    """An archive that pixserve did not build. Its handler is its own, so it is served as it is."""

    name: str
    folder: Path


def resolve(
    model: PathLike,
    scratch: Path,
    *,
    name: str | None = None,
    model_file: PathLike | None = None,
    handler: PathLike | None = None,
    extra_files: Sequence[PathLike] = (),
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model | ForeignArchive:
    """An archive is unpacked into `scratch`. `settings` outrank `config`, and both an archive's."""
    changes = [read_settings(_existing(config)) if config else {}, settings or {}]
    Settings().updated(changes[1])  # a typo is reported before anything is downloaded
    if name is not None and not re.fullmatch(_NAME, name):
        raise SettingsError(
            f"The name {quoted(name)} cannot be part of a URL. Use letters, digits, '_', '-' and "
            "'.', and start with a letter or digit."
        )
    found = _find(os.fspath(model), scratch)
    if isinstance(found, ForeignArchive):
        if model_file or handler or extra_files or any(changes):
            raise SettingsError(
                f"{model} was not built by pixserve, so its files and settings cannot be changed. "
                "Give its weights file instead."
            )
        return replace(found, name=name or found.name)
    source = Source(
        found.source.weights,
        _code(model_file) or found.source.model_file,
        _code(handler) or found.source.handler,
    )
    extras = (*found.extra_files, *map(_existing, extra_files))
    return Model(
        name or found.name, source, found.settings.updated(changes[0]).updated(changes[1]), extras
    )


def resolve_ours(model: PathLike, scratch: Path, **options: Any) -> Model:
    found = resolve(model, scratch, **options)
    if isinstance(found, ForeignArchive):
        raise ModelError(
            f"{model} was not built by pixserve and brings its own handler, so it can only be "
            "served. Use `pixserve serve`, or give its weights file."
        )
    return found


def _find(text: str, scratch: Path) -> Model | ForeignArchive:
    path = Path(text).expanduser()
    # A folder of results may well have been given the model's name.
    if text in catalogue.NAMES and not path.is_file():
        return Model(text, Source(catalogue.weights_of(text)), Settings())
    if "://" in text:
        raise ModelError(f"{quoted(text)} is a URL. Download the file, and give its path.")
    if not text or not path.exists():
        beside = [p.name for p in path.parent.glob("*") if p.suffix in {*_WEIGHT_SUFFIXES, ".mar"}]
        raise ModelError(
            f"There is no file or known model {text!r}. "
            f"{nearest(path.name, [*catalogue.NAMES, *beside[:20]])}"
        )
    path = path.absolute()
    if path.is_dir():
        return _in_archive(path) if (path / mar.MANIFEST).is_file() else _in_folder(path)
    if path.suffix.lower() == ".mar" or mar.is_mar(path):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        mar.unpack(path, folder)
        return _in_archive(folder)
    weights_format(path)
    return Model(_name_from(path.stem), Source(path), Settings())


def _in_archive(folder: Path) -> Model | ForeignArchive:
    try:
        manifest = json.loads((folder / mar.MANIFEST).read_bytes())
        name, config_name = manifest["model"]["modelName"], manifest["model"].get("configFile")
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"The archive's {mar.MANIFEST} is damaged ({error!r}). Build the archive again."
        ) from None
    config = read_yaml(folder / config_name) if config_name else None
    if not isinstance(config, dict) or files.SECTION not in config:
        return ForeignArchive(_name_from(str(name)), folder)
    settings = Settings.from_stored(config.get(stored.SECTION))
    extras = (folder / USER_FILES,) if (folder / USER_FILES).is_dir() else ()
    return Model(_name_from(name), Source.in_archive(folder, manifest, config), settings, extras)


def _in_folder(folder: Path) -> Model:
    if (folder / "data.pkl").is_file():
        raise ModelError(
            f"{folder.name} is a checkpoint that has been unzipped. Give the original file."
        )
    visible = (path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    weights = sorted(path for path in visible if path.suffix.lower() in _WEIGHT_SUFFIXES)
    if len(weights) != 1:
        listed = ", ".join(path.name for path in weights[:5]) or "none"
        raise ModelError(
            f"A model's folder must hold one weights file, and {folder} holds {listed}. "
            "Give the file itself."
        )
    weights_format(weights[0])
    model_file, config = folder / "model.py", folder / "model-config.yaml"
    source = Source(weights[0], Code(model_file.resolve()) if model_file.is_file() else None)
    settings = Settings().updated(read_settings(config) if config.is_file() else {})
    return Model(_name_from(folder.resolve().name), source, settings)


def _code(text: PathLike | None) -> Code | None:
    if text is None:
        return None
    code = Code.parse(os.fspath(text))
    return Code(_existing(code.path), code.name)


def _existing(text: PathLike) -> Path:
    path = Path(text).expanduser()
    if not path.exists():
        raise SettingsError(f"There is no file {os.fspath(text)!r}. Check the path.")
    return path.resolve()


def _name_from(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.-")[:100] or "model"
