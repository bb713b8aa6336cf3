"""How AWS's sagemaker-pytorch-inference 2.0.25 calls a script's hooks, and its defaults for them.

Scripts are served with this, and `pixserve check` tries archives with it. torch and numpy are
imported late, because a check counts them towards an archive's time to load.
"""

from __future__ import annotations

import inspect
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.values import quoted
from ..errors import ModelError, NotAcceptable, UnsupportedMedia

NPY, JSON, CSV = "application/x-npy", "application/json", "text/csv"
HOOK_ARGUMENTS = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "transform_fn": ("model", "body", "content_type", "accept"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
}
REPLACED_BY_TRANSFORM = ("input_fn", "predict_fn", "output_fn")
CONFLICT = "Cannot use transform_fn implementation in conjunction with input_fn, predict_fn"


class UnsupportedFormatError(Exception):
    def __init__(self, content_type: str) -> None:
        super().__init__(f"Content type {content_type} is not supported")


def decode(body: Any, content_type: str, is_aws: bool = True) -> Any:
    import numpy as np

    if content_type == NPY:
        return np.load(io.BytesIO(body), allow_pickle=is_aws)
    if content_type not in {JSON, CSV}:
        raise UnsupportedFormatError(content_type)
    text = body if isinstance(body, str) else body.decode("utf-8-sig")
    if content_type == JSON:
        return np.array(json.loads(text))
    if is_aws:  # this makes up a value for an empty cell
        return np.genfromtxt(io.StringIO(text), dtype=None, delimiter=",")
    return np.loadtxt(io.StringIO(text), delimiter=",")


def encode(array: Any, content_type: str, is_aws: bool = True) -> bytes | str:
    import numpy as np

    file = io.BytesIO()
    if content_type == JSON:
        fallback = json.JSONEncoder().default
        return json.dumps(
            array, default=lambda x: x.tolist() if hasattr(x, "tolist") else fallback(x)
        )
    if content_type == NPY:
        np.save(file, array, allow_pickle=is_aws)
        return file.getvalue()
    if content_type == CSV:
        np.savetxt(file, np.atleast_1d(array), delimiter=",", fmt="%s")
        return file.getvalue().decode()
    raise UnsupportedFormatError(content_type)


class DefaultHooks:
    """Exactly AWS's, unless `is_aws` is off.

    Then they use no pickle, keep a result's dtype, allow a charset, and raise our errors.
    """

    is_aws = True

    def default_model_fn(self, model_dir: str) -> Any:
        from ..backends import torchscript

        usual = Path(model_dir, "model.pt")
        found = [path for path in Path(model_dir).iterdir() if path.suffix in {".pt", ".pth"}]
        if len(found) != 1 and usual not in found:
            raise ModelError("Without `model_fn`, the model must be one TorchScript file. Add one.")
        return torchscript.load(usual if usual in found else found[0], _device())

    def default_input_fn(self, body: Any, content_type: str) -> Any:
        kind = self._type_in(content_type)
        if not self.is_aws and kind not in {NPY, JSON, CSV}:
            raise UnsupportedMedia(
                f"The script has no `input_fn`, so it cannot read {quoted(content_type)}. "
                f"Send {NPY}, {JSON} or {CSV}."
            )
        array = decode(body, kind, self.is_aws)
        import torch

        return torch.from_numpy(array if kind == NPY else array.astype("f4")).to(_device())

    def default_predict_fn(self, data: Any, model: Any) -> Any:
        import torch

        with torch.no_grad():
            model = model.to(_device())
            model.eval()
            return model(data.to(_device()))

    def default_output_fn(self, prediction: Any, accept: str) -> tuple[bytes | str, str]:
        for kind in map(self._type_in, accept.replace(" ", "").split(",")):
            if kind in {JSON, NPY, CSV}:
                if hasattr(prediction, "detach"):
                    tensor = prediction.detach().cpu()
                    prediction = tensor.tolist() if self.is_aws or kind == JSON else tensor.numpy()
                return encode(prediction, kind, self.is_aws), kind
        if self.is_aws:
            raise UnsupportedFormatError(accept)
        raise NotAcceptable(
            f"The result cannot be sent as {quoted(accept)}. Accept {JSON}, {NPY} or {CSV}."
        )

    def _type_in(self, header: str) -> str:
        if self.is_aws:
            return header
        return header.partition(";")[0].strip().lower().replace("*/*", JSON)


class Hooks(DefaultHooks):
    """A script's hooks, with the defaults for those that it leaves out."""

    def __init__(self, script: Mapping[str, Any], context: Any, is_aws: bool) -> None:
        self.own = {name: script[name] for name in HOOK_ARGUMENTS if callable(script.get(name))}
        self._context, self.is_aws = context, is_aws
        steps = REPLACED_BY_TRANSFORM if "transform_fn" in self.own else ()
        self.clash = next((name for name in steps if name in self.own), None)
        """A hook that may not stand beside its `transform_fn`."""

    def load(self, folder: str) -> Any:
        if "pre_model_fn" in self.own:
            self.call("pre_model_fn", folder)
        model = self.call("model_fn", folder)
        if "model_warmup_fn" in self.own:
            self.call("model_warmup_fn", folder, model)
        return model

    def read(self, body: bytes | bytearray, content_type: str) -> Any:
        """The first half of a request, whose errors are the caller's."""
        encoding = "utf-8" if self.is_aws else "utf-8-sig"
        data = body.decode(encoding) if content_type in {JSON, CSV} else body
        return data if "transform_fn" in self.own else self.call("input_fn", data, content_type)

    def answer(self, model: Any, data: Any, content_type: str, accept: str) -> Any:
        """The reply's body, or a pair of that and its type."""
        accept = JSON if accept in {"", "*/*"} else accept
        if "transform_fn" in self.own:
            return self.call("transform_fn", model, data, content_type, accept)
        return self.call("output_fn", self.call("predict_fn", data, model), accept)

    def call(self, name: str, *arguments: Any) -> Any:
        hook = self.own.get(name) or getattr(self, f"default_{name}")
        wants_context = len(inspect.signature(hook).parameters) == len(arguments) + 1
        return hook(*arguments, *[self._context] * wants_context)


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
