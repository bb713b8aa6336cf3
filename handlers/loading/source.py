"""The files that make up a model, and how an archive records them."""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from ..backends.formats import files_of, is_exported
from ..core.settings import SECTION as SETTINGS_SECTION
from ..core.settings import Settings
from ..errors import ModelError
from ..host.files import files_in
from .imports import local_modules
from .preprocessor import preprocessor_of

MANIFEST = "MAR-INF/MANIFEST.json"
CONFIG = "model-config.yaml"
TASK_FILE = "model-task.json"
"""It is in an archive whose model makes no pictures."""
NAMED_MODELS = "named-models"
"""An archive's folder for the known models that its script loads by name."""
SECTION = "pixserveFiles"
"""The key of model-config.yaml that holds what the manifest has no place for."""
SECTION_VERSION = 2
"""The first had no `version`."""

OWN_ARCHIVE = "PIXSERVE_OWN_ARCHIVE"
"""Names a forked worker's archive, since the copy of this package that it runs lies elsewhere."""

NO_EFFECT_ON_RESULTS = (
    *("runtime", "device", "threads", "tune_seconds", "memory_mb", "workers", "batch_size"),
    *("batch_delay_ms", "max_queue", "stall_seconds", "max_bytes", "max_pixels"),
    *("max_output_pixels", "max_reply_bytes", "face_detector"),
    *("max_video_bytes", "max_frames", "max_clip_seconds", "tiles", "idle_seconds"),
)
_FOR_EVERY_FORMAT = ("device", "threads", "memory_mb", "max_pixels", "max_output_pixels", "tiles")
STEP_INHERITS = ("runtime", "precision", "tune_seconds", *_FOR_EVERY_FORMAT)
"""The settings of a chain that hold for each step that does not have its own."""


@dataclass(frozen=True)
class Code:
    """A user's Python file and, if they named it, the class to use from it."""

    path: Path
    name: str | None = None

    @classmethod
    def parse(cls, text: str | Path) -> Code:
        """Reads `FILE.py` or `FILE.py:Name`."""
        match = re.fullmatch(r"(.+):([^\W\d]\w*)", str(text))
        return cls(Path(match[1]), match[2]) if match else cls(Path(text))

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)


@dataclass(frozen=True)
class Source:
    weights: Path
    model_file: Code | None = None
    handler: Code | None = None
    script: Path | None = None
    """With a script, `weights` is any file or folder."""
    warm_up: Path | None = None
    """A request that the script must answer."""
    extra_files: tuple[Path, ...] = ()
    """Files and folders that the user's code reads."""
    face_detector: Path | None = None
    steps: tuple[Step, ...] = ()
    """With steps, it is a chain, and `weights` is the chain's file."""
    is_first_version: bool = False
    """Such an archive records none of the guesses that it was built with, and keeps them."""
    gave_no_pictures: bool = False
    """When its archive was built. Its callers expect tensors, even if they could be a map."""
    function: Code | None = None
    """A chain's step may be one. `weights` is then its file."""

    def fingerprint(self, settings: Settings) -> str:
        """Changes with these files, with pixserve, and with the settings that shape a result.

        It needs no loaded model, so it is the same on every machine and engine.
        """
        defaults = {name: getattr(Settings, name) for name in NO_EFFECT_ON_RESULTS}
        code = [self.model_file, self.handler, self.script and Code(self.script), self.function]
        is_a_network = not (self.script or self.steps or self.function)
        files = files_of(self.weights) if is_a_network else files_in(self.weights)
        files += preprocessor_of(self.weights)
        files += [self.face_detector] if self.face_detector else []
        steps = [step.fingerprint() for step in self.steps]
        users = {path for each in code if each for path in local_modules(each.path.resolve())}
        users |= {path.resolve() for extra in self.extra_files for path in files_in(extra)}
        ours = Path(__file__).parents[1]
        files += [*sorted(users), *sorted(ours.rglob("*.py")), *sorted(ours.rglob("*.[ch]"))]
        shaping = replace(settings, **defaults)
        names = [each and each.name for each in code]
        return digest((shaping, names, steps, self.is_first_version), files)

    @classmethod
    def in_archive(
        cls, folder: Path, manifest: Mapping[str, Any], config: Mapping[str, Any]
    ) -> Source:
        model, ours = manifest.get("model", {}), config.get(SECTION) or {}
        if not model.get("serializedFile"):
            raise ModelError(
                "The archive names no weights. Pack it again with `--serialized-file WEIGHTS`."
            )
        model_file = ours.get("model_file") or model.get("modelFile")
        handler, settings = ours.get("handler"), Settings.from_stored(config.get(SETTINGS_SECTION))
        detector = folder / ours.get("face_detector", settings.face_detector)
        return cls(
            folder / model["serializedFile"],
            Code.parse(folder / model_file) if model_file else None,
            Code.parse(folder / handler) if handler else None,
            folder / ours["script"] if "script" in ours else None,
            folder / ours["warm_up"] if "warm_up" in ours else None,
            face_detector=detector if detector.is_file() else None,
            steps=tuple(Step.in_archive(folder, entry) for entry in ours.get("steps", ())),
            is_first_version=SECTION in config and "version" not in ours,
            gave_no_pictures=(folder / TASK_FILE).is_file(),
            function=Code.parse(folder / ours["function"]) if "function" in ours else None,
        )


@dataclass(frozen=True)
class Step:
    """One model of a chain."""

    name: str
    source: Source
    settings: Settings
    wires: Mapping[str, str]
    """Where inputs come from, as the chain's file says under `from`."""
    params: Mapping[str, Any]
    """Defaults for inputs, and options. A picture or a tensor is a `Path`."""

    def settings_within(self, chain: Settings) -> list[Settings]:
        """The best first. Only opening an exported file shows which runtimes suit it."""

        def inheriting(*names: str) -> Settings:
            unset = [n for n in names if getattr(self.settings, n) == getattr(Settings, n)]
            return replace(self.settings, **{name: getattr(chain, name) for name in unset})

        if self.settings.task not in {"auto", "pictures", "interpolate", "tensors"}:
            return [inheriting(*_FOR_EVERY_FORMAT)]
        if not (is_exported(self.source.weights) or self.source.weights.is_dir()):
            return [inheriting(*STEP_INHERITS)]
        wishes = ("runtime", "precision"), ("precision",), ()
        options = [inheriting(*_FOR_EVERY_FORMAT, *names) for names in wishes]
        return [each for index, each in enumerate(options) if each not in options[:index]]

    def fingerprint(self) -> str:
        files = [value for value in self.params.values() if isinstance(value, Path)]
        params = {name: not isinstance(v, Path) and v for name, v in self.params.items()}
        return digest((self.source.fingerprint(self.settings), self.wires, params), files)

    @classmethod
    def in_archive(cls, archive: Path, entry: Mapping[str, Any]) -> Step:
        """Each step's folder is laid out as an archive is."""
        folder = archive / entry["folder"]
        config = yaml.safe_load((folder / CONFIG).read_bytes())
        source = Source.in_archive(folder, json.loads((folder / MANIFEST).read_bytes()), config)
        files = {name: folder / place for name, place in entry["files"].items()}
        settings = Settings.from_stored(config[SETTINGS_SECTION])
        return cls(entry["name"], source, settings, entry["from"], entry["params"] | files)


def digest(facts: object, files: Iterable[Path]) -> str:
    total = hashlib.sha256(ascii(facts).encode())
    for path in files:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                total.update(chunk)
        total.update(b"\0")
    return total.hexdigest()


FOLDER = "architecture-code"
"""Laid out like site-packages."""


def own_archive() -> Path:
    """The archive that this copy of the package runs for, if it runs for one."""
    return Path(os.environ.get(OWN_ARCHIVE) or Path(__file__).absolute().parents[2])


def carried_with(weights: Path) -> Path | None:
    """Only within an archive: code that merely lies beside a weights file is never run."""
    archive = weights.absolute().parent.parent
    found = (archive / MANIFEST).is_file() and (archive / FOLDER).is_dir()
    return archive / FOLDER if found else None


def make_importable(weights: Path) -> None:
    folder = carried_with(weights)
    if folder and str(folder) not in sys.path:
        # An archive's own handler runs the code that it was tried with. In a user's process,
        # their installed packages must not be shadowed.
        ours = own_archive().resolve() == folder.parent.resolve()
        sys.path.insert(0 if ours else len(sys.path), str(folder))
        importlib.invalidate_caches()
