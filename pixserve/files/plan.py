"""Decides which files to run and where each result goes, before anything is written."""

from __future__ import annotations

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from ..archiver.model import PathLike
from ..client.payloads import portable
from ..handlers.clips import formats
from ..handlers.clips.formats import BY_SUFFIX, SUFFIXES
from ..handlers.core.model import Options
from ..handlers.errors import FileError
from ..handlers.images.encode import MEDIA_TYPES
from ..handlers.wire.options import Names, parse_options
from ..s3 import S3Object, Unreachable
from .journal import FolderJournal, Journal, S3Journal
from .places import (
    Place,
    as_file,
    find_images,
    for_each,
    identity,
    is_video,
    moving_format,
    place_of,
)
from .seeds import Seed

logger = logging.getLogger("pixserve")


@dataclass(frozen=True)
class RunItem:
    source: Place | Seed
    target: Place
    format: str = "png"
    is_clip: bool = False
    fault: str = ""
    """Why it could not be looked at, so that nobody knows whether it is a clip."""


@dataclass(frozen=True)
class RunPlan:
    items: list[RunItem]
    options: Options
    journal: Journal | None = None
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
        if identity(target) in self._inputs:
            raise FileError(f"The result would overwrite the input {target}. Choose another -o.")

    @cached_property
    def _inputs(self) -> set[object]:
        return {identity(item.source) for item in self.items} - {None}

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
        try:
            moving = moving_format(source)
        except Unreachable:
            raise
        except FileError as error:
            return RunItem(source, target, options.format, fault=str(error))
        if not format and by_suffix in {None, moving}:  # an APNG's suffix is .png too
            options = formats.in_own_format(options, moving)
        return RunItem(source, target, options.format, formats.is_clip(moving, options))

    is_open = not format and quality is None
    sources, out = [place_of(path) for path in inputs], place_of(output)
    may_be_a_file = _is_file(out) or (isinstance(out, Path) and not out.is_dir())
    only = as_file(sources[0]) if len(sources) == 1 and may_be_a_file else None
    if only and not output.endswith(os.sep):
        if identity(only) is None:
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
        journal = _journal_in(out)
        found = find_images(sources, out, journal.record_of)
        # A camera's folder holds both, and its videos could take days.
        wants_videos = takes_clips and (frames or options.format in formats.FOR_EVERY_FRAME)
        unwanted = set() if wants_videos else set(filter(is_video, found)) - set(sources)
        advice = f"To run the {len(unwanted)} videos too, add `--param frames=all`."
        wanted = [path for path in found if path not in unwanted]
        items = for_each(lambda path: item_for(path, out), wanted)
        images = [(item, found[path]) for item, path in zip(items, wanted, strict=True)]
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


def plan_seeds(
    seeds: Sequence[Seed],
    output: str,
    format: str | None,
    quality: int | None,
    params: Mapping[str, object],
) -> RunPlan:
    out, params = place_of(output), {name: portable(value) for name, value in params.items()}
    is_file = _is_file(out) and not output.endswith(os.sep)
    options = _options(format or (BY_SUFFIX.get(out.suffix.lower()) if is_file else None), quality)
    if options.format not in MEDIA_TYPES:
        raise FileError(f"The model draws stills. Write one of {', '.join(MEDIA_TYPES)}.")
    if not is_file:
        suffix = SUFFIXES[options.format]
        items = [RunItem(seed, out / Path(seed.name + suffix), options.format) for seed in seeds]
        return RunPlan(items, options, _journal_in(out), params)
    if len(seeds) > 1:
        raise FileError(f"These seeds need a folder for their results, not the file {out}.")
    return RunPlan([RunItem(seeds[0], out, options.format)], options, params=params)


def _journal_in(out: Place) -> Journal:
    return FolderJournal(out) if isinstance(out, Path) else S3Journal(out)


def _is_file(out: Place) -> bool:
    if isinstance(out, S3Object):
        return out.suffix.lower() in BY_SUFFIX
    return out.is_file() or (out.suffix.lower() in BY_SUFFIX and not out.is_dir())


def _options(format: str | None, quality: int | None) -> Options:
    return parse_options({"format": format, "quality": quality})


def _named(images: list[tuple[RunItem, Path]], out: Place) -> list[RunItem]:
    """a.jpg becomes a.png; with an a.png beside it, they become a.jpg.png and a.png.png."""

    def suffix_of(item: RunItem) -> str:
        return (
            ".tif"
            if item.format == "tiff" and item.source.name.lower().endswith(".tif")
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
