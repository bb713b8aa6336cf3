"""Turns one file into a call, and its outcome into a result, where there is no request to parse."""

from __future__ import annotations

import mimetypes
import os
from functools import partial
from typing import Any

from ..blobs import sniff
from ..clips.formats import FOR_EVERY_FRAME
from ..core.limits import Limits
from ..core.model import SEED, Call, Kind, Model, Options, Outcome, Payload, Values
from ..errors import BadRequest, InferenceError, NotAcceptable
from ..images import decode
from ..images.encode import Encoding, encode
from ..images.picture import Picture
from ..images.reading import ImageLike, as_picture, check_one_frame, read_file, read_picture
from ..scheduling.work import Work, decoded
from ..wire.dialects.tf_serving import answer
from ..wire.inputs import read_input

_HEAD = 4096


def file_work(
    model: Model,
    content: bytes,
    inputs: Values,
    options: Options,
    is_format_open: bool,
    must_be_still: bool = False,
) -> Work[Picture | Encoding | bytes | dict[str, Any]]:
    """One file of `pixserve run`, for the pipeline."""
    call = yield from decoded(partial(call_for, model, content, inputs, options), model.limits)
    call.is_for_a_file = True
    if (must_be_still or options.format in FOR_EVERY_FRAME) and not model.signature.draws:
        check_one_frame(next(iter(call.inputs.values())), options.frames, "Or give it as a file.")
    try:
        outcome = yield call
    except NotAcceptable as error:
        outcome = error
    return result_of(model, outcome, options, is_format_open)


def call_for(
    model: Model,
    file: ImageLike | int | None,
    inputs: Values | None = None,
    options: Options | None = None,
    limits: Limits | None = None,
) -> Call:
    """Takes a path, a file's bytes, a PIL image or an array. Any thread may call it."""
    signature, options, limits = model.signature, options or Options(), limits or model.limits
    value: object
    if signature.draws:
        seed = {} if file is None else {SEED.name: read_input(SEED, file, limits)}
        return Call(seed | (inputs or {}), options)
    if file is None or isinstance(file, int):
        raise BadRequest("The model needs a photo. Give a path, bytes, an array or a PIL image.")
    if signature.takes(Kind.PICTURE):
        value = read_picture(file, limits, options.max_side, options.metadata == "keep")
        if signature.gives_tensors:
            check_one_frame(value, options.frames)
    elif not signature.takes_files:
        signature.require_clips()
        raise BadRequest(
            f"The model expected {' and '.join(map(str, signature.input_specs))}, but got a "
            "file. Send tensors."
        )
    else:
        value = content = _content(file, limits)
        if signature.takes(Kind.PAYLOAD):
            kind = content_type_of(content)
            value = Payload(content, {"content-type": kind, "accept": "image/png"})
    return Call({signature.inputs[0].name: value, **(inputs or {})}, options)


def result_of(
    model: Model, outcome: Outcome, options: Options | None = None, is_format_open: bool = False
) -> Picture | Encoding | bytes | dict[str, Any]:
    """A picture, or what a server would send as JSON. If the outcome is an error, it is raised.

    A script's own file stays bytes if it is what `options` ask for, or if any format will do.
    """
    if isinstance(outcome, NotAcceptable) and model.signature.gives(Kind.PAYLOAD):
        outcome = {"payload": Payload(b"{}", {})}  # it made numbers or records
    if isinstance(outcome, BaseException):
        raise outcome
    if model.signature.gives_tensors:
        return answer(outcome, model.signature)
    (result,) = outcome.values()
    if isinstance(result, Picture | Encoding):
        return result
    if not (format := sniff.image_format(head := result.body[:_HEAD])):
        raise InferenceError(
            f"What {model.describe()['script']} returned is {sniff.describe(head)}, not an image. "
            "Use `pixserve serve` to get it as it is."
        )
    is_as_asked = options and (format, None) == (options.format, options.quality)
    return result.body if is_format_open or is_as_asked else decode.decode(result.body, _admit_all)


def content_type_of(content: bytes, name: str = "") -> str:
    if known := sniff.image_format(content[:_HEAD]):
        return "application/x-npy" if known == "npy" else f"image/{known}"
    return mimetypes.guess_type(name)[0] or "application/octet-stream"


def _content(file: ImageLike, limits: Limits) -> bytes:
    """For a model that decodes files itself."""
    if isinstance(file, str | os.PathLike):
        return read_file(file, limits)
    return bytes(file) if isinstance(file, bytes | bytearray) else encode(as_picture(file), "png")


def _admit_all(width: int, height: int) -> None:
    """A model's own result needs no limit."""
