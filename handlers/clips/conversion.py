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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import IO

from ..blobs import framing, sniff
from ..blobs.framing import Head
from ..core.limits import Limits
from ..core.model import Model, Options, Usage, Values
from ..core.options import NO_TRIM_IN_CLIPS
from ..core.stream import INTERPOLATES, Reach
from ..errors import BadRequest, FileError, InferenceError, PixserveError, TooLarge
from ..host.files import cache_folder, write_atomically, writing
from ..host.machine import usable_cores
from ..images.encode import MEDIA_TYPES
from ..scheduling.work import Work
from . import animation_writer
from .animation_reader import Animation
from .clip import NO_ROOM, Clip, damaged
from .encodings import check_codec
from .formats import VIDEO_TYPES, moving_format, need_pyav, runs_every_frame
from .pages import Pages
from .reel import course_of
from .rendering import check_size, render
from .retiming import retimed, segments_of

FORMAT_VERSION = 3
"""Of a finished segment's file. One of a later version is made again. So is an earlier one for a
video, whose encoding has changed, or of frames that are now mended. In version 1, the frames for an
AVIF were always PNGs, and those are still joined."""

_MOST_IN_A_FORMAT = dict.fromkeys(["webp", "avif", "tiff"], 2**32 - 2**24)
"""Their offsets have 32 bits."""
_MARGIN = 1.1
"""By which a result's expected size must pass its limit."""

_SEGMENT_PIXELS = {True: 2**27, False: 2**24}
"""By whether both the source and the result are videos. Stills take far more room."""


@dataclass(frozen=True)
class Segment:
    content: bytes
    share: float
    """Of the whole clip's frames."""
    left: int
    """How many more could be taken now."""


class Conversion:
    """Several threads may take and keep segments at once.

    If the disk is full, `keep` and `join` raise that `OSError`, and may be called again.
    """

    def __init__(
        self, file: IO[bytes], folder: Path, options: Options, limits: Limits, recipe: str = ""
    ) -> None:
        """`recipe` must change with anything that the result depends on, if `folder` is reused."""
        self._folder, self._options, self._lock = folder, options, threading.Lock()
        check_codec(options)
        options.check_format()
        self._clip = clip = _open(file, options, limits)
        is_whole = runs_every_frame(options) if clip.is_video else options.frames != "first"
        self._taken = len(clip) if is_whole else 1
        is_sized = options.format == "tiff" or (options.output_width and options.output_height)
        self._is_in_time = self._taken > 1 and not isinstance(clip, Pages)
        if options.trim and self._is_in_time:
            raise BadRequest(NO_TRIM_IN_CLIPS)
        if options.target_bytes and self._taken > 1:
            raise BadRequest(
                f"The option target_bytes is for a still picture, and this has {self._taken:,} "
                "frames. Give `quality` instead, or ask for frames=first."
            )
        if not ((clip.has_one_size and not options.trim) or is_sized or self._taken == 1):
            raise BadRequest(
                f"The TIFF's pages differ in size, and those of {options.format} cannot. Ask for "
                "tiff or frames=first, or give output_width and output_height."
            )
        self._is_animated = options.format not in MEDIA_TYPES or self._taken > 1
        self._limits, self._own_recipe = limits, recipe
        self._most_bytes = _MOST_IN_A_FORMAT.get(options.format, 2**63)
        self._remedy, self._weights = "ask for mp4", cache(clip.weights)
        self._plan([INTERPOLATES if options.fps and self._is_in_time else Reach()])
        if options.format in {"mov", "mkv"} and clip.info.may_have_alpha:  # it decides the codec
            clip.info = replace(clip.info, may_have_alpha=clip.is_transparent())
        self._resume()
        if options.format in VIDEO_TYPES and not self._resumed:
            from . import video_writer

            video_writer.try_tracks(options, clip)

    def _plan(self, stages: list[Reach]) -> None:
        """Divides the result's frames into segments. The first reply may name other stages."""
        clip, options, limits = self._clip, self._options, self._limits
        self._stages, self._timed, self._places = stages, clip, None
        self._is_sequential = bool(options.smoothing) or any(s.is_recurrent for s in stages)
        if any(each.interpolates for each in stages):
            self._timed, self._places = retimed(clip, options, limits)
        self._count = self._taken if self._places is None else len(self._places)
        width, height = clip.info.width, clip.info.height
        limits.admit(width, height, limits.max_side(options.max_side), self._count)
        pixels = _SEGMENT_PIXELS[clip.is_video and options.format in VIDEO_TYPES]
        most = max(1, min(limits.settings.segment_frames, pixels // (width * height)))
        ranges = clip.split(most) if self._taken > 1 else [range(1)]
        if self._places is not None:
            ranges = segments_of(ranges, self._places, most)
        text = ascii((self._own_recipe, options, ranges))
        text += ascii(stages) if self._is_sequential or stages != [Reach()] else ""
        self._recipe = hashlib.sha256(text.encode()).hexdigest()
        self._ranges = {frames.start: frames for frames in ranges}
        self._before = {frames.stop: frames.start for frames in ranges}
        self._finished: dict[int, Head] = {}
        self._waiting = dict.fromkeys(self._ranges)
        self._finished_frames = self._stored_bytes = 0

    def _resume(self) -> None:
        format, found, usable = self._options.format, list[tuple[Head, int]](), 0
        oldest = FORMAT_VERSION if format in VIDEO_TYPES or self._clip.notes else 1
        for start in self._ranges:
            with suppress(OSError, EOFError, ValueError), self._path(start).open("rb") as saved:
                head, blocks = framing.read(saved)
                is_readable = head.get("version") in range(oldest, FORMAT_VERSION + 1)
                if is_readable and head["recipe"] == self._recipe:
                    is_bulkier = head["version"] == 1 and format == "avif"
                    found.append((head, 0 if is_bulkier else sum(map(len, blocks[1:]))))
                    usable = len(found) if blocks[0] or not self._is_sequential else usable
                    continue
            if self._is_sequential:  # it can go on only from an unbroken row that ends in memory
                break
        for head, size in found[:usable]:
            self._record(head, size)
        self._resumed = self._finished_frames

    @property
    def done(self) -> float:
        """The share of the frames that are in finished segments."""
        return self._finished_frames / self._count

    @property
    def size(self) -> tuple[int, int]:
        """That of the result's first frame, once `done` is 1."""
        width, height = next(
            head["size"] for _, head in sorted(self._finished.items()) if head["size"]
        )
        return width, height

    def limit_result(self, most_bytes: int, remedy: str) -> None:
        """`keep` then stores no segment that shows the result to be larger, and raises `TooLarge`.

        `remedy` is what lifts the limit, as the end of a sentence.
        """
        if most_bytes < self._most_bytes:
            self._most_bytes, self._remedy = most_bytes, remedy

    def take(self) -> Segment | None:
        """The next segment, or None if all are taken. With memory, each waits for the last."""
        with self._lock:
            if not self._waiting:
                return None
            frames, carried = self._ranges[next(iter(self._waiting))], b""
            if self._is_sequential and frames.start:
                if self._before[frames.start] not in self._finished:
                    return None
                carried = self._blocks(self._before[frames.start])[0]
            cut, course = self._course(frames)
            content = self._clip.cut(cut)
            del self._waiting[frames.start]
            head = {
                "version": FORMAT_VERSION,
                "recipe": self._recipe,
                "range": (frames.start, frames.stop),
                "info": asdict(self._clip.info),
                "rate": self._rate,
                "is_video": self._clip.is_video,
                "options": asdict(self._options),
                "is_animated": self._is_animated,
                "is_in_time": self._is_in_time,
            }
            share, left = len(frames) / self._count, len(self._waiting) * (not self._is_sequential)
        return Segment(framing.pack(head | course, [carried, *content]), share, left)

    def keep(self, finished: bytes, on_write: Callable[[Path], None] = lambda _: None) -> int:
        """Stores what `render` returned. This may put segments back among those to take.

        Returns the bytes that it has freed on disk. `on_write` is given each file that it changes.
        """
        head, blocks = framing.unpack(finished)
        start, size = head["range"][0], sum(map(len, blocks[1:]))
        with self._lock:
            if head["recipe"] != self._recipe:  # it was taken before the stages were known
                return 0
            if "stages" in head:
                self._plan([Reach(**each) for each in head["stages"]])
                self._resume()
                return 0
            if head["is_late"] and self._clip.start_earlier(self._course(self._ranges[start])[0]):
                self._waiting = dict.fromkeys(sorted([*self._waiting, start]))
                return 0
            self._foresee(start, size)
            try:
                with write_atomically(self._path(start)) as file:
                    file.write(finished)
            except FileError as error:
                self._waiting = dict.fromkeys(sorted({*self._waiting, start}))
                raise error.__cause__ or error from None
            self._record(head, size)
            on_write(self._path(start))
            if freed := self._is_sequential and start and self._drop_memory(self._before[start]):
                on_write(self._path(self._before[start]))
            return int(freed)

    def run(self, model: Model, inputs: Values, usage: Usage) -> Work[None]:
        """Does every segment in this process."""
        while segment := self.take():
            span = self.done, self.done + segment.share
            self.keep((yield from render(segment.content, model, inputs, usage, span)))

    def join(self, target: Path) -> dict[str, str]:
        """Writes the result, once `done` is 1, and returns notes for the caller."""
        self._clip.close()
        heads = [head for start in self._ranges if (head := self._finished[start])["frames"]]
        if not heads:
            raise damaged("a video", "none of its frames can be decoded")
        size, notes = self.size, dict(self._clip.notes)
        for head in heads:
            check_size(size, tuple(head["size"]), self._options.format)
            notes |= head["notes"]
        if any(head["is_smoothed"] for head in heads):
            notes.pop("Smoothing", None)
        try:
            notes |= self._write(target, heads)
            if (written := target.stat().st_size) > self._most_bytes:
                raise self._too_large(f"has {written:,}")
        except BaseException:
            target.unlink(missing_ok=True)
            raise
        if self._options.metadata == "keep" and not (
            self._clip.is_video and self._options.format in VIDEO_TYPES
        ):
            notes["Metadata"] = "of clips, only a video that stays a video keeps it"
        return notes | self._counts(heads)

    def close(self) -> None:
        self._clip.close()

    def _course(self, frames: range) -> tuple[range, Head]:
        return course_of(self._stages, frames, self._taken, self._places, self._is_sequential)

    def _drop_memory(self, start: int) -> int:
        """Only the latest is needed, and a network's may dwarf its segment's frames."""
        with suppress(FileError, OSError), self._path(start).open("rb") as saved:
            head, (memory, *content) = framing.read(saved)
            with write_atomically(self._path(start)) as file:
                file.write(framing.pack(head, [b"", *content]))
            return len(memory)
        return 0

    def _foresee(self, start: int, size: int) -> None:
        """Raises if the result will pass its limit, judging by this segment and those before."""
        if start in self._finished:
            return
        frames, stored = self._finished_frames + len(self._ranges[start]), self._stored_bytes + size
        most, expected = _MARGIN * self._most_bytes, stored * self._count / frames
        if expected > most >= stored:  # but the other frames may be plainer than these
            shown = slice(None) if self._places is None else self._places.astype(int)
            least, highest = (each[shown] for each in self._weights())
            done = [n for first in [*self._finished, start] for n in self._ranges[first]]
            share = highest[done].sum() / (highest[done].sum() + least.sum() - least[done].sum())
            # A codec's size follows the motion, which the weights of stills do not show.
            is_blind = self._options.format in {"avif", *VIDEO_TYPES} and not self._clip.is_video
            expected = stored if is_blind else min(expected, stored / share)
        if expected > most:
            raise self._too_large(f"would have about {round(expected):,}")

    def _too_large(self, size: str) -> TooLarge:
        return TooLarge(
            f"The {self._options.format} of {self._count:,} frames {size} bytes, over the limit of "
            f"{self._most_bytes:,}. Ask for a smaller `max_side`, or {self._remedy}."
        )

    def _write(self, target: Path, heads: list[Head]) -> dict[str, str]:
        options = self._options
        if options.format in VIDEO_TYPES:
            return self._write_video(target, heads)

        def files() -> Iterator[bytes]:
            for head in heads:
                yield from self._blocks(head["range"][0])[1:]

        with target.open("w+b") as file:
            if not self._is_animated:
                file.write(next(files()))
                return {}
            frames = [number for head in heads for number in head["frames"]]
            has_alpha = any(head["has_alpha"] for head in heads)
            stills = animation_writer.Stills(
                self._timed, frames, files, self.size, has_alpha, options.quality
            )
            notes = animation_writer.join(file, options.format, stills)
        return notes | ({"Streams": "an animation holds no sound"} if self._clip.has_sound else {})

    def _write_video(self, target: Path, heads: list[Head]) -> dict[str, str]:
        from . import video_writer

        def segments(without_nvenc: bool) -> Iterator[tuple[list[int], bytes]]:
            for head in heads:
                content = self._blocks(head["range"][0])[1]
                if without_nvenc and "Encoder" in head["notes"]:
                    info = replace(self._clip.info, rate=self._rate)
                    writer = video_writer.VideoWriter(self._options, info, usable_cores())
                    writer.add_segment(content)
                    (content,) = writer.finish()
                yield head["frames"], content

        join = partial(video_writer.join, target, self._options, self._timed)
        if not any("Encoder" in head["notes"] for head in heads):
            return join(segments(False))
        with suppress(InferenceError):  # another machine had no NVENC, or another kind
            return join(segments(False))
        return join(segments(True)) | {"Encoder": "libx264"}

    @property
    def _rate(self) -> float:
        return self._clip.info.rate * (len(self._timed) / len(self._clip))

    def _counts(self, heads: list[Head]) -> dict[str, str]:
        made, computed = (sum(len(h["frames"]) for h in heads), sum(h["computed"] for h in heads))
        notes = {
            "Frames": str(made) if self._taken == len(self._clip) else f"first of {len(self._clip)}"
        }
        if made < self._count:
            notes["Frames"] += f" ({self._count - made} further packets held no picture)"
        if computed < made:
            notes["Repeats"] = f"{made - computed} of the frames, which were not computed again"
        if cuts := sum(head.get("cuts", 0) for head in heads):
            notes["Cuts"] = str(cuts)
        return notes | ({"Resumed": f"after {self._resumed} frames"} if self._resumed else {})

    def _record(self, head: Head, size: int) -> None:
        """If the model was replaced meanwhile, what the old one made is done again."""
        other = next(iter(self._finished.values()), head)
        if other["model"] != head["model"]:
            self._waiting = dict.fromkeys(sorted([*self._waiting, *self._finished]))
            self._finished, self._finished_frames, self._stored_bytes = {}, 0, 0
        start = head["range"][0]
        if self._is_sequential and start and self._before[start] not in self._finished:
            self._waiting = dict.fromkeys(sorted({*self._waiting, start}))  # its memory was stale
            return
        if start not in self._finished:
            self._finished_frames += len(self._ranges[start])
            self._stored_bytes += size
        self._finished[start] = head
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
            with (
                naming_a_full_disk(folder, FileError),
                closing(Conversion(file, folder, options, limits, recipe)) as conversion,
            ):
                yield conversion
        except BaseException as error:
            (folder / "result").unlink(missing_ok=True)
            if isinstance(error, BadRequest) or not any(folder.glob("*.segment")):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def naming_a_full_disk(folder: Path, kind: type[PixserveError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise kind(
            f"Cannot write the clip's segments or its result in {folder}: "
            f"{os.strerror(error.errno)}. Make room there, and try again."
        ) from error


def admit_file(source: Path, limits: Limits) -> None:
    """Refuses a file past its limit before it is read. `converting` reports one that cannot be."""
    with suppress(OSError):
        if source.is_file():
            with source.open("rb") as file:
                _admit(file, limits)


def _admit(file: IO[bytes], limits: Limits) -> bool:
    """Returns whether it is a video."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    is_video = bool(sniff.video_format(file.read(1024)))
    (limits.admit_video_bytes if is_video else limits.admit_bytes)(size)
    return is_video


def _open(file: IO[bytes], options: Options, limits: Limits) -> Clip:
    is_video, max_side = _admit(file, limits), limits.max_side(options.max_side)
    if is_video or options.format in VIDEO_TYPES:
        need_pyav()
    if is_video:
        from .video_reader import Video

        return Video(file, limits, max_side)
    file.seek(0)
    if moving_format(data := file.read()) == "tiff":
        return Pages(data, limits, max_side)
    return Animation(data, limits, max_side, for_video=options.format in VIDEO_TYPES)
