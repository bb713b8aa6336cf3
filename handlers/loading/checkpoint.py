"""Reads checkpoints as people save them, never running a pickle's code."""

from __future__ import annotations

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError, summarise
from .legacy_checkpoint import MAGIC, read_legacy

_MOST_FOREIGN_CLASSES, _HEAD_BYTES = 200, 32
RESAVE = "Save the weights alone, with `torch.save(model.state_dict(), path)`."


class _Inert:
    """Stands in for any class or function that a pickle names, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _inert() -> type:
    """A class of its own, since a pickle can set a class's attributes."""
    return type("Inert", (_Inert,), {})


def read_checkpoint(path: Path) -> object:
    """Foreign objects, such as the training run's arguments, come back as inert stand-ins."""
    stand_ins: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                with path.open("rb") as file:
                    if MAGIC in file.peek(_HEAD_BYTES)[:_HEAD_BYTES]:
                        return read_legacy(file, _inert)
                    return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            foreign = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not foreign or len(stand_ins) == _MOST_FOREIGN_CLASSES:
                raise ModelError(
                    f"{path.name} holds Python objects that cannot be read without running "
                    f"their code, or is damaged. {RESAVE}"
                ) from error
            name = foreign[1] if "." in foreign[1] else f"builtins.{foreign[1]}"
            stand_ins.append((_inert(), name))
        except Exception as error:
            raise _damaged(path, error) from error


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        from safetensors.torch import load_file
    except ImportError:
        raise ModelError(f"Reading {path.name} needs `pip install safetensors`.") from None
    try:
        return load_file(path)
    except Exception as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"{path.name} is cut off or damaged ({summarise(error, 120)}). Copy or download it again."
    )
