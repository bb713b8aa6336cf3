"""Loads a script, and turns one payload into one reply through it."""

from __future__ import annotations

import inspect
import mimetypes
from pathlib import Path
from typing import Any

from PIL import Image

from ..core import sniff
from ..core.failures import explain
from ..errors import BadRequest, InferenceError, ModelError, NotAcceptable, PixserveError
from ..images import decode
from ..images.picture import Picture
from ..images.reading import as_picture
from ..loading.user_code import import_file
from ..wire.messages import Reply, image_reply
from ..wire.options import request_options
from . import toolkit

_STEPS = ("input_fn", "predict_fn", "output_fn")
_WHATEVER_THE_INPUT = (NameError, ImportError)
"""Errors that no payload can be blamed for."""


class Script:
    def __init__(self, path: Path, model: Path, context: Any) -> None:
        self._name, self._context = path.name, context
        self._hooks = {k: v for k, v in vars(import_file(path)).items() if callable(v)}
        self._plain = {
            "load_model",
            "predict",
        } <= self._hooks.keys() and "model_fn" not in self._hooks
        self._understood = False
        steps = [step for step in _STEPS if step in self._hooks]
        if not (self._plain or steps or {"model_fn", "transform_fn"} & self._hooks.keys()):
            raise ModelError(
                f"{path.name} has no hooks. Define `load_model(path)` and `predict(model, "
                "payload)`, or SageMaker's `model_fn`, `input_fn`, `predict_fn` and `output_fn`."
            )
        if steps and "transform_fn" in self._hooks:
            raise ModelError(
                f"{path.name} defines transform_fn and {steps[0]}. Keep only one kind."
            )
        try:
            self._model = self._load(model)
        except PixserveError:
            raise
        except (Exception, SystemExit) as error:
            folder = model if model.is_dir() else model.parent
            there = sorted(
                p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()
            )
            raise ModelError(
                f"Loading failed: {explain(error)}. "
                f"The model's folder holds {', '.join(there[:10])}."
            ) from error

    def respond(self, payload: bytes, headers: dict[str, str]) -> Reply:
        """`headers` has lower-case names."""
        content_type, accept = headers.get("content-type", ""), headers.get("accept", "")
        if self._plain:
            return _as_reply(self._hooks["predict"](self._model, payload), None, headers)
        accept = toolkit.JSON if accept in {"", "*/*"} else accept
        body = self._read(payload, content_type)
        if "transform_fn" in self._hooks:
            result = self._call("transform_fn", self._model, body, content_type, accept)
        else:
            prediction = self._call("predict_fn", body, self._model)
            if "output_fn" not in self._hooks and isinstance(prediction, Image.Image | Picture):
                return _as_reply(prediction, None, headers)
            result = self._call("output_fn", prediction, accept)
        if isinstance(result, tuple):
            return _as_reply(result[0], result[1], headers)
        return _as_reply(result, accept if accept == headers.get("accept") else None, headers)

    def picture(self, payload: bytes) -> Picture:
        """For callers that have an image file and want one back."""
        headers = {"content-type": content_type_of(payload), "accept": "image/png"}
        try:
            body = self.respond(payload, headers).body
        except NotAcceptable:
            body = b"{}"  # it made numbers or records
        if not sniff.image_format(body[:4096]):
            raise InferenceError(
                f"What {self._name} returned is {sniff.describe(body[:4096])}, not an image. "
                "Use `pixserve serve` to get it as it is."
            )
        return decode.decode(body, lambda width, height: None)

    def warm_up(self, sample: Path, is_its_own: bool) -> str | None:
        """Raises if the script is broken. Returns its refusal if it may just want other input."""
        payload = sample.read_bytes()
        try:
            self.respond(payload, {"content-type": content_type_of(payload, sample.name)})
        except (Exception, SystemExit) as error:
            if is_its_own or self._understood or isinstance(error, _WHATEVER_THE_INPUT):
                raise ModelError(f"It failed on its warm-up request: {explain(error)}.") from error
            return explain(error)
        return None

    def _load(self, model: Path) -> Any:
        folder = str(model if model.is_dir() else model.parent)
        if not self._plain:
            if "pre_model_fn" in self._hooks:
                self._call("pre_model_fn", folder)
            loaded = self._call("model_fn", folder)
            if "model_warmup_fn" in self._hooks:
                self._call("model_warmup_fn", folder, loaded)
            return loaded
        try:
            return self._hooks["load_model"](folder)
        except Exception as error:
            # Scripts differ on whether `path` is the model's folder or its file.
            if model.is_dir() or "is a directory" not in str(error).lower():
                raise
        return self._hooks["load_model"](str(model))

    def _read(self, payload: bytes, content_type: str) -> Any:
        try:
            is_text = content_type in {toolkit.JSON, toolkit.CSV}
            body: Any = payload.decode("utf-8-sig") if is_text else payload
            if "transform_fn" not in self._hooks:
                body = self._call("input_fn", body, content_type)
        except (PixserveError, MemoryError, *_WHATEVER_THE_INPUT):
            raise
        except Exception as error:
            raise BadRequest(
                f"{self._name} cannot read this request: {explain(error)}. "
                "Check the body and its Content-Type."
            ) from error
        self._understood = not isinstance(body, bytes | bytearray | str | None)
        return body

    def _call(self, name: str, *arguments: Any) -> Any:
        hook = self._hooks.get(name) or getattr(toolkit, name)
        wants_context = len(inspect.signature(hook).parameters) == len(arguments) + 1
        return hook(*arguments, *[self._context] * wants_context)


def content_type_of(content: bytes, name: str = "") -> str:
    if known := sniff.image_format(content[:4096]):
        return toolkit.NPY if known.lower() == "npy" else f"image/{known.lower()}"
    return mimetypes.guess_type(name)[0] or "application/octet-stream"


def _as_reply(result: Any, content_type: str | None, headers: dict[str, str]) -> Reply:
    if isinstance(result, Image.Image | Picture):
        return image_reply(as_picture(result), request_options({}, headers), threads=1)
    if isinstance(result, bytes | bytearray):
        return Reply(bytes(result), content_type or content_type_of(bytes(result[:4096])))
    if isinstance(result, str):
        guess = toolkit.JSON if result[:1] in {"{", "["} else "text/plain; charset=utf-8"
        return Reply(result.encode("utf-8", "replace"), content_type or guess)
    return Reply(*toolkit.output_fn(result, headers.get("accept") or "*/*"))
