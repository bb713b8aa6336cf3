"""Decides which files to run and where each result goes, before anything is written."""

from __future__ import annotations

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from ..archiver.model import PathLike
from ..client.payloads import portable
from ..handlers.clips import formats
from ..handlers.clips.formats import BY_SUFFIX, SUFFIXES, VIDEO_SUFFIXES
from ..handlers.core import sniff
from ..handlers.core.files import stamp
from ..handlers.core.model import Options
from ..handlers.errors import FileError
from ..handlers.images import decode
from ..handlers.wire.options import Names, parse_options
from .journal import Journal
from .s3 import SCHEME, S3Journal, S3Object

Place = Path | S3Object

logger = logging.getLogger("pixserve")


@dataclass(frozen=True)
class Job:
    source: Place
    target: Place
    format: str = "png"
    is_clip: bool = False

    @property
    def size(self) -> int:
        if isinstance(self.source, S3Object):
            return self.source.size
        return (stamp(self.source) or [0])[0]


@dataclass(frozen=True)
class JobPlan:
    jobs: list[Job]
    options: Options
    journal: Journal | S3Journal | None = None
    """Only a folder of results has one."""
    params: Mapping[str, object] = field(default_factory=dict)
    """The model's further inputs, and the options besides the format and the quality."""

    def other_names(self, target: Place) -> Iterator[str]:
        """What a file that is in a result's way may be renamed to: a.kept-1.png, and so on."""
        name = Path(target.name)
        names = (f"{name.stem}.kept-{serial}{name.suffix}" for serial in count(1))
        return (other for other in names if _folded(Path(other)) not in self._result_names)

    @cached_property
    def _result_names(self) -> set[str]:
        return {_folded(Path(job.target.name)) for job in self.jobs}


def plan_jobs(
    inputs: Sequence[PathLike],
    output: str,
    format: str | None,
    quality: int | None,
    params: Mapping[str, object] | None = None,
    takes_clips: bool = True,
) -> JobPlan:
    """Without `takes_clips`, every file goes to the model as it is."""
    frames = Names().sort(params or {})[0].get("frames")
    frames = frames if str(frames).lower() in {"all", "first"} else None  # else a model's own input

    def job_for(source: Place, target: Place, format: str | None) -> Job:
        options = parse_options({"format": format, "frames": frames})
        if not takes_clips or options.format == "json":
            return Job(source, target, options.format)
        may_move = formats.runs_every_frame(options) or _suffix(source) not in decode.SUFFIXES
        head = _head(source) if may_move or isinstance(source, Path) else b""  # S3 is slow to ask
        moving = formats.moving_format(head)
        if not format and (own := formats.default_format(moving, options.frames)):
            options = replace(options, format=own)
        return Job(source, target, options.format, formats.is_clip(moving, options))

    sources, out = [_place(os.fspath(path)) for path in inputs], _place(output)
    only = sources[0] if len(sources) == 1 else None
    names_a_file = isinstance(out, Path) and not out.is_dir() and not output.endswith(os.sep)
    if isinstance(only, Path) and not only.is_dir() and isinstance(out, Path) and names_a_file:
        if not only.exists():
            raise FileError(f"There is no file {only}. Check the path.")
        by_suffix = BY_SUFFIX.get(out.suffix.lower())
        if not (format or by_suffix or not out.suffix):
            raise FileError(f"Cannot write a {out.suffix} file. Use one of {', '.join(BY_SUFFIX)}.")
        job = job_for(only, out, format or by_suffix)
        plan = JobPlan([job], _options(job.format, quality))
    else:
        if _is_file(out):
            raise FileError(f"These inputs need a folder for their results, not the file {out}.")
        options = _options(format, quality)
        journal = Journal(out) if isinstance(out, Path) else S3Journal(out)
        found = {path.resolve(): (path, name) for path, name in _images(sources, out, journal)}
        # A camera's folder holds both, and its videos could take days.
        wants_videos = takes_clips and (frames or options.format in formats.ONLY_FOR_CLIPS)
        videos = {path for path, _ in found.values() if _suffix(path) in VIDEO_SUFFIXES}
        unwanted = set() if wants_videos else videos - set(sources)
        advice = f"To run the {len(unwanted)} videos too, add `--param frames=all`."
        images = [
            (job_for(path, out, format), name)
            for path, name in found.values()
            if path not in unwanted
        ]
        if not images:
            places = ", ".join(map(str, sources))
            raise FileError(f"There are no images in {places}. {advice * bool(unwanted)}".strip())
        if unwanted and takes_clips:
            logger.warning("%s", advice)
        plan = JobPlan(_named(images, out), options, journal)
    _protect_inputs(plan.jobs)
    return replace(plan, params={name: portable(v) for name, v in (params or {}).items()})


def _place(text: str) -> Place:
    return S3Object.parse(text) if text.startswith(SCHEME) else Path(text)


def _is_file(out: Place) -> bool:
    if isinstance(out, S3Object):
        return _suffix(out) in BY_SUFFIX
    return out.is_file() or (_suffix(out) in BY_SUFFIX and not out.is_dir())


def _suffix(place: Place) -> str:
    return Path(place.name).suffix.lower()


def _head(source: Place) -> bytes:
    """Empty for a file that cannot be read, which then fails as a job."""
    if isinstance(source, S3Object):
        return source.head(formats.HEAD_BYTES)
    if source.is_file():  # a pipe could be read only once
        with suppress(OSError), source.open("rb") as file:
            head = file.read(4096)
            return head + file.read(
                formats.HEAD_BYTES if b"IDAT" not in head and head[1:4] == b"PNG" else 0
            )
    return b""


def _options(format: str | None, quality: int | None) -> Options:
    return parse_options({"format": format, "quality": quality})


def _images(
    sources: list[Place], out: Place, journal: Journal | S3Journal
) -> Iterator[tuple[Place, Path]]:
    """Each image, and its place within the output folder."""
    for source in sources:
        if isinstance(source, S3Object):
            yield from (found for found in source.images() if not journal.wrote(found[0]))
            continue
        if not source.is_dir():
            yield source, Path(source.name)
            continue
        unreadable: list[OSError] = []
        for folder, inner, names in os.walk(source, onerror=unreadable.append):
            inner[:] = sorted(
                name for name in inner if name[0] != "." and _id(Path(folder, name)) != _id(out)
            )
            for path in (Path(folder, name) for name in sorted(names) if name[0] != "."):
                if _is_image(path) and not journal.wrote(path):
                    yield path, path.relative_to(source)
        # As jobs they fail, and so are listed instead of silently left out.
        yield from ((Path(error.filename), Path(Path(error.filename).name)) for error in unreadable)


def _is_image(path: Path) -> bool:
    has_suffix = _suffix(path) in decode.SUFFIXES | VIDEO_SUFFIXES
    return has_suffix or sniff.image_format(_head(path)) is not None


def _named(images: list[tuple[Job, Path]], out: Place) -> list[Job]:
    """a.jpg becomes a.png; with an a.png beside it, they become a.jpg.png and a.png.png."""
    wanted = Counter(_folded(name.with_suffix(SUFFIXES[job.format])) for job, name in images)
    taken = {name for name, times in wanted.items() if times == 1}
    jobs = []
    for job, name in images:
        target = name.with_suffix(suffix := SUFFIXES[job.format])
        if wanted[_folded(target)] > 1:
            target, serial = name.with_name(name.name + suffix), 1
            while _folded(target) in taken:
                serial += 1
                target = name.with_name(f"{name.name}-{serial}{suffix}")
            taken.add(_folded(target))
        jobs.append(replace(job, target=out / target))
    return jobs


def _folded(name: Path) -> str:
    """macOS and Windows disks hold names that differ only in case or accents' encoding as one."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def _protect_inputs(jobs: list[Job]) -> None:
    inputs = {_id(job.source) for job in jobs} - {None}
    for job in jobs:
        if _id(job.target) in inputs:
            raise FileError(
                f"The result would overwrite the input {job.target}. Choose another -o."
            )


def _id(path: Place) -> object:
    if isinstance(path, S3Object):
        return path
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
