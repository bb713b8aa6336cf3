"""Turns a request into calls that fit a model's signature, and their outputs into the reply.

An exchange is a generator. It yields a `Call`, is sent that call's outputs, and finally returns
the `Reply`. So each way to ask reads from top to bottom here, while the scheduler decides when the
calls run and which of them share a batch.
"""

from __future__ import annotations

import base64
import io
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..blobs import sniff
from ..clips.conversion import Conversion, naming_a_full_disk
from ..clips.formats import ALL_TYPES, FOR_EVERY_FRAME, in_own_format, is_clip, moving_format
from ..clips.rendering import render
from ..core.limits import Limits
from ..core.model import Call, Field, Kind, Model, Options, Payload, Usage, Values
from ..core.parameters import TYPES
from ..core.tensors import (
    BYTES,
    UNNAMED,
    Array,
    Tensors,
    TensorSpec,
    by_spec,
    bytes_array,
    what_came,
)
from ..core.traits import RANGES, Traits
from ..errors import BadRequest, NotFound, StoreFull, TooLarge
from ..images import decode
from ..images.encode import MEDIA_TYPES, Encoding, encode_as
from ..images.layout import rearranged
from ..images.picture import Picture, to_8_bits
from ..images.reading import ImageLike, check_one_frame, read_picture
from ..scheduling.work import Room, Work, decoded
from .body import MOST_IMAGES, files_in, unwrap, without_an_image
from .compression import inflated
from .dialects import open_inference, tf_serving
from .dialects.detect import choose_writer, read_tensors
from .dialects.request import MOST_WRITTEN_VALUES, TensorRequest
from .headers import ROUTE, SEGMENT
from .inputs import read_inputs
from .messages import Reply, Request, image_reply, json_reply
from .options import (
    BACKGROUND,
    OPTION_NAMES,
    Names,
    accept_rank,
    given_in,
    name_ignored,
    parse_options,
    query_of,
    request_choices,
)

_OF_A_CLASSIFIER = Names(options=("frames",))
_FILES = TensorSpec("image_bytes", BYTES, (None,))
_METADATA = {"tf-metadata": tf_serving.metadata, "oip-metadata": open_inference.metadata}
_IMAGE_TYPES = [kind for kind in MEDIA_TYPES.values() if kind.startswith("image/")]
_MOST_PIXEL_VALUES = 4 * MOST_WRITTEN_VALUES
_RANGE_SLACK = 1e-3
_SEND_IT_ALONE = "For all of them, send the file as the body, or as a form field."
_ENVELOPE_KEYS = {"body", "instances", "inputs", "signature_name", "binary_data_output"}


@dataclass(frozen=True)
class ReplyLimit:
    most_bytes: int = 2**31
    remedy: str = "raise the setting `max_reply_bytes`"
    """What lifts the limit, as the end of a sentence."""

    def check(self, reply: Reply, advice: str, subject: str = "The reply") -> Reply:
        if (size := len(reply.body)) > self.most_bytes:
            raise TooLarge(
                f"{subject} has {size:,} bytes, over this server's limit of "
                f"{self.most_bytes:,}. {advice}, or {self.remedy}."
            )
        return reply


class Exchange:
    def __init__(
        self, request: Request, model: Model, limit: ReplyLimit, short_pixels: float = math.inf
    ) -> None:
        """A request is short while it has had no more than `short_pixels` computed."""
        self.request, self.usage, self._short_pixels = request, Usage(), short_pixels
        self._model, self._signature, self._limit = model, model.signature, limit
        self.pause: Callable[[], None] = lambda: None
        """A checkpoint for the encoding of a large picture."""
        self.threads = model.threads
        """For encoding a picture."""
        self._accept = request.headers.get("accept", "")
        self._ignored = name_ignored(_OF_A_CLASSIFIER.sort(query_of(request.headers))[1])

    def steps(self) -> Work[Reply]:
        reply = yield from self._answer()
        return reply.note({"Ignored": self._ignored} if self._ignored else {})

    def _answer(self) -> Work[Reply]:
        """Tells what kind of request it is from its route, its bytes and the signature."""
        signature = self._signature
        if describe := _METADATA.get(self.request.headers.get(ROUTE, "")):
            if signature.takes(Kind.PAYLOAD):
                raise NotFound(
                    "A script declares no inputs or outputs. Send it the payload that it reads."
                )
            if not signature.inputs[0].spec and signature.gives(Kind.PICTURE):
                further = list(map(_spec_of, signature.further.values()))
                return describe(
                    self.request.model, [_FILES] * (not signature.draws) + further, [_FILES]
                )
            return describe(self.request.model, signature.input_specs, signature.output_specs)
        if self.request.ticket and SEGMENT in self.request.headers:
            return (yield from self._segment())
        with self.usage.timing("decode"):
            self.request = inflated(self.request, self._model.settings.max_bytes)
        if self.request.headers.get(ROUTE) == "preview":
            return (yield from self._preview())
        if signature.takes(Kind.PAYLOAD):
            return (yield from self._payload())
        with self.usage.timing("decode"):
            specs = signature.input_specs if signature.gives_tensors else None
            tensors = read_tensors(self.request, specs)
        if signature.gives_tensors:
            reply = yield from self._tensors(tensors) if tensors else self._photo_to_json()
        elif signature.draws:
            reply = yield from self._drawings(tensors) if tensors else self._drawing()
        elif tensors:
            reply = yield from self._pictures_in_tensors(tensors)
        else:
            return (yield from self._photo())
        return self._limit.check(reply, "Send less at a time, use a binary dialect")

    def _photo(self) -> Work[Reply]:
        """The common case: one image file in, and one out."""
        with self.usage.timing("decode"):
            file, in_body = unwrap(self.request.fields, self._signature.further)
            moving = moving_format(file := decode.unwrapped(file))
            options, further = self._choices(in_body, self.request.headers, moving)
        if is_clip(moving, options):
            return (yield from self._clip(bytes(file), options, further))
        if moving and options.format == "json" and options.frames != "first":
            reply = yield from self._clip(
                bytes(file), in_own_format(options, moving), further, True
            )
            return self._limit.check(reply, "Ask for the file itself, with `Accept: */*`")
        call = yield from self._call_for(file, options, further)
        call.is_for_a_file = True
        picture = self._picture_in((yield call))
        with self.usage.timing("encode"):
            reply = image_reply(picture, options, self.threads, self.pause)
        advice = "Ask for JPEG (`Accept: image/jpeg`) or a smaller `max_side`"
        return self._limit.check(reply, advice, f"The {options.format} reply")

    def _preview(self) -> Work[Reply]:
        """The photo as the model would get it, for a browser that cannot decode its file."""
        file = decode.unwrapped(unwrap(self.request.fields)[0])
        picture = yield from decoded(partial(read_picture, file), self._model.limits)
        reply = image_reply(picture, Options(), self.threads, self.pause)
        return self._limit.check(reply.note({"Preview": "true"}), "Send a smaller photo")

    def _drawing(self) -> Work[Reply]:
        options, further = self._choices(
            without_an_image(self.request.fields), self.request.headers
        )
        picture = yield from self._drawn(options, further)
        with self.usage.timing("encode"):
            return image_reply(picture, options, self.threads, self.pause)

    def _drawings(self, given: TensorRequest) -> Work[Reply]:
        """In a tensor dialect, each row of the inputs gets a file."""
        write, fields = choose_writer(given.writers, self._accept), self._signature.further
        named: dict[str, Any] = Names(fields, options=()).sort(given.tensors)[0]
        rows = max((len(np.atleast_1d(array)) for array in named.values()), default=0)
        if len(named) < len(given.tensors) or not 1 <= rows <= MOST_IMAGES:
            raise BadRequest(
                f"The model expected 1 to {MOST_IMAGES} rows of {' and '.join(fields)}, but got "
                f"{what_came(given.tensors)}. Send those, by name."
            )
        options, further = self._choices(given.options, {**self.request.headers, "accept": ""})
        files, seeds = [], []
        for index in range(rows):
            own = {k: _row(fields[k], array, index, rows) for k, array in named.items()}
            picture = yield from self._drawn(options, further | own)
            with self.usage.timing("encode"):
                files.append(encode_as(picture, options, self.threads)[0])
            seeds.append(picture.notes["Seed"])
        return write({_FILES.name: bytes_array(files, (rows,))}).note({"Seed": ", ".join(seeds)})

    def _drawn(self, options: Options, further: Mapping[str, object]) -> Work[Picture | Encoding]:
        if options.format not in {*MEDIA_TYPES, "json"}:
            raise BadRequest(f"The model draws stills. Ask for one of {', '.join(MEDIA_TYPES)}.")
        inputs = read_inputs(self._signature, further, self._model.limits)
        return self._picture_in((yield Call(inputs, options, self.usage, is_for_a_file=True)))

    def _clip(
        self, file: bytes, options: Options, further: Mapping[str, object], as_json: bool = False
    ) -> Work[Reply]:
        """A whole animation or video in this worker. The gateway cuts up what should resume."""
        model, media_type = self._model, ALL_TYPES[options.format]
        yield Room(0)  # it is not short
        inputs = read_inputs(self._signature, further, model.limits)
        with (
            naming_a_full_disk(Path(tempfile.gettempdir()), StoreFull),
            tempfile.TemporaryDirectory(prefix="pixserve-") as name,
            closing(Conversion(io.BytesIO(file), Path(name), options, model.limits)) as conversion,
        ):
            conversion.limit_result(self._limit.most_bytes, f"send a job, or {self._limit.remedy}")
            yield from conversion.run(model, inputs, self.usage)
            with self.usage.timing("encode"):
                notes = conversion.join(result := Path(name, "result"))
            content = result.read_bytes()
        if not as_json:
            return Reply(content, media_type).note(notes)
        (width, height), image = conversion.size, base64.b64encode(content).decode()
        envelope = {"content_type": media_type, "width": width, "height": height, "image": image}
        return json_reply(envelope).note(notes)

    def _segment(self) -> Work[Reply]:
        """One segment of a clip. The other fields are the model's further inputs."""
        model, further = self._model, dict(self.request.fields)
        segment: Any = further.pop(self.request.headers[SEGMENT])
        inputs = read_inputs(self._signature, further, model.limits)
        made = yield from render(
            bytes(segment), model, inputs, self.usage, fingerprint=_fingerprint(model)
        )
        reply = Reply(made, "application/octet-stream")
        return self._limit.check(reply, "Lower the setting `segment_frames`", "A segment")

    def _pictures_in_tensors(self, given: TensorRequest) -> Work[Reply]:
        """In a tensor dialect, a generator gives files for files and pixels for pixels."""
        accept, threads, signature = self._accept, self.threads, self._signature
        names = Names(signature.further, options=())
        named: dict[str, Any] = names.sort(given.tensors)[0]
        others = {k: v for k, v in given.tensors.items() if not names.find(k)}
        scenes = others.pop(BACKGROUND, None) if len(others) > 1 else None
        key, array = _the_images(others)
        envelope = max(accept_rank(accept, kind) for kind in given.writers)
        prefers_image = any(accept_rank(accept, kind) > envelope for kind in _IMAGE_TYPES)
        write = None if prefers_image else choose_writer(given.writers, accept)
        is_whole = named.keys() == {k for k, field in signature.further.items() if field.spec}
        if write and array.dtype.kind == "f" and signature.inputs[0].spec and is_whole:
            return (yield from self._tensors(given))  # its callers know the model's own tensors

        fields = self.request.fields if "body" in self.request.fields else {}
        firsts = {k: v.flat[0] for k, v in given.tensors.items() if k != key and v.size}
        in_body = {**fields, **given.options, **firsts}
        in_body = {
            k: v.item() if isinstance(v, np.generic) else v
            for k, v in in_body.items()
            if k not in _ENVELOPE_KEYS
        }
        headers = {**self.request.headers, "accept": "" if write else accept}
        options, further = self._choices(in_body, headers)
        if options.format not in {*MEDIA_TYPES, "json"} or options.frames == "all":
            raise BadRequest("A tensor holds stills. Send a clip as the body, or as a form field.")
        # As anywhere, to name a still format is to ask for the first frame.
        is_still = not write or given_in(in_body, headers, Names())[0].get("format")
        is_first = is_still and options.format not in {"json", *FOR_EVERY_FRAME}
        frames = "first" if is_first else options.frames
        traits = self._model.limits.traits
        form = _Files(array, options) if array.dtype == BYTES else _Pixels(array, traits)
        if not write and len(form.images) > 1:
            raise BadRequest(
                "The request holds several images, and Accept asks for one. Leave it out."
            )
        images: Sequence[ImageLike] = form.images
        for index, image in enumerate(images):
            rows = {
                k: _row(signature.further[k], v, index, len(form.images)) for k, v in named.items()
            }
            if scenes is not None and scenes.size == len(images) > 1:  # each has its own
                options, further = self._choices(
                    in_body | {BACKGROUND: scenes.item(index)}, headers
                )
            call = yield from self._call_for(image, options, further | rows)
            check_one_frame(call.inputs[signature.inputs[0].name], frames, _SEND_IT_ALONE)
            call.span = index / len(images), (index + 1) / len(images)
            call.is_for_a_file = not write or isinstance(form, _Files)
            picture = self._picture_in((yield call))
            with self.usage.timing("encode"):
                if not write:
                    return image_reply(picture, options, threads)
                if form.add(picture, threads) > (limit := self._limit.most_bytes):
                    raise TooLarge(
                        f"The results are over this server's {limit:,} bytes. Send fewer."
                    )
        assert write
        with self.usage.timing("encode"):
            return write(form.outputs()).note(picture.notes)

    def _tensors(self, given: TensorRequest) -> Work[Reply]:
        """Bytes for an input of pixels are image files, as in OpenVINO Model Server."""
        write, signature = choose_writer(given.writers, self._accept), self._signature
        files, notes = None, dict[str, str]()
        if signature.takes(Kind.PICTURE) and len(signature.input_specs) == 1:
            (files,) = by_spec(given.tensors, signature.input_specs).values()
        if files is None or files.dtype != BYTES:
            outputs = yield Call(dict(given.tensors), usage=self.usage, loose=given.loose)
        else:
            parts = []
            for file in files_in(files):
                outputs, notes = yield from self._classified(file, given.options)
                parts.append(outputs)
            outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            outputs = signature.ranked(outputs)
        with self.usage.timing("encode"):
            return write(outputs).note(notes)

    def _photo_to_json(self) -> Work[Reply]:
        """One file goes to a model that makes no pictures, such as a classifier."""
        signature, payload, notes = self._signature, self.request.payload, dict[str, str]()

        def as_predictions(outputs: Tensors) -> Reply:
            return json_reply(tf_serving.answer(outputs, signature))

        write = choose_writer({tf_serving.JSON: as_predictions}, self._accept)
        if signature.takes(Kind.PICTURE):
            file, in_body = unwrap(self.request.fields)
            beside = query_of(self.request.headers) | in_body
            self._ignored = name_ignored(_OF_A_CLASSIFIER.sort(beside)[1])
            outputs, notes = yield from self._classified(file, in_body)
        elif signature.takes_files and payload:
            outputs = yield Call({signature.inputs[0].name: bytes(payload)}, usage=self.usage)
        else:
            if moving_format(payload):
                signature.require_clips()
            raise BadRequest(
                f"The model expected {' and '.join(map(str, signature.input_specs))}, but the body "
                f"is {sniff.describe(bytes(payload[:4096]))}. "
                "Send JSON with `instances`, CSV or npy."
            )
        with self.usage.timing("encode"):
            return write(outputs).note(notes)

    def _classified(
        self, file: ImageLike, in_body: Mapping[str, object]
    ) -> Work[tuple[Values, dict[str, str]]]:
        """The model's outputs, and the notes on how the file was read."""
        call = yield from self._call_for(file, Options())
        (picture,) = call.inputs.values()
        if picture.frames > 1:
            frames = given_in(in_body, self.request.headers, _OF_A_CLASSIFIER)[0].get("frames")
            check_one_frame(picture, parse_options({"frames": frames}).frames)
        return (yield call), dict(picture.notes)

    def _payload(self) -> Work[Reply]:
        """A script gets the body as it came."""
        request, most = self.request, self._model.settings.max_bytes
        if "body" not in request.fields and len(request.fields.keys() - {"model_name"}) != 1:
            raise BadRequest(
                "A script takes one payload. Send it as the body, or as one form field."
            )
        if len(body := bytes(request.payload)) > most:
            raise TooLarge(
                f"The request has {len(body):,} bytes, over the limit of {most:,}. "
                "Send less, or raise the setting `max_bytes`."
            )
        inputs = {self._signature.inputs[0].name: Payload(body, request.headers)}
        (result,) = (yield Call(inputs, usage=self.usage)).values()
        if isinstance(result, Payload):
            reply = Reply(result.body, result.headers["content-type"])
        else:
            with self.usage.timing("encode"):
                options = self._choices({}, request.headers)[0]
                reply = image_reply(result, options, threads=1)
                # The script has read the request, so only the options for encoding can apply.
                idle = [
                    k
                    for k in OPTION_NAMES - {"format", "quality", "target_bytes", "strict"}
                    if getattr(options, k) != getattr(Options, k)
                ]
                self._ignored = ", ".join(filter(None, [self._ignored, *sorted(idle)]))
        return self._limit.check(reply, "Return less")

    def _choices(
        self, in_body: Mapping[str, object], headers: Mapping[str, str], moving: str | None = None
    ) -> tuple[Options, dict[str, object]]:
        choices = request_choices(in_body, headers, self._signature.further, moving)
        self._ignored = choices.ignored
        return choices.options, choices.inputs

    def _call_for(
        self, image: ImageLike, options: Options, further: Mapping[str, object] | None = None
    ) -> Work[Call]:
        def read(limits: Limits) -> tuple[Values, Picture]:
            with self.usage.timing("decode"):
                inputs, keeps = read_inputs(signature, further or {}, limits), options.metadata
                return inputs, read_picture(image, limits, options.max_side, keeps == "keep")

        signature, short_pixels = self._signature, self._short_pixels - self.usage.input_pixels
        inputs, picture = yield from decoded(read, self._model.limits, short_pixels)
        self.usage.input_pixels += picture.width * picture.height
        return Call({signature.inputs[0].name: picture, **inputs}, options, self.usage)

    def _picture_in(self, outputs: Values) -> Picture | Encoding:
        (picture,) = outputs.values()
        self.usage.output_pixels += picture.width * picture.height
        return picture


@lru_cache(1)
def _fingerprint(model: Model) -> str:
    """It reads all the model's files, and a clip has many segments."""
    return model.fingerprint


def _spec_of(field: Field) -> TensorSpec:
    """How a further input travels in a tensor dialect."""
    if field.kind is Kind.TENSOR and field.spec:
        return field.spec
    kind = field.parameter.type if field.parameter else "text"
    return TensorSpec(field.name, BYTES if kind == "text" else np.dtype(TYPES[kind]), (None,))


def _the_images(tensors: Tensors) -> tuple[str, Array]:
    """Beside them, an instance often has a key of the caller's."""
    found = list(tensors.items())
    if len(found) > 1:
        found = [(name, a) for name, a in found if a.ndim > 2 or _starts_with_a_file(a)]
    if len(found) != 1 or not found[0][1].size:
        raise BadRequest(
            f"The model expected one input of images, but got {what_came(tensors)}. "
            "Send that alone."
        )
    return found[0]


def _row(field: Field, array: Array, index: int, images: int) -> Array:
    """The part of a further input that belongs to one image. One value may serve them all."""
    if field.is_one_hot and array.ndim > 1:
        array = array.reshape(len(array), -1)
    elif field.parameter or array.dtype == BYTES:
        array = array.reshape(-1, 1)
    elif field.kind is Kind.TENSOR:
        return array[index : index + 1] if images > 1 and array.shape[:1] == (images,) else array
    elif array.ndim < 4 and not (array.ndim == 3 and len(array) == images):
        return array
    if len(array) not in (1, images):
        raise BadRequest(
            f"The input {field.name} has {len(array):,} values, for {images} images. "
            "Send one for each image, or one for all."
        )
    return array[index % len(array)]


def _starts_with_a_file(array: Array) -> bool:
    try:
        return array.dtype == BYTES and bool(sniff.image_format(files_in(array.ravel()[:1])[0]))
    except BadRequest:
        return False


class _Files:
    def __init__(self, array: Array, options: Options) -> None:
        self.images: Sequence[bytes] = files_in(array)
        self._shape, self._options, self._results = array.shape, options, list[bytes]()

    def add(self, picture: Picture | Encoding, threads: int) -> int:
        """Keeps a result, and returns the bytes kept so far."""
        self._results.append(encode_as(picture, self._options, threads)[0])
        return sum(map(len, self._results))

    def outputs(self) -> Tensors:
        return {_FILES.name: bytes_array(self._results, self._shape)}


class _Pixels:
    """Integers are levels from 0 to 255. Floats are in the model's own range."""

    def __init__(self, array: Array, traits: Traits) -> None:
        layouts = [axes[4 - array.ndim :] for axes in ("NHWC", "NCHW") if array.ndim in (3, 4)]
        fitting = [axes for axes in layouts if array.shape[axes.index("C")] == 3]
        if not fitting or (array.ndim == 4 and len(array) > MOST_IMAGES):
            raise BadRequest(
                "The model expected image files, or RGB pixels as [N, H, W, 3] or [N, 3, H, W] "
                f"with N up to {MOST_IMAGES}, but got {what_came({UNNAMED: array})}. Send those."
            )
        if array.size * traits.scale**2 > _MOST_PIXEL_VALUES:
            raise TooLarge(f"The answer would have over {_MOST_PIXEL_VALUES:,} values. Send files.")
        self._axes, self._floats, self._results = fitting[0], array.dtype.kind == "f", list[Array]()
        self._range = traits.range if self._floats else "0..255"
        self.images = list(map(Picture, self._levels(rearranged(array, self._axes, "NHWC"))))

    def add(self, picture: Picture | Encoding, threads: int) -> int:
        assert isinstance(picture, Picture)
        (low, high), values = RANGES[self._range], picture.rgb
        if self._floats:
            values = values * np.float32((high - low) / np.iinfo(values.dtype).max) + np.float32(
                low
            )
        self._results.append(values if self._floats else to_8_bits(values))
        return sum(result.nbytes for result in self._results)

    def outputs(self) -> Tensors:
        return {"image": rearranged(np.stack(self._results), "NHWC", self._axes)}

    def _levels(self, batch: Array) -> Array:
        (low, high), least, most = RANGES[self._range], float(batch.min()), float(batch.max())
        slack = _RANGE_SLACK * (high - low)
        if not low - slack <= least <= most <= high + slack:
            raise BadRequest(
                f"The model expected {batch.dtype.name} pixels in {self._range}, but got values "
                f"from {least:.6g} to {most:.6g}. Send integers in 0..255, or floats in its range."
            )
        if not self._floats:
            return batch.astype(np.uint8, order="C")
        levels = np.rint((batch.astype(np.float32) - low) * (65535 / (high - low)))
        return levels.clip(0, 65535).astype(np.uint16, order="C")
