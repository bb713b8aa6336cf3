"""SageMaker's four inference hooks, over a `Model`. Import those that you do not write.

The toolkit gives its context to a hook with a spare parameter, so these have none.
"""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import yaml

from ..core.limits import Limits
from ..core.model import Kind
from ..core.settings import Settings
from ..core.traits import Traits
from ..errors import ModelError
from ..images.picture import Picture
from ..images.reading import ImageLike, as_picture, read_picture
from ..loading.source import MANIFEST, Source
from ..models.base import BatchedModel
from ..models.loading import only_weights_in
from ..models.opening import open_model
from ..wire.body import unwrap
from ..wire.messages import image_reply
from ..wire.options import request_options

__all__ = ["input_fn", "model_fn", "output_fn", "predict_fn"]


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
    return read_picture(unwrap({"body": body})[0], Limits(Settings(), Traits("0..1")))


def predict_fn(image: ImageLike, model: BatchedModel) -> Picture:
    return model.process(model.decode(image))


def output_fn(image: ImageLike, accept: str) -> tuple[bytes, str]:
    reply = image_reply(as_picture(image), request_options({}, {"accept": accept or ""}), threads=1)
    return reply.body, reply.content_type
