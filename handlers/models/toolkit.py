"""What SageMaker's toolkit does for the hooks that a script leaves out, without pickle."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core import torchscript
from ..core.values import quoted
from ..errors import ModelError, NotAcceptable, UnsupportedMedia

NPY, JSON, CSV = "application/x-npy", "application/json", "text/csv"


def model_fn(model_dir: str) -> Any:
    files = [path for path in Path(model_dir).iterdir() if path.suffix in {".pt", ".pth"}]
    if len(files) != 1:
        raise ModelError("Without `model_fn`, the model must be one TorchScript file. Add one.")
    return torchscript.load(files[0], _device())


def input_fn(body: bytes | str, content_type: str) -> torch.Tensor:
    kind = media_type(content_type)
    if kind == NPY and isinstance(body, bytes):
        return torch.from_numpy(np.load(io.BytesIO(body), allow_pickle=False)).to(_device())
    if kind not in {JSON, CSV}:
        raise UnsupportedMedia(
            f"The script has no `input_fn`, so it cannot read {quoted(content_type)}. "
            f"Send {NPY}, {JSON} or {CSV}."
        )
    text = body if isinstance(body, str) else body.decode("utf-8-sig")
    numbers = json.loads(text) if kind == JSON else np.loadtxt(io.StringIO(text), delimiter=",")
    return torch.tensor(np.asarray(numbers, np.float32), device=_device())


def predict_fn(data: Any, model: Any) -> Any:
    with torch.no_grad():
        return model.to(_device()).eval()(data.to(_device()))


def output_fn(result: Any, accept: str) -> tuple[bytes, str]:
    for kind in map(media_type, accept.split(",")):
        if kind in {JSON, "*/*"}:
            return json.dumps(result, default=_plain).encode(), JSON
        file = io.BytesIO()
        if kind == NPY:
            np.save(file, _array(result), allow_pickle=False)
            return file.getvalue(), NPY
        if kind == CSV:
            np.savetxt(file, np.atleast_1d(_array(result)), fmt="%s", delimiter=",")
            return file.getvalue(), CSV
    raise NotAcceptable(
        f"The result cannot be sent as {quoted(accept)}. Accept {JSON}, {NPY} or {CSV}."
    )


def media_type(header: str) -> str:
    return header.partition(";")[0].strip().lower()


def _array(result: Any) -> Any:
    return np.asarray(result.detach().cpu() if isinstance(result, torch.Tensor) else result)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return value.tolist()


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
