"""Refuses what is too large, from a file's size and header alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import TooLarge
from .settings import Settings
from .traits import Traits

_LONGEST_SIDE = 100_000
"""A band is at least a few whole rows, and planning takes longer with every row."""
_SAFE_SHARE = 0.7
"""Of a time limit, when advising a size: the estimate is rough."""


@dataclass(frozen=True)
class Pace:
    """For a platform that cuts requests off."""

    seconds_a_pixel: float
    most_seconds: int
    remedy: str


@dataclass
class Limits:
    settings: Settings
    traits: Traits
    pace: Pace | None = None
    on_admit: Callable[[int, int], None] = lambda *_: None
    """Gets the pixels that an admitted picture will take with its result, and those to compute."""

    def max_side(self, asked: int | None) -> int | None:
        return min(filter(None, (asked, self.settings.max_side)), default=None)

    def admit_bytes(self, size: int) -> None:
        if size > self.settings.max_bytes:
            raise TooLarge(
                f"The file has {size:,} bytes, over the limit of {self.settings.max_bytes:,}. "
                "Send it as JPEG, or raise the setting `max_bytes`."
            )

    def admit_video_bytes(self, size: int) -> None:
        if size > self.settings.max_video_bytes:
            raise TooLarge(
                f"The video has {size:,} bytes, over the limit of "
                f"{self.settings.max_video_bytes:,}. Split it, or raise `max_video_bytes`."
            )

    def admit_clip(self, frames: int, seconds: float) -> None:
        settings = self.settings
        if frames > settings.max_frames:
            raise TooLarge(
                f"The clip has over {settings.max_frames:,} frames. Split it, or raise the "
                "setting `max_frames`."
            )
        if seconds > settings.max_clip_seconds:
            raise TooLarge(
                f"The clip lasts {seconds:,.1f} s, over the limit of "
                f"{settings.max_clip_seconds:,} s. Split it, or raise `max_clip_seconds`."
            )

    def admit_result(self, width: int, height: int) -> None:
        """For a size that a request asks for."""
        most = self.settings.max_output_pixels
        if width * height > most or max(width, height) > _LONGEST_SIDE:
            raise TooLarge(
                f"The result would be {width}x{height}, and the limits are {most:,} pixels and "
                f"{_LONGEST_SIDE:,} a side. Ask for a smaller one, or raise `max_output_pixels`."
            )

    def admit(self, width: int, height: int, max_side: int | None, frames: int = 1) -> None:
        settings, scale = self.settings, self.traits.scale
        if width * height > settings.max_pixels:
            raise TooLarge(
                f"The image is {width}x{height}, {width * height:,} pixels, over the limit of "
                f"{settings.max_pixels:,}. Send a smaller one, or raise the setting `max_pixels`."
            )
        if max(width, height) > _LONGEST_SIDE:
            raise TooLarge(
                f"The image is {width}x{height}, and no side may be over {_LONGEST_SIDE:,}. "
                "Send it in parts."
            )
        shrink = min(1, (max_side or max(width, height)) / max(width, height, 1))
        # Padding counts: a strip one pixel high may be run hundreds of pixels high.
        tall, wide = self.traits.padded(round(height * shrink), round(width * shrink))

        def side_for(share: float) -> int:
            return max(1, int(max(tall, wide) * share**0.5) - self.traits.multiple)

        if (made := tall * wide * scale**2) > settings.max_output_pixels:
            raise TooLarge(
                f"The result would be {wide * scale}x{tall * scale}, over the limit of "
                f"{settings.max_output_pixels:,} pixels. Ask for ",
                " or less, or raise the setting `max_output_pixels`.",
            ).fits_at(side_for(settings.max_output_pixels / made), max(width, height))
        needed = frames * tall * wide * self.pace.seconds_a_pixel if self.pace else 0
        if self.pace and needed > self.pace.most_seconds:
            what = "image" if frames == 1 else f"clip of {frames:,} frames"
            raise TooLarge(
                f"A {wide}x{tall} {what} takes about {needed:.0f} s here, and this endpoint cuts "
                f"requests off at {self.pace.most_seconds} s. Ask for "
                f"max_side={side_for(_SAFE_SHARE * self.pace.most_seconds / needed)} or less, or "
                f"{self.pace.remedy}."
            )
        self.on_admit(width * height + made, tall * wide)
