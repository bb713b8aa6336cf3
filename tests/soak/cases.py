"""The soak's requests. Each has a picture of its own, so that a swapped reply shows."""

import base64
import io
import json
import random
from dataclasses import dataclass, field, replace
from urllib.parse import urlencode

import numpy as np
import urllib3
from PIL import Image

from pixserve.handlers import Picture
from pixserve.handlers.images.resizing import shrink
from tests.support import noise, saved

MODELS = ("upscale-x2", "negative")
MAX_PIXELS = 100_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "npy")
ENVELOPES = ("body", "multipart", "json", "data URL", "form")
ROUTES = ("/predictions/{}", "/invocations?model_name={}", "/models/{}/invoke")


@dataclass(frozen=True)
class Case:
    number: int
    model: str
    file: bytes
    pixels: np.ndarray | None = None
    """What the model should see. None for a bad request."""
    options: dict = field(default_factory=dict)
    envelope: str = "body"
    route: str = ROUTES[0]
    error: str | None = None
    """The type of the error that a bad request must get."""
    words: str = ""
    """What that error's message must hold."""


def make_cases(count, seed):
    """Every tenth is bad."""
    chance = random.Random(seed)
    cases = (_good(number, chance) for number in range(count))
    return [_spoiled(case, chance) if case.number % 10 == 9 else case for case in cases]


def wrapped(case):
    """The body and headers of a request that does not go through the client."""
    text = base64.b64encode(case.file).decode()
    if case.envelope == "multipart":
        fields = {"photo": ("photo", case.file), **{k: str(v) for k, v in case.options.items()}}
        body, content_type = urllib3.encode_multipart_formdata(fields)
        return body, {"Content-Type": content_type}
    if case.envelope == "form":
        body = urlencode({"photo": text, **case.options})
        return body.encode(), {"Content-Type": "application/x-www-form-urlencoded"}
    if case.envelope in ("json", "data URL"):
        prefix = "data:image/png;base64," if case.envelope == "data URL" else ""
        body = json.dumps({"image": prefix + text, **case.options})
        return body.encode(), {"Content-Type": "application/json"}
    return case.file, {f"X-Pixserve-{k.replace('_', '-')}": str(v) for k, v in case.options.items()}


def _good(number, chance):
    longest = 256 if chance.random() < 0.1 else 96
    size = chance.randint(24, longest), chance.randint(24, longest)
    # Smooth, so that it is still itself after JPEG.
    image = Image.fromarray(noise(3, 3, chance.getrandbits(64))).resize(size)
    format = chance.choice(FORMATS)
    if format == "npy":
        np.save(buffer := io.BytesIO(), np.asarray(image))
        file = buffer.getvalue()
    else:
        file = saved(np.asarray(image), format)
        image = Image.open(io.BytesIO(file)).convert("RGB")
    options = {}
    if reply := chance.choice([None, None, "png", "npy", "jpeg", "webp"]):
        options |= {"format": reply, "quality": 95}
    if chance.random() < 0.1 and min(size) > 48:
        options["max_side"] = side = max(size) // 2
        # Pillow's Lanczos filter rounds otherwise, by up to two levels.
        sides = (round(each * side / max(size)) for each in reversed(size))
        image = shrink(Picture(np.asarray(image)), *sides).to_pil()
    choices = chance.choice(ENVELOPES), chance.choice(ROUTES)
    return Case(number, chance.choice(MODELS), file, np.asarray(image), options, *choices)


def _spoiled(case, chance):
    mark, png = f"no-{case.number}", saved(case.pixels)
    width = 1000 + case.number % 9000
    too_large = saved(np.zeros((MAX_PIXELS // width + 1, width), bool))
    fault = chance.choice(
        [
            {"file": png[: len(png) // 2], "error": "CorruptImage", "words": "PNG"},
            {"file": b"<!doctype html>", "envelope": "body", "error": "UnsupportedMedia"},
            {"file": b"", "envelope": "multipart", "error": "BadRequest", "words": "no image"},
            {"file": b'{"image": ', "envelope": "body", "error": "BadRequest", "words": "JSON"},
            {"file": too_large, "error": "TooLarge", "words": str(width)},
            {"options": {"quality": mark}, "error": "BadRequest", "words": mark},
            {"model": mark, "error": "NotFound", "words": MODELS[0]},
        ]
    )
    return replace(case, pixels=None, **fault)
