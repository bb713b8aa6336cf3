"""A user's script as a model. It takes a payload, and gives a payload or a picture."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..blobs import sniff
from ..core.failures import explain
from ..core.limits import Limits
from ..core.model import Call, Control, Field, Kind, Payload, Signature, Values
from ..core.settings import Settings
from ..core.steps import Steps
from ..errors import (
    BadRequest,
    ModelError,
    PixserveError,
    SettingsError,
)
from ..images.picture import Picture
from ..images.reading import ImageLike, as_picture
from ..loading.source import Source
from ..loading.user_code import import_file
from ..samples import PORTRAIT
from . import toolkit
from .base import BatchedModel
from .files import call_for, content_type_of, result_of
from .script_request import ScriptRequest, answering

logger = logging.getLogger("pixserve")

_WHATEVER_THE_INPUT = (NameError, ImportError)
"""Errors that no payload can be blamed for."""


def _idle_settings(settings: Settings) -> list[str]:
    names = ["task", "range", "output_range", "align_corners", "model_args", "input_size"]
    names += ["labels", "top_k", "mean", "std", "tune_seconds", "memory_mb", "max_side"]
    names += ["max_output_pixels", "inputs", "output", "region", "face_detector"]
    # A dry run asks for torch in fp32, which is what most scripts use anyway.
    names += ["runtime"] * (settings.runtime != "torch") + ["precision"] * (
        settings.precision != "fp32"
    )
    return settings.without_effect(names, "a script loads and runs its own model")


class ScriptModel(BatchedModel):
    _stages = ("decode", "script", "encode")
    signature = Signature((Field("payload", Kind.PAYLOAD),), (Field("payload", Kind.PAYLOAD),))
    warm_up_reply: str | None = None
    """`pictures`, or else the content type with which it answered its warm-up request."""

    def __init__(
        self, source: Source, settings: Settings, gpu_id: int | None, threads: int, context: Any
    ) -> None:
        """Makes the script's folder the working folder, where it opens its extra files."""
        assert source.script
        super().__init__(source, settings)
        self._name, self._context, self.threads = source.script.name, context, threads
        self._understood, self._warnings = False, _idle_settings(settings)
        # `max_bytes` bounds its requests. Given a path in Python, it reads a file of any size.
        self.limits = Limits(replace(settings, max_bytes=sys.maxsize), self.limits.traits)
        for warning in self._warnings:
            logger.warning("%s", warning)
        torch.set_num_threads(threads)
        if gpu_id is not None and torch.cuda.is_available():
            torch.cuda.set_device(gpu_id)  # what a script's plain "cuda" then means
        os.chdir(source.script.parent)
        self._import(source.script, source.weights)

    def __call__(self, image: ImageLike, frames: str | None = None) -> Image.Image:
        call = call_for(self, image)
        if frames != "first" and ScriptRequest(call.inputs["payload"].body).clip():
            raise BadRequest(
                "The file has several frames or pages, and only one fits here. "
                "Give frames=first to use the first alone."
            )
        result = result_of(self, self.outcome(call))
        assert isinstance(result, Picture)
        return result.to_pil()

    def warm_up(self) -> None:
        """A script that refuses our sample photo may just want other input, so that only warns."""
        sample = self.source.warm_up or PORTRAIT
        content = sample.read_bytes()
        try:
            headers = {"content-type": content_type_of(content, sample.name)}
            self.warm_up_reply = _kind_of(self._respond(Payload(content, headers)))
        except (Exception, SystemExit) as error:
            if self.source.warm_up or self._understood or isinstance(error, _WHATEVER_THE_INPUT):
                raise ModelError(f"It failed on its warm-up request: {explain(error)}.") from error
            self._warnings.append(
                f"The script loaded, but has answered no request: it refused a sample image "
                f"({explain(error)}). Give a request that it takes with `--warm-up FILE`."
            )
            logger.warning("%s", self._warnings[-1])

    def describe(self) -> dict[str, Any]:
        return {"script": self._name, "warnings": self._warnings}

    def benchmark(self, side: int) -> dict[str, Any]:
        raise SettingsError("A script runs its own way, so there are no runtimes to compare.")

    def _before(self, call: Call, control: Control) -> Payload:
        return call.inputs["payload"]

    def _compute(self, payloads: list[Payload], control: Control) -> Steps[list[Payload | Picture]]:
        yield from ()  # a script cannot be put aside
        (payload,) = payloads
        with control.computing():
            return [self._respond(payload)]

    def _after(self, call: Call, result: Payload | Picture, control: Control) -> Values:
        return {"payload": result}

    def _import(self, path: Path, model: Path) -> None:
        self._script = script = vars(import_file(path))
        self._hooks = hooks = _Hooks(script, self._context, is_aws=False)
        has_pair = callable(script.get("load_model")) and callable(script.get("predict"))
        self._plain = has_pair and "model_fn" not in hooks.own
        if not (self._plain or hooks.own):
            raise ModelError(
                f"{path.name} has no hooks. Define `load_model(path)` and `predict(model, "
                "payload)`, or SageMaker's `model_fn`, `input_fn`, `predict_fn` and `output_fn`."
            )
        if hooks.clash:
            raise ModelError(
                f"{path.name} defines transform_fn and {hooks.clash}. Keep only one kind."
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

    def _respond(self, given: Payload) -> Payload | Picture:
        with answering(given.body, given.headers, self.settings.max_pixels) as request:
            reply = self._reply(given.body, given.headers)
            request.check(reply.body if isinstance(reply, Payload) else reply)
        return reply

    def _reply(self, payload: bytes, headers: Mapping[str, str]) -> Payload | Picture:
        content_type, accept = headers.get("content-type", ""), headers.get("accept", "")
        if self._plain:
            return self._as_output(self._script["predict"](self._model, payload), None, accept)
        data = self._read(payload, content_type)
        result = self._hooks.answer(self._model, data, content_type, accept)
        if isinstance(result, tuple):
            return self._as_output(result[0], result[1], accept)
        return self._as_output(result, None if accept == "*/*" else accept, accept)

    def _load(self, model: Path) -> Any:
        folder = str(model if model.is_dir() else model.parent)
        if not self._plain:
            return self._hooks.load(folder)
        try:
            return self._script["load_model"](folder)
        except Exception as error:
            # Scripts differ on whether `path` is the model's folder or its file.
            if model.is_dir() or "is a directory" not in str(error).lower():
                raise
        return self._script["load_model"](str(model))

    def _read(self, payload: bytes, content_type: str) -> Any:
        try:
            data = self._hooks.read(payload, content_type)
        except (PixserveError, MemoryError, *_WHATEVER_THE_INPUT):
            raise
        except Exception as error:
            raise BadRequest(
                f"{self._name} cannot read this request: {explain(error)}. "
                "Check the body and its Content-Type."
            ) from error
        self._understood = not isinstance(data, bytes | bytearray | str | None)
        return data

    def _as_output(self, result: Any, kind: str | None, accept: str) -> Payload | Picture:
        """`kind` is the content type that the script gave its result, if it gave one."""
        if isinstance(result, Image.Image | Picture):
            return as_picture(result)
        if not isinstance(result, bytes | bytearray | str):
            result, kind = self._hooks.default_output_fn(result, accept or "*/*")
        if isinstance(result, str):
            guess = toolkit.JSON if result[:1] in {"{", "["} else "text/plain; charset=utf-8"
            result, kind = result.encode("utf-8", "replace"), kind or guess
        kind = kind or content_type_of(bytes(result[:4096]))
        return Payload(bytes(result), {"content-type": kind})


class _Hooks(toolkit.Hooks):
    def default_output_fn(self, prediction: Any, accept: str) -> tuple[Any, str]:
        """A picture is left for the worker to encode."""
        is_picture = isinstance(prediction, Image.Image | Picture)
        return (prediction, "") if is_picture else super().default_output_fn(prediction, accept)


def _kind_of(reply: Payload | Picture) -> str:
    if isinstance(reply, Picture) or sniff.image_format(reply.body[:4096]) not in {None, "npy"}:
        return "pictures"
    return reply.headers["content-type"].partition(";")[0]
