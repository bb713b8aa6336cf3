"""Reads a request's options from the places in which it may give them."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl

import numpy as np
from PIL import Image

from ..blobs import sniff
from ..clips.formats import ALL_TYPES, CLIP_TYPES, VIDEO_TYPES, in_own_format, is_clip
from ..core import values
from ..core.model import Options
from ..core.options import OPTIONS
from ..errors import BadRequest, NotAcceptable
from ..images.encode import MEDIA_TYPES
from ..images.picture import Picture
from .headers import QUERY

OPTION_NAMES = frozenset(OPTIONS)

HEADER_PREFIX = "x-pixserve-"
SAGEMAKER_HEADER = "x-amzn-sagemaker-custom-attributes"
BACKGROUND = "background"
"""The option, and also the name under which its picture travels among a call's inputs."""
_MOST_NAMED = 10
_BASE64 = re.compile(rb"data:|[\w+/-]{24}")


class Names:
    """The options, and a model's further inputs. An input hides an option of the same name."""

    def __init__(self, inputs: Collection[str] = (), options: Collection[str] = OPTION_NAMES):
        self.inputs, self.all = inputs, [*options, *inputs]
        self._spellings = {values.key_name(name): name for name in self.all}

    def find(self, key: str) -> str | None:
        return key if key in self.inputs else self._spellings.get(values.key_name(key))

    def sort(self, given: Mapping[str, object]) -> tuple[dict[str, object], list[str]]:
        """Returns the known fields by their proper names, and the keys of the others."""
        known = {name: value for key, value in given.items() if (name := self.find(key))}
        return known, [key for key in given if not self.find(key) and key != "model_name"]


@dataclass(frozen=True)
class Choices:
    """All that a request says beside its photo."""

    options: Options
    inputs: dict[str, object]
    """As they came."""
    ignored: str
    """Names the fields that were not understood."""


def parse_options(given: Mapping[str, object]) -> Options:
    parsed = {}
    for name, value in given.items():
        if name not in OPTIONS:
            raise BadRequest(
                f"There is no option {values.quoted(name)}. {values.nearest(name, OPTIONS)}"
            )
        if (value := _as_text(value)) is None or value == "":  # an empty box in a form
            continue
        try:
            parsed[name] = OPTIONS[name].parse(value)
        except ValueError as expected:
            raise BadRequest(
                f"The option {name} is {values.quoted(value)}, but must be {expected}."
            ) from None
    if "output_scale" in parsed and parsed.keys() & {"output_width", "output_height"}:
        raise BadRequest("Give output_scale, or output_width and output_height, but not both.")
    if "fit" in parsed and not parsed.keys() >= {"output_width", "output_height"}:
        raise BadRequest("The option fit needs both output_width and output_height. Give them.")
    if parsed.get("margin") and not parsed.get("trim"):
        raise BadRequest("The option margin is the room that `trim` leaves. Add trim=true.")
    return Options(**parsed)


def with_background(given: Mapping[str, object]) -> tuple[Options, dict[str, object]]:
    """The options, and the picture that is their background, if there is one."""
    if not _is_a_picture(scene := given.get(BACKGROUND)):
        return parse_options(given), {}
    options = parse_options({**given, BACKGROUND: None})
    return replace(options, background="picture"), {BACKGROUND: scene}


def _is_a_picture(value: object) -> bool:
    head = value[:4096].encode("utf-8", "replace") if isinstance(value, str) else value
    if isinstance(head, bytes | bytearray):
        return bool(sniff.media_format(head := bytes(head[:4096])) or _BASE64.match(head))
    return isinstance(value, os.PathLike | Image.Image | Picture | np.ndarray)


def request_choices(
    in_body: Mapping[str, object],
    headers: Mapping[str, str],
    inputs: Collection[str] = (),
    moving: str | None = None,
) -> Choices:
    """`headers` has lower-case names. The body outranks the query, and that outranks headers.

    `moving` is the file's format if it is a clip, which by default comes back whole in the same.
    """
    names = Names(inputs)
    given, unknown = given_in(in_body, headers, names)
    own = {name: given.pop(name) for name in inputs if name in given}
    # Many callers send data of their own under these names.
    doubtful = ["metadata", *(() if moving in VIDEO_TYPES else ("frames", "smoothing", "codec"))]
    doubtful += [] if moving else ["fps"]
    is_sized = bool(given.get("output_width") and given.get("output_height"))
    doubtful += [] if is_sized else ["fit"]
    doubtful += [] if cuts_out(inputs) or (is_sized and "fit" in given) else ["trim", BACKGROUND]
    doubtful += [] if _is_true(given.get("trim")) else ["margin"]
    for name in filter(given.__contains__, doubtful):
        try:
            with_background({name: given[name]})
        except BadRequest:
            if _is_true(given.get("strict")):
                raise
            del given[name]
            unknown.append(name)
    options, scene = with_background(given)
    if not given.get("format"):
        options = _negotiated(options, headers.get("accept", ""), moving)
    options.check_format()
    for_clips = [name for name in ("smoothing", "fps") if getattr(options, name)]
    unknown += for_clips if for_clips and not is_clip(moving, options) else []
    unknown += ["codec"] if options.codec and options.format not in VIDEO_TYPES else []
    ignored = name_ignored(unknown, [*names.all, "metadata=keep", "frames=all"])
    if ignored and options.strict:
        raise BadRequest(f"The model takes no {ignored}. Choose from {', '.join(names.all)}.")
    return Choices(options, own | scene, ignored)


def cuts_out(inputs: Collection[str]) -> bool:
    """Whether a model with these further inputs makes cut-outs."""
    return "matte" in inputs


def _is_true(value: object) -> bool:
    with suppress(ValueError):
        return values.boolean(_as_text(value))
    return False


def custom_attributes(header: str) -> list[tuple[str, str]]:
    """The names and values in the one header that SageMaker passes on."""
    return re.findall(r"([\w-]+)\s*=\s*([^,;&\s]*)", header)


def given_in(
    in_body: Mapping[str, object], headers: Mapping[str, str], names: Names
) -> tuple[dict[str, object], list[str]]:
    """What a request gives in all its places, and the fields that are not known."""
    attributes = custom_attributes(headers.get(SAGEMAKER_HEADER, ""))
    # Custom attributes also carry the caller's own data, so unknown names there are left alone.
    given = names.sort(dict(attributes))[0]
    for header, value in headers.items():
        if header.startswith(HEADER_PREFIX):
            key = values.key_name(header.removeprefix(HEADER_PREFIX))
            given[names.find(key) or key] = value
    known, unknown = names.sort({**query_of(headers), **in_body})
    return given | known, unknown


def query_of(headers: Mapping[str, str]) -> dict[str, object]:
    return dict(parse_qsl(headers.get(QUERY, ""), keep_blank_values=True))


def name_ignored(keys: Collection[str], known: Collection[str] = ()) -> str:
    """For the header `X-Pixserve-Ignored`: each key, with the known name that is nearest."""
    named = []
    for key in list(keys)[:_MOST_NAMED]:
        close = values.closest(values.key_name(key), set(known) - {key})
        named.append(key[:50] + (f" (did you mean {close}?)" if close else ""))
    more = f", and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
    return ", ".join(named) + more


def _as_text(value: object) -> object:
    return value[:100].decode("utf-8", "replace") if isinstance(value, bytes | bytearray) else value


def accept_rank(accept: str, media_type: str) -> tuple[float, bool]:
    """The weight that Accept gives a type, and whether it names that very type."""
    weights = {}
    for entry in filter(str.strip, accept.lower().split(",")):
        named, *parameters = (part.strip() for part in entry.split(";"))
        weights[named] = 1.0
        for parameter in (p for p in parameters if p.startswith("q=")):
            with suppress(ValueError):
                weights[named] = float(parameter[2:])
    patterns = (media_type, f"{media_type.split('/')[0]}/*", "*/*", "*")
    return next(
        (weights[p] for p in patterns if p in weights), float(not weights)
    ), media_type in weights


def _negotiated(options: Options, accept: str, moving: str | None) -> Options:
    usual = in_own_format(options, moving)
    plain = accept.lower().replace("image/jpg", "image/jpeg")
    plain = plain.replace("application/octet-stream", "image/png" if usual is options else "*/*")
    offered = MEDIA_TYPES if usual is options else ALL_TYPES
    ranks = {name: accept_rank(plain, media_type) for name, media_type in offered.items()}
    best = [name for name, rank in ranks.items() if rank == max(ranks.values()) and rank[0] > 0]
    # Browsers and Java list whatever they can show, and do not ask for any one of those.
    is_a_list = len(best) > 1 or "text/html" in plain
    if usual is not options and is_a_list and ranks[usual.format][0] > 0:
        return usual
    if moving and moving not in VIDEO_TYPES and not options.frames:  # one that holds it all wins
        best.sort(key=lambda name: not is_clip(moving, replace(options, format=name)))
    elif options.frames == "all" and moving:
        best.sort(key=lambda name: name not in CLIP_TYPES)
    # Many clients list JSON first out of habit, so it is used only when no image will do.
    for name, media_type in {"json": "application/json", **CLIP_TYPES}.items():
        best += [name] * (accept_rank(plain, media_type)[0] > 0)
    if best:
        return replace(options, format=best[0])
    raise NotAcceptable(
        f"Accept is {values.quoted(accept)}, which allows no format that the server makes. "
        f"Accept one of {', '.join(offered.values())} or application/json."
    )
