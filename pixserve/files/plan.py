"""Decides which files to run and where each result goes, before anything is written."""

from __future__ import annotations

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from ..archiver.model import PathLike
from ..client.payloads import portable
from ..handlers.blobs import sniff
from ..handlers.clips import formats
from ..handlers.clips.formats import BY_SUFFIX, SUFFIXES, VIDEO_SUFFIXES
from ..handlers.core.model import Options
from ..handlers.errors import FileError
from ..handlers.host.files import stamp
from ..handlers.images import decode
from ..handlers.wire.options import Names, parse_options
from .folders import real, walk
from .journal import Journal
from .s3 import SCHEME, S3Journal, S3Object

Place = Path | S3Object

logger = logging.getLogger("pixserve")

_MAY_MOVE = {".png", ".apng", ".gif", ".webp", ".avif", ".avifs", ".tif", ".tiff"}
_HEAD_BYTES, _LARGEST_PICTURE = 4096, 2**30


@dataclass(frozen=True)
class RunItem:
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
class RunPlan:
    items: list[RunItem]
    options: Options
    journal: Journal | S3Journal | None = None
    """Only a folder of results has one."""
    params: Mapping[str, object] = field(default_factory=dict)
    """The model's further inputs, and the options besides the format and the quality."""
    is_format_open: bool = False
    """Whether no format and no quality was asked for, so that a script's own file is kept."""

    def other_names(self, target: Place) -> Iterator[str]:
        """What a file that is in a result's way may be renamed to: a.kept-1.png, and so on."""
        name = Path(target.name)
        names = (f"{name.stem}.kept-{serial}{name.suffix}" for serial in count(1))
        return (other for other in names if _folded(Path(other)) not in self._result_names)

    def protect_inputs(self, target: Place) -> None:
        if _id(target) in self._inputs:
            raise FileError(f"The result would overwrite the input {target}. Choose another -o.")

    @cached_property
    def _inputs(self) -> set[object]:
        return {_id(item.source) for item in self.items} - {None}

    @cached_property
    def _result_names(self) -> set[str]:
        return {_folded(Path(item.target.name)) for item in self.items}


def plan_run(
    inputs: Sequence[PathLike],
    output: str,
    format: str | None,
    quality: int | None,
    params: Mapping[str, object] | None = None,
    takes_clips: bool = True,
) -> RunPlan:
    """Without `takes_clips`, every file goes to the model as it is."""
    frames = Names().sort(params or {})[0].get("frames")
    frames = frames if str(frames).lower() in {"all", "first"} else None  # else a model's own input

    def item_for(source: Place, target: Place, by_suffix: str | None = None) -> RunItem:
        options = parse_options({"format": format or by_suffix, "frames": frames})
        if not takes_clips or options.format == "json":
            return RunItem(source, target, options.format)
        moving = _moving_format(source)
        if not format and by_suffix in {None, moving}:  # an APNG's suffix is .png too
            options = formats.in_own_format(options, moving)
        return RunItem(source, target, options.format, formats.is_clip(moving, options))

    is_open = not format and quality is None
    sources, out = [_place(os.fspath(path)) for path in inputs], _place(output)
    only = sources[0] if len(sources) == 1 else None
    names_a_file = isinstance(out, Path) and not out.is_dir() and not output.endswith(os.sep)
    if isinstance(only, Path) and not only.is_dir() and isinstance(out, Path) and names_a_file:
        if not only.exists():
            raise FileError(f"There is no file {only}. Check the path.")
        by_suffix = BY_SUFFIX.get(out.suffix.lower())
        if not (format or by_suffix or not out.suffix):
            raise FileError(f"Cannot write a {out.suffix} file. Use one of {', '.join(BY_SUFFIX)}.")
        item = item_for(only, out, by_suffix)
        is_open &= not by_suffix
        plan = RunPlan([item], _options(item.format, quality))
    else:
        if _is_file(out):
            raise FileError(f"These inputs need a folder for their results, not the file {out}.")
        options = _options(format, quality)
        journal = Journal(out) if isinstance(out, Path) else S3Journal(out)
        found = list(_distinct(_images(sources, out, journal)))
        # A camera's folder holds both, and its videos could take days.
        wants_videos = takes_clips and (frames or options.format in formats.FOR_EVERY_FRAME)
        videos = {path for path, _ in found if _suffix(path) in VIDEO_SUFFIXES}
        unwanted = set() if wants_videos else videos - set(sources)
        advice = f"To run the {len(unwanted)} videos too, add `--param frames=all`."
        images = [(item_for(path, out), name) for path, name in found if path not in unwanted]
        if not images:
            places = ", ".join(map(str, sources))
            raise FileError(f"There are no images in {places}. {advice * bool(unwanted)}".strip())
        if unwanted and takes_clips:
            logger.warning("%s", advice)
        plan = RunPlan(_named(images, out), options, journal)
    for item in plan.items:
        plan.protect_inputs(item.target)
    params = {name: portable(value) for name, value in (params or {}).items()}
    return replace(plan, params=params, is_format_open=is_open)


def _place(text: str) -> Place:
    return S3Object.parse(text) if text.startswith(SCHEME) else Path(text)


def _is_file(out: Place) -> bool:
    if isinstance(out, S3Object):
        return _suffix(out) in BY_SUFFIX
    return out.is_file() or (_suffix(out) in BY_SUFFIX and not out.is_dir())


def _suffix(place: Place) -> str:
    return Path(place.name).suffix.lower()


def _moving_format(source: Place) -> str | None:
    """None also for a file that cannot be read, which then fails in its turn."""
    if isinstance(source, Path):
        with suppress(OSError):  # a pipe could be read only once
            return formats.moving_format_at(source) if source.is_file() else None
        return None
    if _suffix(source) in decode.SUFFIXES - _MAY_MOVE:  # S3 is slow to ask
        return None
    head = source.head(_HEAD_BYTES)
    needed = min(formats.bytes_to_tell(head), source.size, _LARGEST_PICTURE)
    return formats.moving_format(source.head(needed) if needed > len(head) else head)


def _options(format: str | None, quality: int | None) -> Options:
    return parse_options({"format": format, "quality": quality})


def _images(
    sources: list[Place], out: Place, journal: Journal | S3Journal
) -> Iterator[tuple[Place, Path]]:
    """Each image, and its place within the output folder."""
    for source in sources:
        if isinstance(source, S3Object):
            yield from (found for found in source.images() if not journal.record_of(found[0]))
            continue
        if not source.is_dir():
            yield source, Path(source.name)
            continue
        unreadable: list[OSError] = []
        for path in walk(source, lambda folder: _id(folder) == _id(out), unreadable.append):
            if os.path.exists(path) and not path.is_file():  # noqa: PTH110
                # A pipe would wait for ever for a writer, and a device may never end.
                logger.warning("%r is left out, because it is not a regular file.", str(path))
            elif _is_image(path):
                if not journal.record_of(path):
                    yield path, path.relative_to(source)
            elif not os.path.exists(path):  # noqa: PTH110
                logger.warning("%r is left out, because it is a link to nothing.", str(path))
        # They fail in their turn, and so are listed instead of silently left out.
        yield from ((Path(error.filename), Path(Path(error.filename).name)) for error in unreadable)


def _distinct(images: Iterable[tuple[Place, Path]]) -> Iterator[tuple[Place, Path]]:
    """Drops what was given twice. A file and a link to it are two, as each has its own name."""
    seen = set[object]()
    for place, name in images:
        keys: set[object] = {place}
        if isinstance(place, Path):
            keys = {os.path.abspath(place), (real(place), name)}  # noqa: PTH100
        if not keys & seen:
            yield place, name
        seen |= keys


def _is_image(path: Path) -> bool:
    if _suffix(path) in decode.SUFFIXES | VIDEO_SUFFIXES:
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return sniff.image_format(file.read(_HEAD_BYTES)) is not None
    return False


def _named(images: list[tuple[RunItem, Path]], out: Place) -> list[RunItem]:
    """a.jpg becomes a.png; with an a.png beside it, they become a.jpg.png and a.png.png."""

    def suffix_of(item: RunItem) -> str:
        return (
            ".tif"
            if item.format == "tiff" and _suffix(item.source) == ".tif"
            else SUFFIXES[item.format]
        )

    wanted = Counter(_folded(name.with_suffix(suffix_of(item))) for item, name in images)
    taken = {name for name, times in wanted.items() if times == 1}
    items = []
    for item, name in images:
        target = name.with_suffix(suffix := suffix_of(item))
        if wanted[_folded(target)] > 1:
            target, serial = name.with_name(name.name + suffix), 1
            while _folded(target) in taken:
                serial += 1
                target = name.with_name(f"{name.name}-{serial}{suffix}")
            taken.add(_folded(target))
        items.append(replace(item, target=out / target))
    return items


def _folded(name: Path) -> str:
    """macOS and Windows disks hold names that differ only in case or accents' encoding as one."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def _id(path: Place) -> object:
    if isinstance(path, S3Object):
        return path
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
