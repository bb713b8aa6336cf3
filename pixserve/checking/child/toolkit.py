"""The rules and default hooks of AWS's sagemaker-pytorch-inference 2.0.25, without needing it."""

from __future__ import annotations

import io
import json
import re
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from types import ModuleType
from typing import Any

JSON, CSV, NPY = "application/json", "text/csv", "application/x-npy"
HOOK_ARGUMENTS = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "transform_fn": ("model", "body", "content_type", "accept"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
}
REPLACED_BY_TRANSFORM = {"input_fn", "predict_fn", "output_fn"}
CONFLICT = "Cannot use transform_fn implementation in conjunction with input_fn, predict_fn"


class UnsupportedFormatError(Exception):
    def __init__(self, content_type: str) -> None:
        super().__init__(f"Content type {content_type} is not supported")


class GenericInferenceToolkitError(Exception):
    def __init__(self, status_code: int, message: str = "", phrase: str = "") -> None:
        super().__init__(message or phrase)


def decode(body: Any, content_type: str) -> Any:
    import numpy as np

    if content_type == NPY:
        return np.load(io.BytesIO(body), allow_pickle=True)
    if content_type == JSON:
        return np.array(json.loads(body))
    if content_type == CSV:
        return np.genfromtxt(io.StringIO(body), dtype=None, delimiter=",")
    raise UnsupportedFormatError(content_type)


def encode(array: Any, content_type: str) -> bytes | str:
    import numpy as np

    file = io.BytesIO()
    if content_type == JSON:
        fallback = json.JSONEncoder().default
        return json.dumps(
            array, default=lambda x: x.tolist() if hasattr(x, "tolist") else fallback(x)
        )
    if content_type == NPY:
        np.save(file, array)
        return file.getvalue()
    if content_type == CSV:
        np.savetxt(file, array, delimiter=",", fmt="%s")
        return file.getvalue().decode()
    raise UnsupportedFormatError(content_type)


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


class DefaultHooks:
    def default_model_fn(self, model_dir: str) -> Any:
        import torch

        found = [path for path in Path(model_dir).iterdir() if path.suffix in {".pt", ".pth"}]
        path = found[0] if len(found) == 1 else Path(model_dir, "model.pt")
        return torch.jit.load(str(path), map_location=_device())

    def default_input_fn(self, body: Any, content_type: str) -> Any:
        array = decode(body, content_type)
        import torch

        tensor = torch.from_numpy(array)
        return (tensor if content_type == NPY else tensor.float()).to(_device())

    def default_predict_fn(self, data: Any, model: Any) -> Any:
        import torch

        with torch.no_grad():
            model, data = model.to(_device()), data.to(_device())
            model.eval()
            return model(data)

    def default_output_fn(self, prediction: Any, accept: str) -> bytes | str:
        if type(prediction).__name__ == "Tensor":
            prediction = prediction.detach().cpu().numpy().tolist()
        return encode(prediction, accept)


def offer_helpers() -> None:
    """Scripts import these from the toolkit, which only the server has."""
    if util.find_spec("sagemaker_inference"):
        return
    types = {"JSON": JSON, "CSV": CSV, "NPY": NPY, "NPZ": "application/x-npz", "ANY": "*/*"}
    types |= {"OCTET_STREAM": "application/octet-stream"}
    errors = (UnsupportedFormatError, GenericInferenceToolkitError)
    modules: dict[str, dict[str, Any]] = {
        "content_types": {**types, "UTF8_TYPES": [JSON, CSV]},
        "decoder": {"decode": decode},
        "encoder": {"encode": encode, "SUPPORTED_CONTENT_TYPES": {JSON, CSV, NPY}},
        "errors": {error.__name__: error for error in errors},
        "utils": {"parse_accept": lambda accept: accept.replace(" ", "").split(",")},
        "default_inference_handler": {"DefaultInferenceHandler": DefaultHooks},
    }
    package = sys.modules["sagemaker_inference"] = ModuleType("sagemaker_inference")
    for name, members in modules.items():
        module = sys.modules[f"{package.__name__}.{name}"] = ModuleType(name)
        vars(module).update(members)
        setattr(package, name, module)


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
