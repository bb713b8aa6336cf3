"""Chooses the codec, the chroma and the depth of a video result. It needs no PyAV."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.model import Options
from ..errors import BadRequest
from .clip import StreamInfo
from .formats import VIDEO_TYPES

LEAST_HEVC_SIDE = 64
_FORMATS = {
    "h264": ("mp4", "mov", "mkv"),
    "hevc": ("mp4", "mov", "mkv"),
    "vp9": ("webm", "mp4", "mkv"),
    "av1": ("webm", "mp4", "mkv"),
    "prores": ("mov", "mkv"),
    "lossless": ("mkv", "mp4"),
}
"""Those that can hold each codec."""


@dataclass(frozen=True)
class Encoding:
    codec: str
    chroma: str
    bits: int
    has_alpha: bool = False

    @property
    def pixel_format(self) -> str:
        if self.codec != "lossless":
            return f"yuv{'a' * self.has_alpha}{self.chroma}p{'10le' * (self.bits > 8)}"
        return (("bgr0", "bgra"), ("gbrp16le", "gbrap16le"))[self.bits > 8][self.has_alpha]

    @property
    def has_centred_chroma(self) -> bool:
        return self.codec in {"vp9", "av1"}

    @property
    def needs_even_sides(self) -> bool:
        return self.codec in {"h264", "hevc", "prores"} and self.chroma != "444"


def check_codec(options: Options) -> None:
    if options.codec and options.format in VIDEO_TYPES:
        formats = _FORMATS[options.codec.split("-")[0]]
        if options.format not in formats:
            raise BadRequest(
                f"The format {options.format} cannot hold the codec {options.codec}. "
                f"Ask for one of the formats {', '.join(formats)}, or for another codec."
            )


def is_for_browsers(options: Options) -> bool:
    """Whether the sound, like the picture, must be of a kind that plays anywhere."""
    return options.format in {"mp4", "mov"} and options.codec in {None, "h264"}


def keeps_pixel_shape(options: Options, info: StreamInfo) -> bool:
    """PyAV cannot state it in a Matroska file's header, so there the codec must."""
    codec = options.codec or _usual(options, info, LEAST_HEVC_SIDE)
    is_in_codec = options.format == "mkv" and codec.startswith(("h264", "hevc"))
    return is_in_codec or options.format in {"mp4", "mov"}


def choose(options: Options, info: StreamInfo, shorter_side: int) -> Encoding:
    """Every segment must come to the same, so nothing here may follow the content."""
    format, has_alpha = options.format, info.may_have_alpha
    codec, *details = (options.codec or _usual(options, info, shorter_side)).split("-")
    if codec == "hevc" and shorter_side < LEAST_HEVC_SIDE:
        raise BadRequest(
            f"HEVC needs {LEAST_HEVC_SIDE} pixels a side, and a side would have {shorter_side}. "
            "Ask for another codec, such as h264-10bit."
        )
    if codec == "lossless":
        return Encoding(codec, "444", 16 if info.is_deep else 8, has_alpha)
    if codec == "prores":
        return Encoding(codec, "444", 10, has_alpha) if details else Encoding(codec, "422", 10)
    has_alpha &= codec == "vp9" and format != "mp4" and not details
    keeps_chroma = options.quality == 100 and not (options.codec or has_alpha or codec == "av1")
    chroma = "444" if "444" in details else info.chroma if keeps_chroma else "420"
    return Encoding(codec, chroma, 10 if "10bit" in details else 8, has_alpha)


def _usual(options: Options, info: StreamInfo, shorter_side: int) -> str:
    if options.format == "webm":  # PyAV's libvpx has only 8 bits, and its AV1 no alpha
        return "av1-10bit" if info.is_deep and not info.may_have_alpha else "vp9"
    if options.format != "mp4" and info.may_have_alpha:
        return "prores-4444"
    if options.format == "mkv" and info.is_deep:  # little hardware plays 10-bit H.264
        return "hevc-10bit" if shorter_side >= LEAST_HEVC_SIDE else "h264-10bit"
    return "h264"


def losses(encoding: Encoding, options: Options, info: StreamInfo) -> dict[str, str]:
    """Notes on what the source has, and the usual codec does not keep."""
    notes = {}
    if encoding.chroma < info.chroma:
        made, had = (":".join(each.chroma) for each in (encoding, info))
        remedy = "codec=lossless" if encoding.has_alpha or encoding.bits > 8 else "quality=100"
        notes["Chroma"] = f"{made}, which plays anywhere; {remedy} keeps the source's {had}"
    if info.is_deep and encoding.bits == 8:
        notes["Depth"] = (
            "8 bits, since only those can have transparency"
            if encoding.has_alpha
            else "8 bits, which play anywhere; codec=hevc-10bit keeps 10"
        )
    return {} if options.codec else notes
