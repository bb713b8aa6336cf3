"""A model's folder as transformers or timm saves it, and what its config.json says."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ..errors import ModelError, summarise

CONFIG = "config.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_HEADS = {
    "ImageClassification": ("labels", "AutoModelForImageClassification"),
    "ObjectDetection": ("objects", "AutoModelForObjectDetection"),
    "SemanticSegmentation": ("classes", "AutoModelForSemanticSegmentation"),
    "UniversalSegmentation": ("classes", "AutoModelForUniversalSegmentation"),
    "InstanceSegmentation": ("classes", "AutoModelForInstanceSegmentation"),
    "(Image)?Segmentation": ("classes", "AutoModelForImageSegmentation"),
    "DepthEstimation": ("depth", "AutoModelForDepthEstimation"),
    "Image(SuperResolution|ToImage)": ("pictures", "AutoModelForImageToImage"),
}
"""What follows `For` in a class's name, with its task and the class that loads it."""
HEADLESS = "embedding", "AutoModel"


def is_repository(path: Path) -> bool:
    if not (path / CONFIG).is_file() or not weights_in(path):
        return False
    config = config_of(path)
    return "pretrained_cfg" in config or {"model_type", "architectures"} <= config.keys()


def config_of(folder: Path, **options: Any) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes(), **options)
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(
            f"{CONFIG} in {folder.name} cannot be read ({summarise(error, 120)}). Download it "
            "again, or give the weights file itself."
        ) from None
    return config if isinstance(config, dict) else {}


def weights_in(folder: Path) -> list[Path]:
    """One file or its shards, in the format that transformers prefers."""
    return next((found for each in _WEIGHTS if (found := sorted(folder.glob(each)))), [])


def files_in_repository(folder: Path) -> list[Path]:
    return [*sorted(folder.glob("[!.]*.json")), *sorted(folder.glob("*.py")), *weights_in(folder)]


def architecture_of(config: dict[str, Any]) -> str:
    named = config.get("architectures") or config.get("architecture") or config.get("model_type")
    return str(named[0] if isinstance(named, list) else named)


def head_of(config: dict[str, Any]) -> tuple[str, str]:
    """Its task, which is `labels` for a classifier, and the class of transformers to load it."""
    names = " ".join([architecture_of(config), *config.get("auto_map", ())])
    if "architectures" not in config and config.get("num_classes"):  # timm's own layout
        names = "ForImageClassification"
    return next((head for key, head in _HEADS.items() if re.search(f"For{key}", names)), HEADLESS)
