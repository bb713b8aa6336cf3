"""`pixserve.Client`: calls a running server, on either engine. It never imports torch."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from ..handlers.blobs import sniff
from ..handlers.errors import BadRequest, NotFound, PixserveError, UnsupportedMedia
from ..handlers.host.files import write_atomically
from ..handlers.images.encode import MEDIA_TYPES
from ..handlers.wire.dialects.datatypes import BY_OPEN_INFERENCE_NAME, DATATYPES
from . import jobs
from .jobs import Job
from .payloads import (
    ImageLike,
    as_body,
    as_image,
    as_json,
    image_options,
    media_type,
    one_frame,
    with_keywords,
)
from .transport import Transport

_READERS = {"predictions": "classify", "objects": "detect", "embedding": "embed"}
_NUMBER_TYPES = {t.name: names.open_inference for t, names in DATATYPES.items() if t.kind != "O"}


@dataclass(frozen=True)
class Prediction:
    label: str
    index: int
    score: float


@dataclass(frozen=True)
class Detection:
    label: str
    score: float
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in the upright photo's pixels."""


class Client:
    """One model of one server. Any number of threads may share it.

    `model` may be left out if the server has only one. `timeout` bounds each request with its
    retries, which go on for `retry_seconds` after the first 429, 502, 503 or failed connection.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8080",
        model: str | None = None,
        token: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 600,
        retry_seconds: float = 30,
    ) -> None:
        self._transport = Transport(url, token, ca_file, timeout, retry_seconds)
        self.url, self.model = self._transport.url, model

    def __repr__(self) -> str:
        return f"Client({self.url!r}, {self.model!r})"

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the kept connections. A later call opens a new one."""
        self._transport.close()

    def predict(
        self,
        image: ImageLike,
        *,
        format: str | None = None,
        quality: int | None = None,
        max_side: int | None = None,
        **inputs: Any,
    ) -> Image.Image:
        """Takes a PIL image, an array, or a file as a path, bytes or an open file.

        `format` and `quality` say how the reply travels. `max_side` shrinks the input. Other
        keywords are the model's further inputs, as in `mask="mask.png"`, or other options.
        """
        options = image_options({"format": format, "quality": quality, "max_side": max_side})
        numbers = {"X-Pixserve-Quality": options.quality, "X-Pixserve-Max-Side": options.max_side}
        headers = {name: str(value) for name, value in numbers.items() if value}
        # With JSON allowed, a classifier gives its answer, and the error below can name the fix.
        headers["Accept"] = f"{MEDIA_TYPES[options.format]}, application/json;q=0.1"
        image = one_frame(image, format, inputs)
        reply = self._send_image(with_keywords(image, inputs) if inputs else image, headers)
        for key, method in _READERS.items():
            if reply.startswith(f'{{"{key}"'.encode()):
                raise UnsupportedMedia(f"The model gives {key}, not an image. Use `{method}`.")
        return as_image(reply)

    __call__ = predict

    def generate(self, seed: int | None = None, **inputs: Any) -> Image.Image:
        """A picture from a model that draws from noise. The keywords are those of `predict`."""
        body = as_json({"seed": seed, **inputs})
        return as_image(self._post(body, {"Content-Type": "application/json"}))

    def classify(self, image: ImageLike, *, frames: str | None = None) -> list[Prediction]:
        """A classifier's predictions, best first. A file of several frames needs frames="first"."""
        with self._answer(image, frames, "predictions") as found:
            return [Prediction(each["label"], each["index"], each["score"]) for each in found]

    def detect(self, image: ImageLike, *, frames: str | None = None) -> list[Detection]:
        """A detector's objects, best first."""
        with self._answer(image, frames, "objects") as found:
            return [Detection(each["label"], each["score"], tuple(each["box"])) for each in found]

    def embed(self, image: ImageLike, *, frames: str | None = None) -> NDArray[np.float32]:
        with self._answer(image, frames, "embedding") as found:
            return np.array(found, np.float32)

    def infer(self, arrays: ArrayLike | Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """A tensor model's outputs by name. A model's only input needs no name."""
        path = f"/v2/models/{quote(self.model or self._only_model(), safe='')}"
        if not isinstance(arrays, Mapping):
            arrays = {self._only_input(path): arrays}
        body = json.dumps({"inputs": [_tensor(*named) for named in arrays.items()]}).encode()
        reply = self._transport.request(f"{path}/infer", body, {"Content-Type": "application/json"})
        with _expecting("a list of tensors", reply, "Use `invoke`, which returns its bytes."):
            return {tensor["name"]: _array(tensor) for tensor in json.loads(reply)["outputs"]}

    def invoke(
        self, body: bytes, *, content_type: str = "application/octet-stream", accept: str = "*/*"
    ) -> bytes:
        """Bytes in and out, for a script's own payloads or a reply's exact file."""
        return self._post(body, {"Content-Type": content_type, "Accept": accept})

    def submit(self, file: ImageLike, *, idempotency_key: str | None = None, **inputs: Any) -> Job:
        """Starts a job for an image, an animation or a video, and returns without waiting.

        The keywords are those of `predict`, and the options for clips. A file that is
        given by its path is never held in memory. A second call with the same `idempotency_key`
        returns the same job.
        """
        return jobs.submit(self._transport, self._path, file, inputs, idempotency_key)

    def job(self, job: Job | str) -> Job:
        """A job as it is now. Here and below, its id will do in its place."""
        return jobs.ask(self._transport, "GET", job)

    def wait(
        self,
        job: Job | str,
        progress: Callable[[float], object] | bool = False,
        timeout: float | None = None,
    ) -> Job:
        """Returns the job once it has succeeded. It raises a failed job's error, or `Cancelled`.

        `progress` is called with a number from 0 to 1, and True shows a bar. Waiting outlasts a
        restart of the server that takes less than `retry_seconds`.
        """
        return jobs.wait(self._transport, job, progress, timeout)

    def cancel(self, job: Job | str) -> Job:
        """Stops a job. One that has already ended is left as it is."""
        return jobs.ask(self._transport, "POST", job, "/cancel")

    def delete(self, job: Job | str) -> None:
        """Removes a job and its result from the server, and first cancels it if need be."""
        self.cancel(job)
        with suppress(NotFound):
            jobs.ask(self._transport, "DELETE", job)

    @overload
    def result(self, job: Job | str) -> bytes: ...
    @overload
    def result(self, job: Job | str, path: str | os.PathLike[str]) -> Path: ...
    def result(self, job: Job | str, path: str | os.PathLike[str] | None = None) -> bytes | Path:
        """Waits for a job, and returns its result's bytes or writes them to `path`.

        A download that breaks off goes on from where it was. `path` is written whole or not at all.
        """
        self.wait(job)
        if path is None:
            return b"".join(jobs.download(self._transport, job))
        with write_atomically(path := Path(path).expanduser()) as file:
            file.writelines(jobs.download(self._transport, job))
        return path

    def ping(self) -> bool:
        """Whether every model is ready now. It neither retries nor raises."""
        try:
            self._transport.request("/ping", retry=False)
        except PixserveError:
            return False
        return True

    def models(self) -> list[str]:
        reply = self._transport.request("/ui/models")
        with _expecting("a list of models", reply, "Check that the URL is a pixserve server's."):
            return [model["name"] for model in json.loads(reply)["models"]]

    @contextmanager
    def _answer(self, image: ImageLike, frames: str | None, key: str) -> Iterator[Any]:
        headers = {"X-Pixserve-Frames": frames} if frames else {}
        reply = self._send_image(image, {"Accept": "application/json", **headers})
        others = [use for k, use in _READERS.items() if reply.startswith(f'{{"{k}"'.encode())]
        fix = f"Use `{others[0]}`." if others and others != [_READERS[key]] else ""
        with _expecting(f"a list of {key}", reply, fix or "For an image, use `predict`."):
            yield json.loads(reply)[key]

    def _send_image(self, image: ImageLike, headers: Mapping[str, str]) -> bytes:
        body = as_body(image)
        return self._post(body, {"Content-Type": media_type(body), **headers})

    @property
    def _path(self) -> str:
        return f"/predictions/{quote(self.model, safe='')}" if self.model else "/invocations"

    def _post(self, body: bytes, headers: Mapping[str, str]) -> bytes:
        return self._transport.request(self._path, body, headers)

    def _only_model(self) -> str:
        names = self.models()
        if len(names) != 1:
            raise BadRequest(f"The server has the models {', '.join(names)}. Give one as `model`.")
        return names[0]

    def _only_input(self, path: str) -> str:
        reply = self._transport.request(path)
        with _expecting("a model's metadata", reply, "Give a dict of arrays by name."):
            names = [tensor["name"] for tensor in json.loads(reply)["inputs"]]
        if len(names) != 1:
            raise BadRequest(f"The model takes {', '.join(names)}. Give a dict of arrays by name.")
        return names[0]


@contextmanager
def _expecting(what: str, reply: bytes, fix: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError):
        found = sniff.describe(reply[:4096])
        raise UnsupportedMedia(f"The reply is {found}, not {what}. {fix}") from None


def _tensor(name: str, values: ArrayLike) -> dict[str, object]:
    try:
        array = np.asarray(values)
        data = array.ravel().tolist()
        is_text = array.dtype.kind in "OU" and all(isinstance(value, str) for value in data)
        datatype = "BYTES" if is_text else _NUMBER_TYPES[array.dtype.name]
    except (ValueError, KeyError):
        raise BadRequest(
            f"The input {name!r} must be a rectangular array of booleans, real numbers or text."
        ) from None
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": data}


def _array(tensor: Mapping[str, Any]) -> NDArray[Any]:
    dtype = BY_OPEN_INFERENCE_NAME[tensor["datatype"]]
    return np.array(tensor["data"], dtype).reshape(tensor["shape"])
