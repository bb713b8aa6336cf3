"""The files that make up a model, and how an archive records them."""

from __future__ import annotations

import hashlib
import importlib
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backends.formats import files_of
from ..core.files import files_in
from ..core.settings import Settings
from ..errors import ModelError
from .imports import local_modules

MANIFEST = "MAR-INF/MANIFEST.json"
SECTION = "pixserveFiles"
"""The key of model-config.yaml that holds what the manifest has no place for."""

_NO_EFFECT_ON_RESULTS = (
    *("runtime", "device", "threads", "tune_seconds", "memory_mb", "workers", "batch_size"),
    *("batch_delay_ms", "max_queue", "stall_seconds", "max_bytes", "max_pixels"),
    *("max_output_pixels", "max_reply_bytes"),
)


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

    def fingerprint(self, settings: Settings) -> str:
        """Changes with these files, with pixserve, and with the settings that shape a result.

        It needs no loaded model, so it is the same on every machine and engine.
        """
        defaults = {name: getattr(Settings, name) for name in _NO_EFFECT_ON_RESULTS}
        code = [self.model_file, self.handler, self.script and Code(self.script)]
        files = files_in(self.weights) if self.script else files_of(self.weights)
        users = {path for each in code if each for path in local_modules(each.path.resolve())}
        users |= {path.resolve() for extra in self.extra_files for path in files_in(extra)}
        ours = Path(__file__).parents[1]
        files += [*sorted(users), *sorted(ours.rglob("*.py")), *sorted(ours.rglob("*.[ch]"))]
        return digest((replace(settings, **defaults), [each and each.name for each in code]), files)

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
        handler = ours.get("handler")
        return cls(
            folder / model["serializedFile"],
            Code.parse(folder / model_file) if model_file else None,
            Code.parse(folder / handler) if handler else None,
            folder / ours["script"] if "script" in ours else None,
            folder / ours["warm_up"] if "warm_up" in ours else None,
        )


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
        ours = Path(__file__).resolve().is_relative_to(folder.parent.resolve())
        sys.path.insert(0 if ours else len(sys.path), str(folder))
        importlib.invalidate_caches()
