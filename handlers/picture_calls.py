"""Answers a model of pictures in a tensor dialect: files for files, and pixels for pixels."""

from __future__ import annotations

import numpy as np

from . import sniff
from .encode import MEDIA_TYPES, encode
from .errors import BadRequest, TooLarge
from .picture import Picture, to_8_bits
from .pipeline import Pipeline
from .tensors.conform import what_came
from .tensors.image_port import rearranged
from .tensors.port import BYTES, Array, Port, Tensors, bytes_array
from .tensors.running import run_tensors
from .traits import RANGES
from .values import key_name
from .wire.body import MOST_IMAGES, files_in
from .wire.dialects.call import MOST_WRITTEN_VALUES, Call
from .wire.dialects.detect import choose_writer
from .wire.messages import Reply, Request, Usage, image_reply, note_headers
from .wire.options import OPTION_NAMES, Options, accept_rank, request_options

FILES = Port("image_bytes", BYTES, (None,))
_PIXELS = "image"
_MOST_PIXEL_VALUES = 4 * MOST_WRITTEN_VALUES
_RANGE_SLACK = 1e-3


def answer(pipeline: Pipeline, request: Request, call: Call, usage: Usage, limit: int) -> Reply:
    accept, array = request.headers.get("accept", ""), _the_images(call.tensors)
    # The envelope stands unless Accept prefers an image to it.
    envelope = max(accept_rank(accept, kind) for kind in call.writers)
    bare = any(
        accept_rank(accept, kind) > envelope for kind in MEDIA_TYPES.values() if "image" in kind
    )
    in_body = {key_name(k): v for k, v in call.options.items() if key_name(k) in OPTION_NAMES}
    options = request_options(in_body, {**request.headers, "accept": accept if bare else ""})
    write = None if bare else choose_writer(call.writers, accept)

    if write and array.dtype.kind == "f" and (executor := pipeline.network.executor):
        with usage.timing("inference"):  # its callers know its own tensors
            return write(
                run_tensors(executor, call.tensors, call.loose, pipeline.fitter.while_computing)
            )
    pixels = None if array.dtype == BYTES else _Pixels(array, pipeline, spelt_out=not bare)
    images = pixels.pictures() if pixels else files_in(array)
    if bare and len(images) > 1:
        raise BadRequest(
            f"The request holds {len(images)} images, and Accept asks for one. Drop it."
        )
    results, size = [], 0
    for image in images:
        picture = _process(pipeline, image, options, usage)
        with usage.timing("encode"):
            if not write:
                return image_reply(picture, options, pipeline.threads)
            results.append(
                pixels.like_input(picture) if pixels else _file(picture, options, pipeline)
            )
        if (size := size + len(results[-1])) > limit:
            raise TooLarge(
                f"The pictures are over this server's limit of {limit:,} bytes. Send fewer."
            )
    with usage.timing("encode"):
        assert write
        if pixels:
            reply = write({_PIXELS: np.concatenate(results) if pixels.batched else results[0]})
        else:
            reply = write({FILES.name: bytes_array(results, array.shape)})
    reply.headers |= note_headers(picture)
    return reply


def _process(pipeline: Pipeline, image: bytes | Picture, options: Options, usage: Usage) -> Picture:
    with usage.timing("decode"):
        picture = pipeline.decode(image, options.max_side)
    with usage.timing("inference"):
        result = pipeline.process(picture)
    usage.input_pixels += picture.width * picture.height
    usage.output_pixels += result.width * result.height
    return result


def _file(picture: Picture, options: Options, pipeline: Pipeline) -> bytes:
    kind = "png" if options.format == "json" else options.format
    return encode(picture, kind, options.quality, pipeline.threads)


def _the_images(tensors: Tensors) -> Array:
    """Beside them, an instance often has a key of the caller's."""
    arrays = list(tensors.values())
    if len(arrays) > 1:
        arrays = [array for array in arrays if array.ndim > 2 or _starts_with_a_file(array)]
    if len(arrays) != 1 or not arrays[0].size:
        raise BadRequest(
            f"The model expected one input of images, but got {what_came(tensors)}. "
            "Send that alone."
        )
    return arrays[0]


def _starts_with_a_file(array: Array) -> bool:
    try:
        return array.dtype == BYTES and bool(
            sniff.image_format(files_in(array.ravel()[:1])[0][:4096])
        )
    except BadRequest:
        return False


class _Pixels:
    """Integers are levels from 0 to 255. Floats are in the model's own range."""

    def __init__(self, array: Array, pipeline: Pipeline, spelt_out: bool) -> None:
        traits = pipeline.network.traits
        self._array, self.batched = array, array.ndim == 4
        self._range = traits.range if array.dtype.kind == "f" else "0..255"
        layouts = [axes[4 - array.ndim :] for axes in ("NHWC", "NCHW") if array.ndim in (3, 4)]
        fitting = [axes for axes in layouts if array.shape[axes.index("C")] == 3]
        if not fitting or (self.batched and len(array) > MOST_IMAGES):
            raise BadRequest(
                "The model expected image files, or RGB pixels as [N, H, W, 3] or [N, 3, H, "
                "W] with "
                f"N up to {MOST_IMAGES}, but got {what_came({'': array})}. Send one of those."
            )
        self._axes = fitting[0]
        if spelt_out and array.size * traits.scale**2 > _MOST_PIXEL_VALUES:
            raise TooLarge(f"The answer would have over {_MOST_PIXEL_VALUES:,} values. Send files.")

    def pictures(self) -> list[Picture]:
        (low, high), batch = RANGES[self._range], rearranged(self._array, self._axes, "NHWC")
        least, most, slack = float(batch.min()), float(batch.max()), _RANGE_SLACK * (high - low)
        if not low - slack <= least <= most <= high + slack:
            raise BadRequest(
                f"The model expected {batch.dtype.name} pixels in {self._range}, "
                "but got values from "
                f"{least:.6g} to {most:.6g}. Send integers in 0..255, or floats in its own range."
            )
        if batch.dtype.kind != "f":
            return [Picture(image.astype(np.uint8, order="C")) for image in batch]
        levels = np.rint((batch.astype(np.float32) - low) * (65535 / (high - low))).clip(0, 65535)
        return [Picture(image.astype(np.uint16, order="C")) for image in levels]

    def like_input(self, picture: Picture) -> Array:
        (low, high), peak = RANGES[self._range], np.iinfo(picture.rgb.dtype).max
        values = picture.rgb
        if self._array.dtype.kind == "f":
            values = values * np.float32((high - low) / peak) + np.float32(low)
        else:
            values = to_8_bits(values)
        return rearranged(values, "HWC", self._axes)
