"""What one request may choose about its reply.

Each option is declared here once. Its validation, its part of openapi.json and its row in the
manual all follow from that.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

from PIL import ImageColor

from ..errors import BadRequest
from . import values
from .parameters import Parameter

FORMATS = {
    **{name: f"image/{name}" for name in ("png", "jpeg", "webp")},
    "npy": "application/x-npy",
    **{name: f"image/{name}" for name in ("gif", "apng", "avif", "tiff")},
    "mp4": "video/mp4",
    "mov": "video/quicktime",
    "webm": "video/webm",
    "mkv": "video/x-matroska",
}
"""The media type of each format that a result can have."""
LOSSY = ("jpeg", "webp", "avif")

CODECS = (
    *(name + more for name in ("h264", "hevc") for more in ("", "-10bit", "-444", "-444-10bit")),
    *("vp9", "vp9-444", "av1", "av1-10bit", "prores", "prores-4444", "lossless"),
)

NO_TRIM_IN_CLIPS = (
    "The subject moves in a clip, so `trim` would crop each frame differently. Leave it out, or "
    "ask for frames=first."
)

MOST_FPS, _MOST_MULTIPLE = 480, 100
_SMOOTHING, _USUAL_SMOOTHING = Parameter(min=0, max=0.999), 0.9
_MARGIN = Parameter(min=0, max=1)


@dataclass(frozen=True)
class Option:
    meaning: str
    schema: dict[str, Any]
    parse: values.Parser


def _option(default: Any, meaning: str, takes: Parameter, parse: values.Parser) -> Any:
    schema = {key: fact for key, fact in takes.schema().items() if key != "examples"}
    return field(default=default, metadata={"option": Option(meaning, schema, parse)})


def _choice(default: Any, meaning: str, *names: str, **aliases: str) -> Any:
    takes = Parameter("text", choices=names)
    return _option(default, meaning, takes, values.one_of(*names, **aliases))


def _whole(meaning: str, least: int, most: int | None = None) -> Any:
    takes = Parameter("integer", min=least, max=most)
    return _option(None, meaning, takes, values.whole_number(least, most or 2**53))


def _number(default: Any, meaning: str, least: float, most: float) -> Any:
    takes = Parameter(min=least, max=most)
    return _option(default, meaning, takes, takes.parse)


def _smoothing(value: object) -> float:
    try:
        return _USUAL_SMOOTHING * values.boolean(value)
    except ValueError:
        return float(_SMOOTHING.parse(value))


def _frame_rate(value: object) -> str:
    """Text, such as `60`, `60000/1001` or `2x`, so that it is stored exactly."""
    text = str(value).strip().lower().replace("×", "x")
    match = re.fullmatch(r"(\d{1,6}(?:\.\d{1,20})?|\d{1,6}/[1-9]\d{0,5})\s*(x?)", text, re.ASCII)
    rate, times = (Fraction(match[1]), match[2]) if match else (Fraction(0), "")
    if not 1 <= rate <= (_MOST_MULTIPLE if times else MOST_FPS):
        raise ValueError(
            f"a rate from 1 to {MOST_FPS}, such as 60, or a multiple from 1x to {_MOST_MULTIPLE}x"
        )
    ntsc = Fraction(1000 * round(rate), 1001)  # people write 59.94 for 60000/1001
    is_ntsc = not times and round(rate) % 6 == 0 and abs(rate - ntsc) < 0.005
    return f"{ntsc if is_ntsc else rate.limit_denominator(1001)}{times}"


def _margin(value: object) -> float:
    return float(_MARGIN.parse(re.sub(r"\s*%\s*$", "/100", str(value))))


def _background(value: object) -> str:
    """A colour becomes `#rrggbb`. A picture is set apart before this, and travels as an input."""
    if (text := str(value).strip().lower()) in {"transparent", "blur"}:
        return text
    for spelling in (text, f"#{text}"):  # in a URL, a # would have to be escaped
        with suppress(ValueError):
            return "#" + bytes(min(n, 255) for n in ImageColor.getrgb(spelling)[:3]).hex()
    raise ValueError(
        "a colour as in background=white or background=00b140, transparent, blur, or a picture's "
        "file as in `-F background=@beach.jpg`"
    )


@dataclass(frozen=True)
class Options:
    format: str = _choice(
        "png",
        "The reply's format. `json` gives an object with `image` in base64, `content_type`, "
        "`width` and `height`. Unless you name a format, a video, an animation or a TIFF of "
        "several pages comes back in its own.",
        *FORMATS,
        "json",
        jpg="jpeg",
    )
    quality: int | None = _whole(
        "The quality of a lossy format. The default is 90, except that an animated WebP is "
        "lossless unless you give this.",
        1,
        100,
    )
    max_side: int | None = _whole(
        "Shrinks the input until its longest side is this, before the model runs.", 1
    )
    output_width: int | None = _whole(
        "The result's width. If you give only one side, the other keeps the aspect ratio.", 1
    )
    output_height: int | None = _whole("The result's height.", 1)
    output_scale: float | None = _number(
        None, "The result's size, as a multiple of the size that the model was given.", 0.001, 1000
    )
    strength: float = _number(
        1.0, "Below 1, the result is blended with the input, which is resized to match.", 0, 1
    )
    metadata: str = _choice(
        "strip", "`keep` copies the photo's EXIF, XMP and DPI to the result.", "keep", "strip"
    )
    strict: bool = _option(
        False,
        "With `true`, a field that is not understood gets a 400 instead of a warning.",
        Parameter("boolean"),
        values.boolean,
    )
    frames: str | None = _choice(
        None,
        "Which frames or pages to run. The default is all, unless you ask for a still format.",
        "all",
        "first",
    )
    smoothing: float = _option(
        0.0,
        "Reduces a style network's flicker in a clip. You can also write `on`, which is 0.9.",
        _SMOOTHING,
        _smoothing,
    )
    codec: str | None = _choice(
        None,
        "A video's codec, with its chroma and depth. By default, an MP4 or a MOV is 8-bit H.264 "
        "in 4:2:0, which plays anywhere.",
        *CODECS,
    )
    fps: str | None = _option(
        None,
        "The result's frame rate, for a model that interpolates. Give a rate of up to "
        f"{MOST_FPS}, such as `60` or `59.94`, or a multiple. The default is `2x`.",
        Parameter("text"),
        _frame_rate,
    )
    fit: str | None = _choice(
        None,
        "How the result meets `output_width` and `output_height`, when you give both. `contain` "
        "pads it, and `cover` crops it. The default is `stretch`.",
        *("contain", "cover", "stretch"),
    )
    trim: bool = _option(
        False,
        "With `true`, a cut-out or any other transparent result is cropped to its subject.",
        Parameter("boolean"),
        values.boolean,
    )
    margin: float = _option(
        0.0,
        "The room that `trim` leaves on each side, as a share of the subject's longer side.",
        _MARGIN,
        _margin,
    )
    background: str | None = _option(
        None,
        "What shows through a cut-out, and fills any padding: a colour such as `white` or "
        "`00b140`, `blur`, or a picture's file. The default is `transparent`.",
        Parameter("text"),
        _background,
    )
    target_bytes: int | None = _whole(
        "A still JPEG, WebP or AVIF gets the best quality that stays within this size. `quality` "
        "is then the most that it may get.",
        1,
    )

    @property
    def has_colour(self) -> bool:
        """Whether the background is one."""
        return (self.background or "").startswith("#")

    def check_format(self) -> None:
        """For when the format is settled, which may be after the other options."""
        if self.target_bytes and self.format not in LOSSY:
            raise BadRequest(
                "The option target_bytes is for a still picture in a lossy format, and this result "
                f"is {self.format}. Ask for one of the formats {', '.join(LOSSY)}."
            )

    def __repr__(self) -> str:
        """Stored segments are known by this, so a later option shows only if it is set."""
        given = [(each.name, getattr(self, each.name), each.default) for each in fields(self)]
        later = [name for name, *_ in given].index("smoothing") + 1
        shown = given[:later] + [each for each in given[later:] if each[1] != each[2]]
        return f"Options({', '.join(f'{name}={value!r}' for name, value, _ in shown)})"


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options)}
