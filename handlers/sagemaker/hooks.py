"""SageMaker's four inference hooks, over a `Model`. Import those that you do not write.

The toolkit gives its context to a hook with a spare parameter, so these have none.
"""

from __future__ import annotations

import json
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from ..clips.formats import is_clip, moving_format
from ..core.limits import Limits
from ..core.model import Kind
from ..core.settings import Settings
from ..core.traits import Traits
from ..errors import ModelError
from ..images.decode import unwrapped
from ..images.picture import Picture
from ..images.reading import ImageLike, as_picture, check_one_frame, read_picture
from ..loading.source import MANIFEST, Source
from ..models.base import BatchedModel
from ..models.files import call_for
from ..models.in_archive import only_weights_in
from ..models.opening import open_model
from ..wire.body import unwrap
from ..wire.exchange import Exchange, ReplyLimit
from ..wire.messages import Request, image_reply
from ..wire.options import request_choices

__all__ = ["input_fn", "model_fn", "output_fn", "predict_fn"]


@dataclass
class _Clip:
    """A request's file of several frames. The hooks pass only its first to each other."""

    file: bytes
    first: Picture
    model: BatchedModel | None = None
    result: Picture | None = None


_clip = ContextVar[_Clip | None]("clip", default=None)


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
    """Any image file, npy, or base64 in JSON. The format is told from the bytes."""
    _clip.set(None)
    file, beside = unwrap({"body": body})
    picture = read_picture(file, Limits(Settings(), Traits("0..1")))
    if picture.frames > 1 and beside.get("frames") != "first":
        _clip.set(_Clip(bytes(unwrapped(file)), picture))
    return picture


def predict_fn(image: ImageLike, model: BatchedModel) -> Picture:
    (result,) = model.complete(call_for(model, image)).values()
    if (clip := _clip.get()) and image is clip.first:
        clip.model, clip.result = model, result
    return result


def output_fn(image: ImageLike, accept: str) -> tuple[bytes, str]:
    """Runs the other frames too, unless the script has changed the picture on its way."""
    clip, headers = _clip.get(), {"accept": accept or ""}
    _clip.set(None)
    moving = moving_format(clip.file) if clip else None
    options = request_choices({}, headers, moving=moving).options
    if clip and (options.format == "json" or is_clip(moving, options)):
        if not clip.model or image is not clip.result:
            check_one_frame(clip.first, None, "It goes in a JSON body. Or accept only image/png.")
        assert clip.model
        limit = ReplyLimit(clip.model.settings.max_reply_bytes)
        exchange = Exchange(Request({"body": clip.file}, headers), clip.model, limit)
        reply = clip.model.run_frames(exchange.steps())
    else:
        reply = image_reply(as_picture(image), options, threads=1)
    return reply.body, reply.content_type
