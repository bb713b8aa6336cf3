"""Encodes a stream of sound anew, and keeps it in step with the picture."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

_BITS_A_CHANNEL = 80_000
_OPUS_RATE = 48_000
_AAC_RATES = {8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000}
_STANDARD_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}
_JITTER_SECONDS = 0.04


class SoundConverter:
    """Samples follow each other, so a gap in their times is filled and an overlap is dropped."""

    def __init__(self, stream: Any, output: Any, end: float, skips_damage: bool) -> None:
        """No gap is filled past `end`, in seconds."""
        old, is_webm = stream.codec_context, output.format.name == "webm"
        self._rate = old.rate if not is_webm and old.rate in _AAC_RATES else _OPUS_RATE
        self._layout = _STANDARD_LAYOUTS.get(old.channels, "stereo" if old.channels < 6 else "5.1")
        self.new = output.add_stream(
            "libopus" if is_webm else "aac", self._rate, layout=self._layout
        )
        coder = self.new.codec_context
        coder.bit_rate = min(_BITS_A_CHANNEL, 4 * self._rate) * coder.channels
        coder.time_base = Fraction(1, self._rate)
        self._decoder, self._end, self._skips_damage = old, round(end * self._rate), skips_damage
        self._resampler: Any = None
        self._kind: object = None
        self._next = self._surplus = 0
        """The time of the next sample, and how many are to be dropped before it."""
        self.heard = self.skipped = 0

    def __call__(self, packet: Any) -> Iterator[Any]:
        try:
            frames = self._decoder.decode(packet)
        except av.FFmpegError:
            if not self._skips_damage:
                raise
            frames, self.skipped = [], self.skipped + 1
        for frame in frames:
            yield from () if frame.time is None else self._move_to(round(frame.time * self._rate))
            yield from self._resampled(frame)
            self.heard += 1
        if packet is None:
            yield from self._resampled(None)
            yield from self.new.encode(None)

    def _move_to(self, time: int) -> Iterator[Any]:
        self._next, jitter = self._next if self.heard else time, _JITTER_SECONDS * self._rate
        self._surplus = self._next - time if time < self._next - jitter else 0
        gap = min(time, self._end) - self._next
        for start in range(0, gap if gap > jitter else 0, self._rate):
            shape = self.new.codec_context.channels, min(self._rate, gap - start)
            yield from self._encoded(np.zeros(shape, "f4"))

    def _resampled(self, frame: Any) -> Iterator[Any]:
        """A broadcast changes between stereo and surround, which one resampler cannot follow."""
        kind = frame and (frame.format.name, frame.layout.name, frame.sample_rate)
        made = self._resampler.resample(None) if self._kind and kind != self._kind else []
        if kind != self._kind:
            self._kind, self._resampler = kind, av.AudioResampler("fltp", self._layout, self._rate)
        for each in filter(None, made + (self._resampler.resample(frame) if frame else [])):
            yield from self._encoded(each.to_ndarray()[:, self._surplus :])
            self._surplus = max(0, self._surplus - each.samples)

    def _encoded(self, samples: Any) -> Iterator[Any]:
        if samples.size:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self._layout)
            frame.sample_rate, frame.time_base = self._rate, Fraction(1, self._rate)
            frame.pts, self._next = self._next, self._next + frame.samples
            yield from self.new.encode(frame)
