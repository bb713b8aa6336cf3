"""`pixserve.load` for code that runs inside an archive, where pixserve may not be installed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from ..backends.formats import SAVED_MODEL, WEIGHT_SUFFIXES
from ..core.settings import Settings
from ..errors import ModelError
from ..loading.source import NAMED_MODELS, Code, Source, own_archive
from .base import BatchedModel
from .opening import open_model


def load(
    model: str | os.PathLike[str] = "upscale-x2",
    *,
    model_file: str | os.PathLike[str] | None = None,
    settings: dict[str, Any] | None = None,
    **more_settings: Any,
) -> BatchedModel:
    """Takes a model's file, a folder that holds one, or a known name that the script spells out."""
    path = Path(model).expanduser().absolute()
    if not path.is_file() and (named := own_archive() / NAMED_MODELS / f"{model}.pt").is_file():
        path = named
    if not path.exists():
        raise ModelError(
            f"There is no file {os.fspath(model)!r}, and a served script downloads nothing. "
            "Put it into the model's folder, or add it with `--extra-file`."
        )
    code = Code.parse(os.fspath(model_file)) if model_file else None
    if path.is_dir() and not code and (path / "model.py").is_file():
        code = Code(path / "model.py")
    # The worker has taken its share of the cores already.
    chosen = Settings(threads=torch.get_num_threads()).updated((settings or {}) | more_settings)
    detector = Path(chosen.face_detector)
    source = Source(
        only_weights_in(path) if path.is_dir() else path,
        code,
        face_detector=detector.absolute() if detector.is_file() else None,
    )
    return open_model(source, chosen)


def only_weights_in(folder: Path) -> Path:
    if (folder / SAVED_MODEL).is_file():
        return folder
    places = [*folder.glob("[!.]*"), *folder.glob("model-weights/*")]
    weights = [path for path in places if path.suffix in WEIGHT_SUFFIXES and path.is_file()]
    weights = [p for p in weights if p.suffix != ".bin" or p.with_suffix(".xml") not in weights]
    if len(weights) != 1:
        there = ", ".join(sorted(path.name for path in folder.iterdir())[:10]) or "nothing"
        raise ModelError(f"{folder} must hold one weights file, and holds {there}.")
    return weights[0]
