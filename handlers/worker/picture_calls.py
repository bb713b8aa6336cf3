"""Answers a model of pictures in a tensor dialect: files for files, and pixels for pixels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..backends.interface import run_tensors
from ..core import sniff
from ..core.tensors import BYTES, UNNAMED, Array, Tensors, TensorSpec, bytes_array, what_came
from ..core.traits import RANGES, Traits
from ..core.values import key_name
from ..errors import BadRequest, TooLarge
from ..images.encode import MEDIA_TYPES, encode
from ..images.layout import rearranged
from ..images.picture import Picture, to_8_bits
from ..models.pipeline import Pipeline
from ..tiling.tiles import Footprint
from ..wire.body import MOST_IMAGES, files_in
from ..wire.dialects.detect import choose_writer
from ..wire.dialects.request import MOST_WRITTEN_VALUES, TensorRequest
from ..wire.messages import Reply, Request, Usage, image_reply, note_headers
from ..wire.options import OPTION_NAMES, Options, accept_rank, request_options

FILES = TensorSpec("image_bytes", BYTES, (None,))

_IMAGE_TYPES = [kind for kind in MEDIA_TYPES.values() if kind.startswith("image/")]
_MOST_PIXEL_VALUES = 4 * MOST_WRITTEN_VALUES
_RANGE_SLACK = 1e-3


def answer(
    pipeline: Pipeline, request: Request, call: TensorRequest, usage: Usage, limit: int
) -> Reply:
    accept, array = request.headers.get("accept", ""), _the_images(call.tensors)
    envelope = max(accept_rank(accept, kind) for kind in call.writers)
    prefers_image = any(accept_rank(accept, kind) > envelope for kind in _IMAGE_TYPES)
    write = None if prefers_image else choose_writer(call.writers, accept)
    if write and array.dtype.kind == "f" and (backend := pipeline.network.backend):
        _admit_whole(array, pipeline)
        with usage.timing("inference"):  # its callers know its own tensors
            computing = pipeline.tiler.while_computing
            return write(run_tensors(backend, call.tensors, call.loose, computing))

    in_body = {key_name(k): v for k, v in call.options.items() if key_name(k) in OPTION_NAMES}
    options = request_options(in_body, {**request.headers, "accept": "" if write else accept})
    form = (
        _Files(array, options) if array.dtype == BYTES else _Pixels(array, pipeline.network.traits)
    )
    if not write and len(form.images) > 1:
        raise BadRequest("The request holds several images, and Accept asks for one. Leave it out.")
    for image in form.images:
        with usage.timing("decode"):
            picture = pipeline.decode(image, options.max_side)
        usage.input_pixels += picture.width * picture.height
        with usage.timing("inference"):
            picture = pipeline.process(picture)
        usage.output_pixels += picture.width * picture.height
        with usage.timing("encode"):
            if not write:
                return image_reply(picture, options, pipeline.threads)
            if form.add(picture, pipeline.threads) > limit:
                raise TooLarge(f"The results are over this server's {limit:,} bytes. Send fewer.")
    assert write
    with usage.timing("encode"):
        reply = write(form.outputs())
    reply.headers |= note_headers(picture)
    return reply


def _admit_whole(array: Array, pipeline: Pipeline) -> None:
    """Its own tensors are not cut into tiles. A fixed size has been run at load."""
    pixels, footprint = array.size // (3 if 3 in array.shape else 1), Footprint(pipeline.network)
    most = footprint.pixels_within(pipeline.memory_bytes)
    if pixels > most and not pipeline.network.traits.fixed_size:
        raise TooLarge(
            f"The tensor has {pixels:,} pixels, and {most:,} fit in `memory_mb` at once. "
            "Send an image file, which may have any size."
        )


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
        return array.dtype == BYTES and bool(sniff.image_format(files_in(array.ravel()[:1])[0]))
    except BadRequest:
        return False


class _Files:
    def __init__(self, array: Array, options: Options) -> None:
        self.images: Sequence[bytes] = files_in(array)
        self._shape, self._options, self._results = array.shape, options, list[bytes]()

    def add(self, picture: Picture, threads: int) -> int:
        """Keeps a result, and returns the bytes kept so far."""
        kind = "png" if self._options.format == "json" else self._options.format
        self._results.append(encode(picture, kind, self._options.quality, threads))
        return sum(map(len, self._results))

    def outputs(self) -> Tensors:
        return {FILES.name: bytes_array(self._results, self._shape)}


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

    def add(self, picture: Picture, threads: int) -> int:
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
