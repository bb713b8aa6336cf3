"""What a script finds in SageMaker's image, and may lack here."""

from __future__ import annotations

import re
import sys
from importlib import import_module, metadata, util
from types import ModuleType
from typing import Any

from ...handlers.models import toolkit
from ...handlers.models.toolkit import CSV, JSON, NPY


class GenericInferenceToolkitError(Exception):
    def __init__(self, status_code: int, message: str = "", phrase: str = "") -> None:
        super().__init__(message or phrase)


def offer_torchscript() -> None:
    """SageMaker's torch has these four functions, which torch 2.16 has made private."""
    if tuple(map(int, re.findall(r"\d+", metadata.version("torch"))[:2])) < (2, 16):
        return  # without importing torch, which counts towards the time to load
    jit = import_module("torch.jit")
    homes = {
        "load": "_serialization",
        "save": "_serialization",
        "script": "_script",
        "trace": "_trace",
    }
    for name, home in homes.items():
        setattr(jit, name, getattr(import_module(f"torch.jit.{home}"), name))


def offer_helpers() -> None:
    """Scripts import these from the toolkit, which only the server has."""
    if util.find_spec("sagemaker_inference"):
        return
    types = {"JSON": JSON, "CSV": CSV, "NPY": NPY, "NPZ": "application/x-npz", "ANY": "*/*"}
    types |= {"OCTET_STREAM": "application/octet-stream"}
    errors = (toolkit.UnsupportedFormatError, GenericInferenceToolkitError)
    modules: dict[str, dict[str, Any]] = {
        "content_types": {**types, "UTF8_TYPES": [JSON, CSV]},
        "decoder": {"decode": toolkit.decode},
        "encoder": {"encode": toolkit.encode, "SUPPORTED_CONTENT_TYPES": {JSON, CSV, NPY}},
        "errors": {error.__name__: error for error in errors},
        "utils": {"parse_accept": lambda accept: accept.replace(" ", "").split(",")},
        "default_inference_handler": {"DefaultInferenceHandler": toolkit.DefaultHooks},
    }
    package = sys.modules["sagemaker_inference"] = ModuleType("sagemaker_inference")
    for name, members in modules.items():
        module = sys.modules[f"{package.__name__}.{name}"] = ModuleType(name)
        vars(module).update(members)
        setattr(package, name, module)
