"""Copies a model's own files into its archive's folder."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from ..handlers.backends.formats import files_of, weights_format
from ..handlers.host.files import files_in
from ..handlers.loading.preprocessor import preprocessor_of
from .finding import ARCHIVE_SUFFIXES

_WEIGHTS = "model-weights"


def add_as_it_is(path: Path, folder: Path) -> str:
    """For a script, which opens its files by name."""
    if path.is_file():
        copy(path, folder / _WEIGHTS / path.name)
        return f"{_WEIGHTS}/{path.name}"
    (folder / _WEIGHTS).mkdir()
    for file in files_in(path):
        # `pixserve build . -o model.tar.gz` must not pack its own last result.
        if not (file.parent == path and file.name.endswith(ARCHIVE_SUFFIXES)):
            copy(file, folder / _WEIGHTS / file.relative_to(path))
    return _WEIGHTS


def add_weights(path: Path, folder: Path) -> str:
    # Java cannot unpack other characters in a plain C locale.
    name = Path(_WEIGHTS, re.sub(r"[^A-Za-z0-9_.-]", "_", path.name))
    kind = weights_format(path)
    for file in preprocessor_of(path):
        copy(file, folder / _WEIGHTS / file.name)
    if kind in {"saved_model", "repository"}:
        for file in files_of(path):
            copy(file, folder / _WEIGHTS / file.relative_to(path))
        return _WEIGHTS
    if kind != "safetensors":
        copy(path, folder / name)
        for file in files_of(path)[1:]:
            # An IR's weights go by its name, and ONNX records where its data lies.
            place = (
                name.with_suffix(".bin").name
                if kind == "openvino"
                else file.relative_to(path.parent)
            )
            copy(file, folder / _WEIGHTS / place)
        return name.as_posix()
    # Converted, so that serving needs no safetensors package.
    import torch

    from ..handlers.loading.checkpoint import read_safetensors

    name = name.with_suffix(".pt")
    (folder / name).parent.mkdir(exist_ok=True)
    with (folder / name).open("wb") as converted:
        torch.save({key: t.clone() for key, t in sorted(read_safetensors(path).items())}, converted)
    return name.as_posix()


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
