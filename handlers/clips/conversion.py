"""One clip on its way to its result. Finished segments wait in a folder, so it can resume.

Whoever drives a conversion takes segments from it, has `rendering.render` run on each, here or in a
worker, gives them back, and finally joins them. It needs no model, and does not import torch.
"""

from __future__ import annotations

import fcntl
import hashlib
import io
import os
import shutil
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from ..core import framing, sniff
from ..core.files import cache_folder, write_atomically, writing
from ..core.framing import Head
from ..core.limits import Limits
from ..core.model import Call, Model, Options, Usage, Values
from ..errors import BadRequest, FileError
from ..images.encode import MEDIA_TYPES
from . import animation_writer
from .animation_reader import Animation
from .clip import Clip, damaged
from .formats import VIDEO_TYPES, need_pyav, runs_every_frame
from .rendering import check_size, render

FORMAT_VERSION = 1
"""Of a finished segment's file. One of another version is made again."""

_SEGMENT_PIXELS = {True: 2**27, False: 2**24}
"""By whether both the source and the result are videos. Stills take far more room."""


@dataclass(frozen=True)
class Segment:
    content: bytes
    share: float
    """Of the whole clip's frames."""


class Conversion:
    """Several threads may take and keep segments at once."""

    def __init__(
        self, file: IO[bytes], folder: Path, options: Options, limits: Limits, recipe: str = ""
    ) -> None:
        """`recipe` must change with anything that the result depends on, if `folder` is reused."""
        self._folder, self._options, self._lock = folder, options, threading.Lock()
        self._clip = clip = _open(file, options, limits)
        self._count = len(clip) if runs_every_frame(options) else 1
        limits.admit(
            clip.look.width, clip.look.height, limits.max_side(options.max_side), self._count
        )
        self._is_animated = options.format not in MEDIA_TYPES or self._count > 1
        pixels = _SEGMENT_PIXELS[clip.is_video and options.format in VIDEO_TYPES]
        most = min(limits.settings.segment_frames, pixels // (clip.look.width * clip.look.height))
        ranges = clip.split(max(most, 1)) if self._count > 1 else [range(1)]
        self._recipe = hashlib.sha256(ascii((recipe, options, ranges)).encode()).hexdigest()
        self._ranges = {frames.start: frames for frames in ranges}
        self._before = {frames.stop: frames.start for frames in ranges}
        self._finished: dict[int, Head] = {}
        self._waiting = dict.fromkeys(self._ranges)
        self._finished_frames = 0
        for start in self._ranges:
            with suppress(OSError, EOFError, ValueError), self._path(start).open("rb") as saved:
                head = framing.read(saved)[0]
                if (head.get("version"), head.get("recipe")) == (FORMAT_VERSION, self._recipe):
                    self._record(head)
        self._resumed = self._finished_frames
        if options.format in VIDEO_TYPES and not self._resumed:
            from . import video_writer

            video_writer.try_tracks(options.format, clip)

    @property
    def done(self) -> float:
        """The share of the frames that are in finished segments."""
        return self._finished_frames / self._count

    def take(self) -> Segment | None:
        """The next segment, or None if all are taken. With smoothing, each waits for the last."""
        with self._lock:
            if not self._waiting:
                return None
            frames, carried = self._ranges[next(iter(self._waiting))], b""
            if self._options.smoothing and frames.start:
                if self._before[frames.start] not in self._finished:
                    return None
                carried = self._blocks(self._before[frames.start])[0]
            content = self._clip.cut(frames)
            del self._waiting[frames.start]
        head = {
            "version": FORMAT_VERSION,
            "recipe": self._recipe,
            "range": (frames.start, frames.stop),
            "look": asdict(self._clip.look),
            "is_video": self._clip.is_video,
            "options": asdict(self._options),
            "is_animated": self._is_animated,
        }
        return Segment(framing.pack(head, [carried, *content]), len(frames) / self._count)

    def keep(self, finished: bytes) -> None:
        """Stores what `render` returned. This may put segments back among those to take."""
        head = framing.read(io.BytesIO(finished), head_only=True)[0]
        start = head["range"][0]
        with self._lock:
            if head["frames"][:1] != [start] and self._clip.start_earlier(self._ranges[start]):
                self._waiting = dict.fromkeys(sorted([*self._waiting, start]))
                return
            with write_atomically(self._path(start)) as file:
                file.write(finished)
            self._record(head)

    def run(self, model: Model, inputs: Values, usage: Usage) -> Generator[Call, Values, None]:
        """Does every segment in this process. It yields a call for each frame, as `render` does."""
        while segment := self.take():
            span = self.done, self.done + segment.share
            self.keep((yield from render(segment.content, model, inputs, usage, span)))

    def join(self, target: Path) -> dict[str, str]:
        """Writes the result, once `done` is 1, and returns notes for the caller."""
        self._clip.close()
        heads = [head for start in self._ranges if (head := self._finished[start])["frames"]]
        if not heads:
            raise damaged("a video", "none of its frames can be decoded")
        size, notes = tuple(heads[0]["size"]), dict(self._clip.notes)
        for head in heads:
            check_size(size, tuple(head["size"]))
            notes |= head["notes"]
        if any(head["is_smoothed"] for head in heads):
            notes.pop("Smoothing", None)
        with writing(target):
            notes |= self._write(target, heads)
        if self._options.metadata == "keep" and not (
            self._clip.is_video and self._options.format in VIDEO_TYPES
        ):
            notes["Metadata"] = "of clips, only a video that stays a video keeps it"
        return notes | self._counts(heads)

    def close(self) -> None:
        self._clip.close()

    def _write(self, target: Path, heads: list[Head]) -> dict[str, str]:
        options = self._options
        if options.format in VIDEO_TYPES:
            from . import video_writer

            segments = ((head["frames"], self._blocks(head["range"][0])[1]) for head in heads)
            keeps = options.metadata == "keep"
            return video_writer.join(target, options.format, self._clip, segments, keeps)

        def files() -> Iterator[bytes]:
            for head in heads:
                yield from self._blocks(head["range"][0])[1:]

        with target.open("w+b") as file:
            if not self._is_animated:
                file.write(next(files()))
                return {}
            frames = [number for head in heads for number in head["frames"]]
            size, has_alpha = tuple(heads[0]["size"]), any(head["has_alpha"] for head in heads)
            stills = animation_writer.Stills(
                self._clip, frames, files, size, has_alpha, options.quality
            )
            notes = animation_writer.join(file, options.format, stills)
        return notes | ({"Streams": "an animation holds no sound"} if self._clip.has_sound else {})

    def _counts(self, heads: list[Head]) -> dict[str, str]:
        made, computed = (sum(len(h["frames"]) for h in heads), sum(h["computed"] for h in heads))
        notes = {
            "Frames": str(made) if self._count == len(self._clip) else f"first of {len(self._clip)}"
        }
        if made < self._count:
            notes["Frames"] += f" ({self._count - made} further packets held no picture)"
        if computed < made:
            notes["Repeats"] = f"{made - computed} of the frames, which were not computed again"
        return notes | ({"Resumed": f"after {self._resumed} frames"} if self._resumed else {})

    def _record(self, head: Head) -> None:
        """If the model was replaced meanwhile, what the old one made is done again."""
        other = next(iter(self._finished.values()), head)
        if other["model"] != head["model"]:
            self._waiting = dict.fromkeys(sorted([*self._waiting, *self._finished]))
            self._finished, self._finished_frames = {}, 0
        start = head["range"][0]
        self._finished[start] = head
        self._finished_frames += len(self._ranges[start])
        self._waiting.pop(start, None)

    def _blocks(self, start: int) -> list[bytes]:
        with self._path(start).open("rb") as file:
            return framing.read(file)[1]

    def _path(self, start: int) -> Path:
        return self._folder / f"{start:08}.segment"


def folder_beside(target: Path) -> Path:
    """Where the segments of a result wait. A device, such as /dev/null, has no room beside it."""
    name = (
        f".{target.name[:50]}.{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}.segments"
    )
    return (cache_folder() if target.exists() and not target.is_file() else target.parent) / name


@contextmanager
def converting(
    source: Path, folder: Path, options: Options, limits: Limits, recipe: str
) -> Iterator[Conversion]:
    """Removes `folder` afterwards, unless another try could go on from the segments in it."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(source.open("rb"))
        except OSError as error:
            raise FileError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError("Another run is making this result. Wait, or choose another.") from None
        try:
            with closing(Conversion(file, folder, options, limits, recipe)) as conversion:
                yield conversion
        except BaseException as error:
            (folder / "result").unlink(missing_ok=True)
            if isinstance(error, BadRequest) or not any(folder.glob("*.segment")):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


def _open(file: IO[bytes], options: Options, limits: Limits) -> Clip:
    size, max_side = file.seek(0, io.SEEK_END), limits.max_side(options.max_side)
    file.seek(0)
    is_video = sniff.video_format(file.read(1024))
    if is_video or options.format in VIDEO_TYPES:
        need_pyav()
    if is_video:
        from .video_reader import Video

        limits.admit_video_bytes(size)
        return Video(file, limits, max_side)
    limits.admit_bytes(size)
    file.seek(0)
    return Animation(file.read(), limits, max_side, for_video=options.format in VIDEO_TYPES)
