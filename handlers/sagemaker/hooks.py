"""SageMaker's four inference hooks, over a `Model`. Import those that you do not write.

The toolkit gives its context to a hook with a spare parameter, so these have none.
"""

from __future__ import annotations

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from ..core.model import Kind
from ..core.settings import Settings
from ..errors import ModelError
from ..images.picture import Picture
from ..images.reading import ImageLike, as_picture
from ..loading.source import MANIFEST, Source
from ..models.base import BatchedModel
from ..models.files import call_for
from ..models.in_archive import only_weights_in
from ..models.opening import open_model
from ..models.script_request import CURRENT, ScriptRequest, decode
from ..wire.exchange import Exchange, ReplyLimit
from ..wire.messages import Request, image_reply
from ..wire.options import request_choices
from . import transformer

__all__ = ["input_fn", "model_fn", "output_fn", "predict_fn"]

transformer.check_its_replies()


def model_fn(model_dir: str) -> BatchedModel:
    """Loads an unpacked pixserve archive, or the folder's one weights file."""
    folder = Path(model_dir)
    config_file = folder / "model-config.yaml"
    config = yaml.safe_load(config_file.read_bytes()) if config_file.is_file() else {}
    if (folder / MANIFEST).is_file():
        source = Source.in_archive(folder, json.loads((folder / MANIFEST).read_bytes()), config)
    else:
        source = Source(only_weights_in(folder))
    # A script that borrows this hook wants the network, not itself.
    model = open_model(replace(source, script=None), Settings.for_worker(config or {}))
    if not model.signature.gives(Kind.PICTURE):
        raise ModelError("These hooks are for pictures. Serve the archive with its own handler.")
    return model


def input_fn(body: bytes | bytearray | str, content_type: str) -> Picture:
    """Any image file, npy, or base64 in JSON. Of several frames, it gives the first."""
    if not (request := CURRENT.get()) or request.headers is None:
        CURRENT.set(request := ScriptRequest(body))
    if (picture := decode(body, keep_depth=True)).frames > 1:
        request.trail = deepcopy(picture), None
    return picture


def predict_fn(image: ImageLike, model: BatchedModel) -> Picture:
    (result,) = model.complete(call_for(model, image)).values()
    if request := CURRENT.get():
        request.borrowed.append("predict_fn")
        is_first = request.trail and not request.trail[1] and _is_same(image, request.trail[0])
        request.trail = (deepcopy(result), model) if is_first else None
    return result


def output_fn(image: ImageLike, accept: str) -> tuple[bytes, str]:
    """Runs the other frames too, unless the script has changed the picture on its way."""
    request, headers = CURRENT.get() or ScriptRequest(b""), {"accept": accept or ""}
    if request.headers is None:
        CURRENT.set(None)
    made, model = request.trail or (None, None)
    if made and model and (clip := request.clip(accept)) and _is_same(image, made):
        limit = ReplyLimit(model.settings.max_reply_bytes)
        reply = model.run_frames(Exchange(Request({"body": clip}, headers), model, limit).steps())
        return reply.body, reply.content_type
    request.check(picture := as_picture(image), accept)
    reply = image_reply(picture, request_choices({}, headers).options, threads=1)
    return reply.body, reply.content_type


def _is_same(image: ImageLike, picture: Picture) -> bool:
    return isinstance(image, Picture) and np.array_equal(image.to_array(), picture.to_array())
