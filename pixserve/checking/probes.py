"""The requests that `check` sends. A stranger's model does not say what it takes, so several."""

from __future__ import annotations

import ast
import base64
import io
import json
import mimetypes
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from ..handlers.errors import FileError
from ..handlers.models.toolkit import JSON, NPY
from ..handlers.samples import PORTRAIT, sample

SIDE = 256
OTHER_SIZE = (224, 320)
DEFAULT_PREDICTOR = "the default predictor's npy"
SAMPLE = "the sample"
_BINARY = re.compile(r"image/\w+|application/(x-image|octet-stream)")


@dataclass(frozen=True)
class Probe:
    name: str
    content_type: str
    accepts: tuple[str, ...]
    """Tried in turn, for as long as the model turns them down."""
    body: bytes
    other_size: bytes = b""
    """The same photo in OTHER_SIZE, sent if the first is answered."""
    field: str = "body"
    guess: bool = False
    """Sent only while nothing has been answered. Its failure proves nothing."""


def photo_probes(trees: dict[str, ast.Module]) -> list[Probe]:
    mentioned = sorted(
        node.value
        for tree in trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and _BINARY.fullmatch(node.value)
    )
    accepts = tuple(dict.fromkeys(["image/png", JSON, NPY, *mentioned]))
    pixels, other = sample(PORTRAIT, SIDE, SIDE), sample(PORTRAIT, *OTHER_SIZE)
    png = Probe("a PNG", "image/png", accepts, _saved(pixels, "PNG"), _saved(other, "PNG"))
    jpeg = replace(png, body=_saved(pixels, "JPEG"), other_size=_saved(other, "JPEG"))
    tensor = sample(PORTRAIT, 224, 224).transpose(2, 0, 1)[None].astype(np.float32) / 255
    encoded = base64.b64encode(png.body).decode()
    keyed = dict.fromkeys(["image", "data", "inputs", "body"], encoded)
    guesses = [
        replace(png, name="a PNG in the form field `data`", field="data"),
        Probe("a float32 1×3×224×224 npy", NPY, (NPY, JSON), _npy(tensor)),
        Probe("base64 in JSON", JSON, (JSON, *accepts), json.dumps(keyed).encode()),
    ]
    return [
        Probe(DEFAULT_PREDICTOR, NPY, (NPY,), _npy(pixels), _npy(other)),
        png,
        *(
            replace(jpeg, name=f"a JPEG as {kind}", content_type=kind)
            for kind in dict.fromkeys(mentioned)
            if kind != png.content_type
        ),
        *(replace(probe, guess=True) for probe in guesses),
    ]


def sample_probe(path: Path, content_type: str | None) -> Probe:
    try:
        body = path.read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read the sample {path}: {error.strerror}. Check it.") from None
    by_suffix = NPY if path.suffix == ".npy" else mimetypes.guess_type(path.name)[0]
    kind = content_type or by_suffix or "application/octet-stream"
    return Probe(SAMPLE, kind, tuple(dict.fromkeys(["*/*", kind, NPY, "image/png"])), body)


def handles_photos(trees: dict[str, ast.Module]) -> bool:
    signs = r"Image\.(open|fromarray)|imdecode|decode_image|'image/|VisionHandler|/ (255|127\.5)"
    return any(re.search(signs, ast.unparse(tree)) for tree in trees.values())


def _saved(pixels: np.ndarray, format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def _npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
