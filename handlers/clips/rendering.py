"""Runs one segment's frames through a model. Decoding, the model and encoding overlap.

A segment goes in and comes out as one message of bytes, so any worker on any machine can take it.
The message's head says what it holds. Its first block is the memory that goes from one segment to
the next, and the others are the frames.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from ..blobs import framing
from ..blobs.framing import Head
from ..core.model import Call, Model, Options, Usage, Values
from ..core.stream import Reach
from ..errors import BadRequest, InferenceError
from ..host import memory
from ..images import decode, resample
from ..images.picture import Picture
from ..images.reading import read_picture
from ..scheduling.work import Room, Stream, Work
from .animation_writer import StillWriter
from .clip import SegmentWriter, StreamInfo
from .encodings import keeps_pixel_shape
from .formats import VIDEO_TYPES, need_pyav
from .reel import Reel

if TYPE_CHECKING:
    from .on_gpu import Planes, Uploader

_FRAMES_BETWEEN_TRIMS = 30
"""Frames and packets of all sizes fragment the heap, which would otherwise keep growing."""
_NO_SMOOTHING = "no effect, because the model does not run in exact bands or has no norm layer"
_OF_ONE_FRAME = {"Faces", "Face-Points", "Batch", "Depth-Range", "Empty-keep"}


def render(
    segment: bytes,
    model: Model,
    inputs: Values,
    usage: Usage,
    span: tuple[float, float] = (0, 1),
    fingerprint: str = "",
) -> Work[bytes]:
    """Streams a call for each new frame, and returns the finished segment.

    Whoever cuts a clip has no model. If it was cut for other stages, the reply only names these.
    """
    head, (carried, *content) = framing.unpack(segment)
    info, numbers = StreamInfo(**head["info"]), range(*head["range"])
    options = Options(**head["options"] | {"metadata": "strip"})
    stages = _stages_for(model, inputs, options) if head["is_in_time"] else [Reach()]
    facts = {key: head[key] for key in ("version", "recipe", "range")} | {"model": fingerprint}
    if head["stages"] != (own := list(map(asdict, stages))):
        return framing.pack(facts | {"stages": own})
    reel = Reel(head, carried, options.smoothing, model.settings.scene_cuts)
    held = sum(1 + each.before + each.after for each in stages)
    yield Room(info.width * info.height * (held + model.limits.traits.scale**2))
    gpu = model.gpu_for(info.width, info.height) if options.format in VIDEO_TYPES else None
    writer = _writer(head, replace(info, rate=head["rate"]), options, model.threads, gpu)
    made, uploader = _Made(), gpu and _uploader(info, gpu)
    name, unwritten = model.signature.inputs[0].name, deque[tuple[int, bool]]()
    unbegun, last = deque[int](), deque[Picture](maxlen=1)

    def calls() -> Iterator[Call]:
        frames = reel.frames(
            _frames(head, content, info, model, options, None if reel.stream else uploader)
        )
        while True:
            with usage.timing("decode"):
                number, picture = next(frames, (None, None))
            if number is None:
                return
            unwritten.append((number, picture is not None))
            if (done := number - numbers.start) % _FRAMES_BETWEEN_TRIMS == 0:
                memory.release_freed_memory()
            if picture:
                start, end = (np.interp(n, (0, len(numbers)), span) for n in (done, done + 1))
                given = uploader.frames(picture) if uploader else picture
                call = Call({name: given, **inputs}, options, usage)
                call.span, call.stream = (float(start), float(end)), reel.stream
                usage.input_pixels += given.width * given.height
                unbegun.append(number)
                yield call

    def begin(call: Call) -> None:
        number = unbegun.popleft()
        if call.stream:
            call.stream.begin(number)

    def write_repeats() -> None:
        while unwritten and not unwritten[0][1]:
            write_frame()

    def write_frame() -> None:
        made.frames.append(unwritten.popleft()[0])
        with usage.timing("encode"):
            writer.add(last[0])

    def write(outputs: Values) -> None:
        write_repeats()
        (result,) = outputs.values()
        usage.output_pixels += result.width * result.height
        last.append(_with_square_pixels(result, info, options))
        made.note(last[0], options.format)
        write_frame()

    yield Stream(calls(), write, begin)
    write_repeats()
    with usage.timing("encode"):
        content = writer.finish()
    made.is_smoothed = reel.is_smoothed
    made.notes |= writer.notes
    made.notes |= {"Smoothing": _NO_SMOOTHING} if options.smoothing and not made.is_smoothed else {}
    facts |= vars(made) | {"is_late": reel.is_late, "cuts": reel.cuts}
    return framing.pack(facts, [reel.handed_on(), *content])


def _stages_for(model: Model, inputs: Values, options: Options) -> list[Reach]:
    model.signature.require_clips()
    for field in model.signature.inputs:
        if field.is_for_stills and field.name in inputs:
            raise BadRequest(
                f"The input {field.name} is for still pictures, and a clip's own frames take its "
                "place. Leave it out."
            )
    interpolates = any(each.interpolates for each in model.signature.stages)
    if options.fps and not interpolates:
        raise BadRequest(
            "The option fps needs a model that makes frames between others. Load one with "
            "`--set task=interpolate`, or leave fps out."
        )
    if options.strength < 1 and interpolates:
        raise BadRequest(
            "An interpolated frame has no original to be blended with. Leave `strength` out, or "
            "give it to another step of the chain."
        )
    return list(model.signature.stages)


class _Made:
    """What the head of a finished segment tells."""

    def __init__(self) -> None:
        self.frames: list[int] = []
        self.computed, self.has_alpha, self.is_smoothed = 0, False, False
        self.size: tuple[int, int] | None = None
        self.notes: dict[str, str] = {}

    def note(self, result: Picture, format: str) -> None:
        self.size = self.size or (result.width, result.height)
        check_size(self.size, (result.width, result.height), format)
        self.computed += 1
        self.has_alpha |= result.alpha is not None
        self.notes |= {
            name: text for name, text in result.notes.items() if name not in _OF_ONE_FRAME
        }


def check_size(first: tuple[int, int], size: tuple[int, int], format: str) -> None:
    if size != first and format != "tiff":
        raise InferenceError(
            "The model's results are {}x{} and {}x{}, but the frames of a clip must have one size. "
            "Give output_width and output_height.".format(*first, *size)
        )


def _writer(
    head: Head, info: StreamInfo, options: Options, threads: int, gpu: Any
) -> SegmentWriter:
    if options.format not in VIDEO_TYPES:
        return StillWriter(options, head["is_animated"])
    need_pyav()
    if gpu:
        from .on_gpu import GpuVideoWriter

        return GpuVideoWriter(options, info, threads, gpu)
    from .video_writer import VideoWriter

    return VideoWriter(options, info, threads)


def _uploader(info: StreamInfo, gpu: Any) -> Uploader:
    from .on_gpu import Uploader

    return Uploader(info, gpu)


def _frames(
    head: Head,
    content: list[bytes],
    info: StreamInfo,
    model: Model,
    options: Options,
    uploader: Uploader | None,
) -> Iterator[tuple[int, Picture | None]]:
    """Each with its number. None stands for a repeat of the frame before."""
    numbers = range(*head["cut"])
    pictures: Iterator[tuple[int, Picture]]
    if head["is_video"]:
        need_pyav()
        from .video_decoder import frames_in

        most, threads = model.settings.max_pixels, max(1, model.threads // 4)
        instead, as_srgb = None, options.format not in VIDEO_TYPES
        if uploader and (model.limits.max_side(options.max_side) or math.inf) >= max(
            info.width, info.height
        ):
            model.limits.admit(info.width, info.height, None)
            instead = uploader.planes
        pictures = frames_in(content[0], numbers, info, most, threads, as_srgb, instead)
    else:
        stills = (decode.decode(still, lambda *_: None) for still in content)
        pictures = zip(numbers, stills, strict=True)
    before = None
    for number, picture in pictures:
        is_new, before = not before or not _is_equal(picture, before), picture
        if is_new and isinstance(picture, Picture):
            picture = read_picture(picture, model.limits, options.max_side)
        yield number, picture if is_new else None


def _is_equal(picture: Picture | Planes, other: Picture | Planes) -> bool:
    """No difference is let pass for a codec's noise, since a faint thing that moves makes less."""
    if not isinstance(picture, Picture):
        return not isinstance(other, Picture) and np.array_equal(picture.samples, other.samples)
    if not isinstance(other, Picture):
        return False
    pairs = (
        (picture.rgb[::8], other.rgb[::8]),
        (picture.rgb, other.rgb),
        (picture.alpha, other.alpha),
    )
    return all(np.array_equal(*pair) for pair in pairs)  # type: ignore[arg-type]


def _with_square_pixels(result: Any, info: StreamInfo, options: Options) -> Picture:
    """For the formats in which we cannot state a pixel's shape."""
    aspect = Fraction(*info.pixel_aspect[:: -1 if info.orientation > 4 else 1])
    if aspect == 1 or keeps_pixel_shape(options, info):
        return result
    result = result if isinstance(result, Picture) else result.picture()  # it was on a GPU
    size = round(result.height / min(float(aspect), 1)), round(result.width * max(float(aspect), 1))
    return resample.resize(result, *size).noting({"Pixels": f"stretched from {aspect} to square"})
