"""Finds the model in a known name, a weights file, a folder or an archive."""

from __future__ import annotations

import json
import os
import re
import tempfile
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..handlers.backends.formats import SAVED_MODEL, WEIGHT_SUFFIXES, files_of, is_exported
from ..handlers.backends.repository import config_of, is_repository
from ..handlers.core import settings as stored
from ..handlers.core.settings import Settings
from ..handlers.core.values import nearest
from ..handlers.errors import ModelError
from ..handlers.loading import source as files
from ..handlers.loading.source import MANIFEST, Code, Source
from . import catalogue, remote
from .config_file import beside, read_settings, read_yaml
from .unpacking import unpack

USER_FILES = "user-files"
"""An archive's folder for the user's code and extra files."""
ARCHIVE_SUFFIXES = (".mar", ".tar.gz", ".tgz")
CHAIN_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: Source
    settings: Settings
    requirements: Path | None = None


@dataclass(frozen=True)
class ForeignArchive:
    """An archive that pixserve did not build. Its handler is its own, so it is served as it is."""

    name: str
    folder: Path
    requirements: Path | None = None


def find(
    text: str, scratch: Path, for_script: bool, for_class: bool = False, trusts_code: bool = False
) -> ModelSpec | ForeignArchive:
    """With `for_script`, any file or folder will do: the script knows how to read it."""
    path = Path(text).expanduser()
    # A folder of results may well have been given the model's name.
    if text in catalogue.NAMES and not path.is_file():
        return ModelSpec(text, Source(catalogue.weights_of(text)), Settings())
    if remote.is_remote(text):
        path = remote.fetch(text)
    if not text or not os.path.exists(path):  # noqa: PTH110, whose `exists` raises on a long name
        beside = [p.name for p in path.parent.glob("*") if p.suffix in {*WEIGHT_SUFFIXES, ".mar"}]
        raise ModelError(
            f"There is no file or known model {text!r}. "
            f"{nearest(path.name, [*catalogue.NAMES, *beside[:20]])}"
        )
    path = path.absolute()
    path = path.parent if path.name == SAVED_MODEL else path
    name = _name_from(
        path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
    )
    # Each repository of the Hub has this file, and so has each copy that git or `hf` makes of one.
    is_a_copy = (path / ".gitattributes").is_file() and not for_script and is_repository(path)
    if path.is_dir() and (remote.is_remote(text) or is_a_copy) and not trusts_code:
        return _without_its_code(path, name, for_script, for_class)
    if not path.is_dir() and _is_archive(path):
        archive, path = path, Path(tempfile.mkdtemp(dir=scratch))
        unpack(archive, path)
    if (path / MANIFEST).is_file():
        return _in_archive(path)
    if for_script or (path.suffix.lower() in CHAIN_SUFFIXES and path.is_file()):
        return ModelSpec(name, Source(path), Settings())
    if path.is_dir():
        return _in_folder(path, name, for_class)
    return ModelSpec(name, Source(_checked(path)), Settings())


def model_beside(file: Path, model: str) -> str | Path:
    """A MODEL that a file names. A URL or a known name stays text, and a path is from that file."""
    is_named = model in catalogue.NAMES and not beside(file, model).is_file()
    return model if is_named or remote.is_remote(model) else beside(file, model)


def _checked(path: Path) -> Path:
    """The model that a file is, or is a part of."""
    if path.suffix == ".bin" and path.with_suffix(".xml").is_file():
        path = path.with_suffix(".xml")
    files_of(path)
    return path


def _is_archive(path: Path) -> bool:
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        if MANIFEST in archive.namelist():
            return True
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def _in_archive(folder: Path) -> ModelSpec | ForeignArchive:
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
    extra_files = (folder / USER_FILES,) if (folder / USER_FILES).is_dir() else ()
    return ModelSpec(
        _name_from(str(name)),
        replace(Source.in_archive(folder, manifest, config), extra_files=extra_files),
        Settings.from_stored(config.get(stored.SECTION)),
        _requirements_in(folder),
    )


def _without_its_code(folder: Path, name: str, for_script: bool, for_class: bool) -> ModelSpec:
    """Someone else's folder. It cannot vouch for itself in a model-config.yaml either."""
    if for_script or (is_repository(folder) and not for_class):
        return ModelSpec(name, Source(folder), Settings())
    for code in (MANIFEST, "code/inference.py", *["model.py"] * (not for_class)):
        if (folder / code).is_file():
            raise ModelError(
                f"{name} brings code of its own ({code}). Read it in {folder}, and add "
                "`--set trust_remote_code=true` to run it."
            )
    return _in_folder(folder, name, for_class)


def _in_folder(folder: Path, name: str, for_class: bool) -> ModelSpec:
    if (folder / "data.pkl").is_file():
        raise ModelError(f"{name} is a checkpoint that has been unzipped. Give the original file.")
    config, script = folder / "model-config.yaml", folder / "code/inference.py"
    settings = Settings().updated(read_settings(config) if config.is_file() else {})
    if script.is_file():
        source = Source(folder, script=script.resolve(), extra_files=(script.resolve().parent,))
        return ModelSpec(name, source, settings, _requirements_in(folder))
    if not settings.labels and (folder / "labels.txt").is_file():
        settings = replace(settings, labels=str(folder / "labels.txt"))
    model_file = folder / "model.py"
    is_published = not for_class and is_repository(folder)
    if is_published and (not model_file.is_file() or "auto_map" in config_of(folder)):
        return ModelSpec(name, Source(folder), settings)
    visible = sorted(path for path in folder.iterdir() if path.name[0] != ".")
    weights = [
        path for path in visible if path.is_file() and path.suffix.lower() in WEIGHT_SUFFIXES
    ]
    weights = [p for p in weights if p.suffix != ".xml" or is_exported(p)]
    weights = [p for p in weights if p.suffix != ".bin" or p.with_suffix(".xml") not in weights]
    if (not weights or (folder / SAVED_MODEL).is_file()) and (found := _saved_model_in(folder)):
        return ModelSpec(name, Source(found), settings)
    if len(weights) != 1:
        listed = ", ".join(path.name + "/" * path.is_dir() for path in (weights or visible)[:5])
        raise ModelError(
            f"{name} must hold one weights file at its top, and holds {listed or 'nothing'}. "
            "Give the file itself."
        )
    source = Source(
        _checked(weights[0]), Code(model_file.resolve()) if model_file.is_file() else None
    )
    return ModelSpec(name, source, settings)


def _saved_model_in(folder: Path) -> Path | None:
    """At the top, or the highest version of TF Serving's layout, such as export/Servo/3."""
    found = [file.parent for depth in range(4) for file in folder.glob("*/" * depth + SAVED_MODEL)]
    if len({path.parent if path.name.isdecimal() else path for path in found}) > 1:
        places = ", ".join(sorted(path.relative_to(folder).as_posix() for path in found)[:5])
        raise ModelError(f"There are several SavedModels ({places}). Give the folder of one.")
    return max(found, key=lambda path: int(path.name) if path.name.isdecimal() else 0, default=None)


def _requirements_in(folder: Path) -> Path | None:
    places = (folder / "code/requirements.txt", folder / "requirements.txt")
    return next((path for path in places if path.is_file()), None)


def _name_from(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.-")[:100] or "model"
