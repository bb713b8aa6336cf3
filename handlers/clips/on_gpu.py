"""Takes a video's frames to a GPU and back as YUV, which has half the bytes of RGB.

The threads that read and write the clip queue the conversions on the network's own stream. Frames
that are not 8-bit 4:2:0 are converted on the host, as they are without a GPU.
"""

from __future__ import annotations

import io
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange, VideoReformatter
from torch import Tensor

from ..core.model import Options
from ..devices.transfers import download, moved
from ..errors import summarise
from ..images.frames import Frames
from ..images.picture import Picture, Pixels
from . import yuv
from .clip import StreamInfo
from .video_decoder import to_rgb
from .video_writer import KEEPS_ROTATION, NVENC, UNDONE_BY, VideoWriter

logger = logging.getLogger("pixserve")

_MOST_PIXELS = 2**24
"""A frame is converted whole, in floats."""
_TRIAL_SIDE, _MOST_TRIAL_ERROR = 32, 1.0
_NVENC_PIXELS_A_THREAD = 200_000
"""Each segment opens the encoder anew, which is worth it only where x264 has much to do."""
_without_nvenc = set[tuple[torch.device, int, int]]()


@dataclass(frozen=True, eq=False)
class Planes:
    """A decoded frame that is still on the host."""

    samples: Pixels
    colours: yuv.Yuv


class Uploader:
    def __init__(self, info: StreamInfo, device: torch.device) -> None:
        self._info, self._device = info, device
        self._colours: dict[tuple[str, int], yuv.Yuv | None] = {}

    def planes(self, frame: av.VideoFrame) -> Planes | None:
        """None if the host has to convert it."""
        info, key = self._info, (frame.format.name, frame.color_range)
        is_plain = key[0] in {"yuv420p", "yuvj420p"} and info.hdr_peak is None
        if not is_plain or info.is_deep or info.may_have_alpha:
            return None
        if (frame.width, frame.height) != (info.width, info.height) or not _suits(info, info):
            return None
        if key not in self._colours:
            self._colours[key] = self._as_ffmpeg_would(frame)
        colours = self._colours[key]
        return Planes(frame.to_ndarray(), colours) if colours else None

    def frames(self, frame: Planes | Picture) -> Frames:
        if isinstance(frame, Picture):
            return Frames.of(frame)
        rgb = frame.colours.to_rgb(moved(torch.from_numpy(frame.samples), self._device))
        return Frames(_upright(rgb, self._info.orientation))

    def _as_ffmpeg_would(self, frame: av.VideoFrame) -> yuv.Yuv | None:
        """PyAV does not tell where the colour samples lie, but a scaled copy keeps that."""
        trial, info, side = frame.reformat(_TRIAL_SIDE, _TRIAL_SIDE + 2), self._info, _TRIAL_SIDE
        if trial is frame:
            return None
        for plane in trial.planes:
            noise = np.random.default_rng(0).integers(64, 192, plane.buffer_size, np.uint8)
            plane.update(noise.tobytes())
        due = to_rgb(trial, info, side, side + 2, VideoReformatter()).astype(float)
        samples = torch.from_numpy(trial.to_ndarray())
        for siting in yuv.SITINGS:
            way = info.matrix, info.is_full_range, siting
            made = yuv.yuv_for(*way, samples.device).to_rgb(samples)[0].numpy()
            if np.square(made - due).mean() <= _MOST_TRIAL_ERROR:
                return yuv.yuv_for(*way, self._device)
        return None


class GpuVideoWriter(VideoWriter):
    """It encodes each frame while the next is on its way, and so does not wait for the GPU."""

    def __init__(
        self, options: Options, info: StreamInfo, threads: int, device: torch.device
    ) -> None:
        super().__init__(options, info, threads)
        self._device = device
        self._coming: Callable[[], Tensor] | None = None

    def add(self, picture: Any) -> None:
        """It takes `Frames` too."""
        if not self._stream:
            self._choose_encoding(picture)
        frames, info = Frames.of(picture), self._info
        is_plain = frames.alpha is None and self._encoding.pixel_format == "yuv420p"
        if not (frames.rgb.is_cuda and is_plain and _suits(frames, info)):
            self._await(None)
            return super().add(frames.picture())
        rgb = frames.with_depth(torch.uint8).rgb
        if self._format in KEEPS_ROTATION:
            rgb = _upright(rgb, UNDONE_BY.get(info.orientation, info.orientation))
        self._stream = self._stream or self._start(*rgb.shape[1:3])
        coder = self._stream.codec_context
        siting = yuv.CENTRE if self._encoding.has_centred_chroma else yuv.LEFT
        is_full_range = coder.color_range == ColorRange.JPEG
        colours = yuv.yuv_for(int(coder.colorspace), is_full_range, siting, rgb.device)
        return self._await(download(colours.to_planes(rgb)))

    def finish(self) -> list[bytes]:
        self._await(None)
        return super().finish()

    def _await(self, planes: Callable[[], Tensor] | None) -> None:
        earlier, self._coming = self._coming, planes
        if earlier:
            self._encode(av.VideoFrame.from_numpy_buffer(earlier().numpy(), "yuv420p"))

    def _start(self, height: int, width: int) -> Any:
        is_usual = (self._encoding.codec, self._encoding.pixel_format) == ("h264", "yuv420p")
        is_large, key = (
            height * width >= _NVENC_PIXELS_A_THREAD * self._threads,
            (self._device, height, width),
        )
        if is_usual and is_large and key not in _without_nvenc:
            name, options = self._encoder()
            own = {
                "preset": "p4",
                "profile": "high",
                "rc": "constqp",
                "gpu": str(self._device.index),
            }
            try:
                stream = self._open(
                    NVENC, own | {"qp": str(round(float(options["crf"])))}, height, width
                )
            except (av.FFmpegError, ValueError) as error:  # an H100 and an A100 have none
                logger.debug("%s encodes, since NVENC does not: %s", name, summarise(error))
                _without_nvenc.add(key)
                self._container.close()
                self._file = io.BytesIO()
                self._container = av.open(self._file, "w", "matroska")
            else:
                self.notes["Encoder"] = NVENC
                return stream
        return super()._start(height, width)


def _suits(frame: Frames | StreamInfo, info: StreamInfo) -> bool:
    is_even = not (frame.width % 2 or frame.height % 2)
    return is_even and frame.width * frame.height <= _MOST_PIXELS and info.matrix in yuv.MATRICES


def _upright(rgb: Tensor, orientation: int) -> Tensor:
    """As `decode.orientation.upright`, for N×H×W×3."""
    flipped = [1] * (orientation in (3, 4, 7, 8)) + [2] * (orientation in (2, 3, 6, 7))
    rgb = rgb.transpose(1, 2) if orientation > 4 else rgb
    return (rgb.flip(flipped) if flipped else rgb).contiguous()
