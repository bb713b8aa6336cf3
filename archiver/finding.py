"""Finds the model in a known name, a weights file, a folder or an archive."""

from __future__ import annotations

import json
import re
import tempfile
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..handlers import settings as stored
from ..handlers.errors import ModelError
from ..handlers.loading import source as files
from ..handlers.loading.formats import WEIGHT_SUFFIXES, weights_format
from ..handlers.loading.source import MANIFEST, Code, Source
from ..handlers.settings import Settings
from ..handlers.values import nearest
from . import catalogue, remote
from .config_file import read_settings, read_yaml
from .unpacking import unpack

USER_FILES = "user-files"
"""An archive's folder for the user's code and extra files."""
ARCHIVE_SUFFIXES = (".mar", ".tar.gz", ".tgz")


@dataclass(frozen=True)
class Model:
    name: str
    source: Source
    settings: Settings
    extra_files: tuple[Path, ...] = ()
    requirements: Path | None = None


@dataclass(frozen=True)
class ForeignArchive:
    """An archive that pixserve did not build. Its handler is its own, so it is served as it is."""

    name: str
    folder: Path


def find(text: str, scratch: Path, for_script: bool) -> Model | ForeignArchive:
    """With `for_script`, any file or folder will do: the script knows how to read it."""
    path = Path(text).expanduser()
    # A folder of results may well have been given the model's name.
    if text in catalogue.NAMES and not path.is_file():
        return Model(text, Source(catalogue.weights_of(text)), Settings())
    if remote.is_remote(text):
        path = remote.fetch(text)
    if not text or not path.exists():
        beside = [p.name for p in path.parent.glob("*") if p.suffix in {*WEIGHT_SUFFIXES, ".mar"}]
        raise ModelError(
            f"There is no file or known model {text!r}. "
            f"{nearest(path.name, [*catalogue.NAMES, *beside[:20]])}"
        )
    path = path.absolute()
    name = _name_from(
        path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
    )
    if not path.is_dir() and _is_archive(path):
        archive, path = path, Path(tempfile.mkdtemp(dir=scratch))
        unpack(archive, path)
    if (path / MANIFEST).is_file():
        return _in_archive(path)
    if for_script:
        return Model(name, Source(path), Settings())
    if path.is_dir():
        return _in_folder(path, name)
    weights_format(path)
    return Model(name, Source(path), Settings())


def _is_archive(path: Path) -> bool:
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        if MANIFEST in archive.namelist():
            return True
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def _in_archive(folder: Path) -> Model | ForeignArchive:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        name, config_name = manifest["model"]["modelName"], manifest["model"].get("configFile")
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"The archive's {MANIFEST} is damaged ({error!r}). Build the archive again."
        ) from None
    config = read_yaml(folder / config_name) if config_name else None
    if not isinstance(config, dict) or files.SECTION not in config:
        return ForeignArchive(_name_from(str(name)), folder)
    return Model(
        _name_from(str(name)),
        Source.in_archive(folder, manifest, config),
        Settings.from_stored(config.get(stored.SECTION)),
        (folder / USER_FILES,) if (folder / USER_FILES).is_dir() else (),
        _requirements_in(folder),
    )


def _in_folder(folder: Path, name: str) -> Model:
    if (folder / "data.pkl").is_file():
        raise ModelError(f"{name} is a checkpoint that has been unzipped. Give the original file.")
    config, script = folder / "model-config.yaml", folder / "code/inference.py"
    settings = Settings().updated(read_settings(config) if config.is_file() else {})
    if script.is_file():
        source = Source(folder, script=script.resolve())
        return Model(name, source, settings, (script.resolve().parent,), _requirements_in(folder))
    visible = sorted(path for path in folder.iterdir() if path.name[0] != ".")
    weights = [
        path for path in visible if path.is_file() and path.suffix.lower() in WEIGHT_SUFFIXES
    ]
    if len(weights) != 1:
        listed = ", ".join(path.name + "/" * path.is_dir() for path in (weights or visible)[:5])
        raise ModelError(
            f"{name} must hold one weights file at its top, and holds {listed or 'nothing'}. "
            "Give the file itself."
        )
    weights_format(weights[0])
    model_file = folder / "model.py"
    source = Source(weights[0], Code(model_file.resolve()) if model_file.is_file() else None)
    return Model(name, source, settings)


def _requirements_in(folder: Path) -> Path | None:
    places = (folder / "code/requirements.txt", folder / "requirements.txt")
    return next((path for path in places if path.is_file()), None)


def _name_from(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.-")[:100] or "model"
