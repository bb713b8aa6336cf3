"""The preprocessor_config.json that Hugging Face keeps beside a model's weights."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.conventions import Conventions
from ..core.settings import Settings
from ..errors import ModelError, SettingsError

NAME = "preprocessor_config.json"
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def preprocessor_of(weights: Path) -> list[Path]:
    """The file, if there is one. The Hub keeps exports one folder further down."""
    if weights.is_dir():
        return []
    folders = weights.absolute().parents[: 2 if weights.parent.name == "onnx" else 1]
    return [folder / NAME for folder in folders if (folder / NAME).is_file()][:1]


def read_preprocessor(weights: Path) -> Conventions:
    for file in preprocessor_of(weights):
        try:
            said = json.loads(file.read_bytes())
            channels = "bgr" if said.get("do_flip_channel_order") else None
            # What it leaves out is up to a class's defaults, and EfficientNet has further steps.
            is_whole = said.get("do_normalize") is False or {"image_mean", "image_std"} <= set(said)
            if not is_whole or said.get("rescale_offset") or said.get("include_top"):
                return Conventions(channels)
            factor = said.get("rescale_factor", 1 / 255) if said.get("do_rescale", True) else 1
            normalises = said.get("do_normalize", True)
            pair = (said["image_mean"], said["image_std"]) if normalises else (0, 1)
            with np.errstate(all="raise"):
                mean, std = (np.array(each, float).reshape(-1) / factor for each in pair)
            if not ({len(mean), len(std)} <= {1, 3} and np.isfinite(mean).all() and std.min() > 0):
                raise ValueError("image_mean or image_std is not one or three usable numbers")
            return Conventions(channels, tuple(mean.tolist()), tuple(std.tolist()))
        except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
            raise ModelError(
                f"{NAME} beside {weights.name} does not say how to scale a photo ({error!r}). "
                "Correct it, or remove it."
            ) from None
    return Conventions()


def read_fitting(weights: Path) -> Settings:
    """How it has a classifier's photo cropped and resized, as the settings would say it."""
    for file in preprocessor_of(weights):
        try:
            said = json.loads(file.read_bytes())
            side, crop = _side(said, "size", "shortest_edge"), _side(said, "crop_size", "height")
            # ConvNeXt's processor stretches a photo to any larger size.
            share = said.get("crop_pct") if side and side < 384 else None
            if said.get("do_center_crop") and side and crop:
                share = min(1, crop / side)
            chosen = {"crop_pct": share, "interpolation": _FILTERS.get(said.get("resample"))}
            return Settings().updated(chosen)
        except (ValueError, TypeError, AttributeError, SettingsError) as error:
            raise ModelError(
                f"{NAME} beside {weights.name} does not say how to crop a photo ({error!r}). "
                "Correct it, or remove it."
            ) from None
    return Settings()


def _side(said: dict[str, Any], size: str, side: str) -> int | None:
    """Older files have a bare number."""
    return said[size].get(side) if isinstance(said.get(size), dict) else said.get(size)
