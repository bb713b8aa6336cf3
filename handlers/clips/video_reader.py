"""A video as a clip: how its frames are stored, and the packets that each segment needs."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import IO, Any

import numpy as np
from av.video.reformatter import ColorRange

from ..core.limits import Limits
from ..errors import TooLarge
from ..images.decode import hdr
from ..images.picture import Pixels
from . import interlacing, video_decoder
from .clip import BT709, Clip, StreamInfo
from .demuxing import explaining
from .frame_index import FrameIndex, side_data
from .video_decoder import LASTING, Packet

ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""EXIF's number for the top left corner of each display matrix."""

_BT601 = 6
_MATRICES = {1, 4, 5, 6, 7, 9}
"""Those that FFmpeg's scaler can apply."""
_UNSTATED = {0, 2, 3}
_SEGMENT_BYTES = 32 * 2**20
_MOST_CUT_BYTES = 2**30
_MOST_DECODED_IN_VAIN = 8
"""For each frame of a segment, so that time stays linear even in a clip with a single keyframe."""
_SAMPLES, _MOST_DECODED_FOR_HDR = 8, 250
_OPAQUE = 0.99
"""A lossy codec's opaque alpha falls a little short of the peak."""
_SAME_SHAPE = 0.03


class Video(Clip):
    is_video = True

    def __init__(self, file: IO[bytes], limits: Limits, max_side: int | None) -> None:
        with explaining():
            self.index = index = FrameIndex(file, limits, max_side)
        self.file, self.notes, self.has_sound = file, dict(index.notes), index.has_sound
        self.times, self.time_base = index.times, index.time_base
        limits.admit_clip(len(self), float((self.times[-1] - self.times[0]) * self.time_base))
        self._lead, self._cut_without_lead = 0, set[int]()
        self._packets, self._held = self._demux(), deque[tuple[int, Packet]]()
        self._parity = interlacing.stated_parity(index.codec, index.field_order)
        size = max(index.shapes, key=lambda size: size[0] * size[1])
        limits.admit(*size, max_side)
        self._fits = [(*each, *_fit(each, size, index.shapes)) for each in index.shapes]
        if len(self._fits) > 1:
            self.notes["Resized"] = "the frames change their size, and all got the largest"
        self.info = self._info(*size)
        if not self._is_interlaced and interlacing.may_be_unmarked(self.info.height):
            self._parity = interlacing.seen_parity(self._pairs())
        if self._is_interlaced:
            self.notes["Interlaced"] = "deinterlaced, at its own frame rate"
        if self.info.transfer in hdr.CURVES:
            self.info = replace(self.info, hdr_peak=self._hdr_peak())

    @property
    def captions(self) -> list[tuple[Fraction, bytes]]:
        """The closed captions in each frame that has some, with its time in seconds."""
        numbers, found = self.index.numbers, self.index.captions.items()
        shown = [(numbers[at], text) for at, text in found if at < len(numbers)]
        return [(self.index.times[n] * self.index.time_base, text) for n, text in shown if n >= 0]

    def split(self, most: int) -> list[range]:
        """A segment ends at a keyframe if one is near, since the next then decodes none in vain."""
        segments, start, index = [], 0, self.index
        weights = np.cumsum(index.sizes[index.positions])
        while start < len(self):
            light = int(np.searchsorted(weights, weights[start] + _SEGMENT_BYTES)) - start
            in_vain = int(index.positions[start]) - self._keyframe_for(start, 0)
            length = max(1, min(most, light), in_vain // _MOST_DECODED_IN_VAIN)
            stop = min(start + length, len(self))
            before = int(np.searchsorted(index.key_frames, stop, "right"))
            if stop < len(self) and before and index.key_frames[before - 1] > start + length // 2:
                stop = int(index.key_frames[before - 1])
            segments.append(range(start, stop))
            start = stop
        return segments

    def cut(self, frames: range) -> list[bytes]:
        index, margin = self.index, int(self._is_interlaced)  # a field needs its neighbours
        start = max(frames.start - margin, 0)
        first = self._keyframe_for(start, self._lead)
        self._cut_without_lead.discard(frames.start)
        if first > self._keyframe_for(start, 1):
            self._cut_without_lead.add(frames.start)
        last = int(index.positions[start : frames.stop + margin].max())
        if last + 1 < len(index.numbers) and index.numbers[last + 1] < 0 and index.was_decoded:
            last += 1  # it may be the frame's second field
        if index.sizes[first : last + 1].sum() > _MOST_CUT_BYTES:
            raise TooLarge(
                f"The video has over {_MOST_CUT_BYTES >> 20:,} MiB between two keyframes. "
                "Export it with a keyframe every few seconds."
            )
        if self._held and self._held[0][0] > first:
            self.close()
        with explaining():
            while self._held and self._held[0][0] < first:
                self._held.popleft()
            while not self._held or self._held[-1][0] < last:
                found = next(self._packets)
                self._held.extend([found] * (found[0] >= first))
        head, extradata = self._decoder
        how = {"margin": margin, "parity": self._parity, "fits": self._fits}
        packets = [packet for position, packet in self._held if position <= last]
        return [
            video_decoder.pack(head | how | {"is_sound": index.was_decoded}, extradata, packets)
        ]

    def weights(self) -> tuple[Pixels, Pixels]:
        return self.index.sizes[self.index.positions], self.index.sizes[self.index.positions]

    def is_transparent(self) -> bool:
        alphas = (each[..., 3] for span in self.split(len(self)) for each in self._samples(span))
        return any(alpha.min() < _OPAQUE * np.iinfo(alpha.dtype).max for alpha in alphas)

    def start_earlier(self, frames: range) -> bool:
        """Some encoders mark keyframes from which the picture takes a while to recover."""
        self._lead = 1
        return frames.start in self._cut_without_lead

    def close(self) -> None:
        self._held.clear()
        self._packets.close()
        self._packets = self._demux()  # which opens nothing until a cut needs it

    @property
    def _is_interlaced(self) -> bool:
        return self.index.is_interlaced or bool(self._parity)

    def _keyframe_for(self, frame: int, lead: int) -> int:
        found = int(np.searchsorted(self.index.key_frames, frame, "right")) - 1 - lead
        return int(self.index.keys[max(found, 0)])

    def _demux(self) -> Generator[tuple[int, Packet]]:
        """A cut may start at any keyframe, so each gets the side data that still holds."""
        index, lasting, keys = self.index, dict[str, bytes](), set(self.index.keys.tolist())
        for position, read in index.packets():
            if not position:
                context = read.stream.codec_context
                self._decoder = video_decoder.describe_decoder(context, index.has_webm_alpha)
            packet = Packet.of(read, int(index.numbers[position]))
            lasting |= {name: packet.side_data[name] for name in packet.side_data.keys() & LASTING}
            packet.side_data.update(lasting if position in keys else {})
            yield position, packet

    def _samples(self, span: range) -> Iterator[Pixels]:
        made = video_decoder.samples_in(self.cut(span)[0], span, self.info, self.index.max_pixels)
        return (samples for _, samples in made)

    def _some_keyframes(self) -> list[int]:
        keys = np.unique(self.index.key_frames[self.index.key_frames < len(self)])
        return list(map(int, keys[:: max(1, -(-len(keys) // _SAMPLES))])) or [0]

    def _pairs(self) -> Iterator[tuple[Pixels, Pixels]]:
        """Some frames, each with the next."""
        keys = self._some_keyframes()
        for start, later in pairwise([*keys, len(self)]):
            stop = min(start + 1 + _SAMPLES // len(keys), later + 1, len(self))
            yield from pairwise(self._samples(range(start, stop)))

    def _hdr_peak(self) -> float:
        spans, info = [range(n, n + 1) for n in self._some_keyframes()], self.info
        if len(spans) < _SAMPLES // 2:  # a short clip's one keyframe may be its darkest
            length = min(len(self), _MOST_DECODED_FOR_HDR)
            spans.append(range(0, length, -(-length // _SAMPLES)))
        samples = (each[..., :3] for span in spans for each in self._samples(span))
        return max(
            (hdr.peak_of(each, info.primaries, info.transfer) for each in samples), default=1
        )

    def _info(self, width: int, height: int) -> StreamInfo:
        index, frame = self.index, self.index.first
        layout, is_first = frame.format, (width, height) == (frame.width, frame.height)
        aspect = index.pixel_aspect if is_first else index.shapes[width, height]
        usual_matrix = BT709 if width >= 1280 or height >= 720 else _BT601  # as players guess
        is_full_range = frame.color_range == ColorRange.JPEG or "yuvj" in layout.name
        return StreamInfo(
            width,
            height,
            float(len(self) / ((self.times[-1] - self.times[0]) * self.time_base)),
            is_deep=layout.components[0].bits > 8,
            may_have_alpha=index.has_webm_alpha or any(part.is_alpha for part in layout.components),
            orientation=_orientation(frame),
            pixel_aspect=(aspect if 1 / 8 <= aspect <= 8 else Fraction(1))
            .limit_denominator(8000)
            .as_integer_ratio(),
            matrix=frame.colorspace if frame.colorspace in _MATRICES else usual_matrix,
            is_full_range=is_full_range and layout.name.startswith("yuv"),
            primaries=BT709 if frame.color_primaries in _UNSTATED else frame.color_primaries,
            transfer=BT709 if frame.color_trc in _UNSTATED else frame.color_trc,
            chroma=_chroma(layout),
        )


def _fit(
    size: tuple[int, int], largest: tuple[int, int], shapes: dict[tuple[int, int], Fraction]
) -> tuple[int, int]:
    """The size to which such a frame is scaled, so that it keeps its shape."""
    width, height = largest
    wider = float(size[0] * shapes[size] / size[1] / (width * shapes[largest] / height))
    if abs(wider - 1) < _SAME_SHAPE:
        return largest
    return max(1, round(width * min(wider, 1))), max(1, round(height / max(wider, 1)))


def _chroma(layout: Any) -> str:
    if len(layout.components) < 3 and not layout.has_palette:
        return "420"  # grey needs no more
    return {(4, 4): "444", (2, 4): "422"}.get(
        (layout.chroma_width(4), layout.chroma_height(4)), "420"
    )


def _orientation(frame: Any) -> int:
    if not (found := side_data(frame, "DISPLAYMATRIX")):
        return 1
    corner = np.frombuffer(found, np.int32)[[0, 1, 3, 4]].astype(float)
    rounded = np.rint(corner / max(np.abs(corner).max(), 1)).astype(int)
    return ORIENTATIONS.get(tuple(rounded.tolist()), 1)
