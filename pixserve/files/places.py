"""Finds and reads pictures, whether they lie on a disk or on S3."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import TypeVar

from ..handlers.blobs import sniff
from ..handlers.clips import formats
from ..handlers.core.limits import Limits
from ..handlers.errors import FileError
from ..handlers.host.files import stamp
from ..handlers.images import decode
from ..handlers.images.reading import read_file
from ..s3 import REQUESTS_AT_ONCE, S3Object, Unreachable, is_s3
from .seeds import Seed

logger = logging.getLogger("pixserve")

Place = Path | S3Object
T = TypeVar("T")

_MAY_MOVE = {".png", ".apng", ".gif", ".webp", ".avif", ".avifs", ".tif", ".tiff"}
_HEAD_BYTES, _LARGEST_PICTURE = 4096, 2**30


def place_of(given: str | os.PathLike[str]) -> Place:
    if is_s3(text := os.fspath(given)):
        return S3Object.parse(text)
    # A `Path` turns s3:// into s3:/, and results must not land in a folder of that name.
    if scheme := re.match(r"(\w[\w+]+)://|(s3):/", text, re.IGNORECASE):
        raise FileError(
            f"An address that starts with {scheme[0]} cannot be used here. "
            "Give a path, or s3://BUCKET/KEY as text."
        )
    return Path(text)


def as_file(place: Place) -> Place | None:
    """None for a folder or a prefix. A local file need not exist."""
    if isinstance(place, S3Object):
        return place.as_object()
    return None if place.is_dir() else place


def size_of(file: Place | Seed) -> int:
    return (stamp(file) or [0])[0] if isinstance(file, Path) else file.size


def read(file: Place | Seed, limits: Limits) -> bytes:
    if isinstance(file, Path):
        return read_file(file, limits)
    limits.admit_bytes(file.size)
    return file.read()


def is_video(file: Place) -> bool:
    return file.suffix.lower() in formats.VIDEO_SUFFIXES


def moving_format(file: Place) -> str | None:
    """None also for a local file that cannot be read, which then fails in its turn."""
    if isinstance(file, Path):
        with suppress(OSError):  # a pipe could be read only once
            return formats.moving_format_at(file) if file.is_file() else None
        return None
    if file.suffix.lower() in decode.SUFFIXES - _MAY_MOVE:  # S3 is slow to ask
        return None
    head = file.read(_HEAD_BYTES)
    needed = min(formats.bytes_to_tell(head), file.size, _LARGEST_PICTURE)
    return formats.moving_format(file.read(needed) if needed > len(head) else head)


def identity(place: Place | Seed) -> object:
    """Equal for two names of one file, and None for a local file that is absent."""
    if not isinstance(place, Path):
        return place
    with suppress(OSError):
        status = place.stat()
        return status.st_dev, status.st_ino
    return None


def real(path: Path) -> Path:
    """Before Python 3.13, `Path.resolve` raises on a loop of links."""
    return Path(os.path.realpath(path))


def for_each(action: Callable[[Place], T], places: Sequence[Place]) -> list[T]:
    """Many at a time if S3 has to answer."""
    if all(isinstance(place, Path) for place in places):
        return list(map(action, places))
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(action, places))


def find_images(
    sources: Iterable[Place],
    left_out: Place | None = None,
    is_result: Callable[[Place], object] = lambda file: False,
) -> dict[Place, Path]:
    """Each file that is named, and each picture or video in a folder, with its path from there."""

    def is_input(file: Place) -> bool:
        return _is_image(file) and not is_result(file)

    found: list[tuple[Place, Path]] = []
    for source in sources:
        if file := as_file(source):
            found.append((file, Path(file.name)))
            continue
        unreadable: list[OSError] = []
        inside: dict[Place, Path]
        if isinstance(source, Path):
            inside = dict(_files(source, left_out and identity(left_out), unreadable.append))
        elif not (inside := dict(source.walk())):
            raise FileError(f"There is nothing at {source}. Check the address.")
        found += compress(inside.items(), for_each(is_input, list(inside)))
        # They fail in their turn, and so are listed instead of silently left out.
        found += [(Path(error.filename), Path(Path(error.filename).name)) for error in unreadable]
    return dict(_distinct(found))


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


def _is_image(file: Place) -> bool:
    if file.suffix.lower() in decode.SUFFIXES or is_video(file):
        return True
    try:
        if isinstance(file, S3Object):
            return sniff.image_format(file.read(_HEAD_BYTES)) is not None
        with file.open("rb") as opened:
            return sniff.image_format(opened.read(_HEAD_BYTES)) is not None
    except Unreachable:
        raise
    except (OSError, FileError):
        return False


def _files(
    top: Path, left_out: object, on_error: Callable[[OSError], None]
) -> Iterator[tuple[Path, Path]]:
    for path in _walk(top, lambda folder: identity(folder) == left_out, on_error):
        exists = os.path.exists(path)  # noqa: PTH110, whose `exists` raises on a long name
        if exists and not path.is_file():
            # A pipe would wait for ever for a writer, and a device may never end.
            logger.warning("%r is left out, because it is not a regular file.", str(path))
        elif exists or _is_image(path):
            yield path, path.relative_to(top)
        else:
            logger.warning("%r is left out, because it is a link to nothing.", str(path))


def _walk(
    top: Path, is_left_out: Callable[[Path], bool], on_error: Callable[[OSError], None]
) -> Iterator[Path]:
    """Every entry but folders and hidden ones. A link to a folder is followed at most once."""
    followed: dict[Path, Path] = {}

    def enters(folder: Path) -> bool:
        if is_left_out(folder):
            return False
        if not folder.is_symlink():
            return True
        target, link = real(folder), real(folder.parent) / folder.name
        way = (top / part for part in folder.relative_to(top).parents)
        if any(real(passed).is_relative_to(target) for passed in way):
            reason = "it is a link to a folder that it lies in"
        elif followed.setdefault(link, folder) != folder:  # links among links would multiply
            reason = f"the same link was followed as {str(followed[link])!r}"
        else:
            return True
        logger.warning("%r is left out, because %s.", str(folder), reason)
        return False

    for folder, inner, names in os.walk(top, onerror=on_error, followlinks=True):
        inner[:] = [n for n in sorted(inner) if n[0] != "." and enters(Path(folder, n))]
        yield from (Path(folder, name) for name in sorted(names) if name[0] != ".")
