"""Unpacks anyone's .mar or model.tar.gz, with no path escapes, links or bombs."""

from __future__ import annotations

import errno
import gzip
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Literal

from ..handlers.blobs import sniff
from ..handlers.core.values import quoted
from ..handlers.errors import ModelError

MOST_MEMBERS = 100_000
LARGEST_RATIO = 200
"""Weights barely compress. Up to `_ALWAYS_ALLOWED_BYTES`, any ratio is let through."""
_ALWAYS_ALLOWED_BYTES = 2**28
_MAKE_ROOM = "Make room, or point TMPDIR at a larger disk."


@dataclass(frozen=True)
class _Member:
    name: str
    kind: Literal["file", "folder", "link or device"]
    size: int
    open: Callable[[], IO[bytes] | None]


def archive_kind(path: Path) -> Literal["zip", "tar"] | None:
    """By its first bytes. A torch checkpoint is a zip too."""
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(b"PK"):
        return "zip"
    return "tar" if head.startswith(b"\x1f\x8b") or head[257:262] == b"ustar" else None


def unpack(path: Path, folder: Path) -> None:
    """Into an existing, empty folder. Raises ModelError with the cause and the fix."""
    try:
        kind = archive_kind(path)
        if kind is None:
            with path.open("rb") as file:
                head = file.read(4096)
            advice = sniff.advice(head) or "Make one with `pixserve build`."
            raise ModelError(f"{path.name} is {sniff.describe(head)}, not an archive. {advice}")
        plausible = max(_ALWAYS_ALLOWED_BYTES, LARGEST_RATIO * path.stat().st_size)
        free, total = shutil.disk_usage(folder).free, 0
        for count, member in enumerate(_zipped(path) if kind == "zip" else _tarred(path), 1):
            total += member.size
            if total > plausible or count > MOST_MEMBERS:
                raise ModelError(
                    f"{path.name} unpacks to over {LARGEST_RATIO} times its size or over "
                    f"{MOST_MEMBERS:,} files, which no model does. Pack the model's files alone."
                )
            if total > free:
                raise ModelError(
                    f"{path.name} unpacks to more than is free in {folder.parent}. {_MAKE_ROOM}"
                )
            _extract(member, path, folder)
    except (
        *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error),
        *(EOFError, NotImplementedError, RuntimeError, ValueError),
    ) as error:
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise ModelError(
            f"{path.name} is cut off or damaged ({reason}). Copy or build it again."
        ) from None
    except OSError as error:
        fix = _MAKE_ROOM if error.errno in {errno.ENOSPC, errno.EDQUOT} else "Check both places."
        raise ModelError(f"Cannot unpack {path} into {folder}: {error.strerror}. {fix}") from None


def _extract(member: _Member, archive: Path, folder: Path) -> None:
    name = PurePosixPath(member.name.replace("\\", "/"))
    if name.is_absolute() or ".." in name.parts:
        raise ModelError(
            f"{archive.name} holds {quoted(member.name)}, a path outside the archive. "
            "Pack it from inside the model's folder, with relative paths."
        )
    if member.kind == "link or device":
        raise ModelError(
            f"{quoted(member.name)} in {archive.name} is a link or a device, not a file. "
            "Pack the file itself, as `tar --dereference --hard-dereference` does."
        )
    target = folder / name
    (target if member.kind == "folder" else target.parent).mkdir(parents=True, exist_ok=True)
    if member.kind == "file" and (source := member.open()):
        with source, target.open("wb") as file:
            shutil.copyfileobj(source, file)


def _zipped(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        # Cut off soon after a checkpoint, which is a zip too, it would pass for that checkpoint.
        if min((entry.header_offset for entry in archive.infolist()), default=0):
            raise zipfile.BadZipFile("its table of contents is missing")
        for entry in archive.infolist():
            link = stat.S_ISLNK(entry.external_attr >> 16)
            yield _Member(
                entry.filename,
                "link or device" if link else "folder" if entry.is_dir() else "file",
                entry.file_size,
                partial(archive.open, entry),
            )


def _tarred(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for entry in archive:
            yield _Member(
                entry.name,
                "file" if entry.isfile() else "folder" if entry.isdir() else "link or device",
                entry.size,
                partial(archive.extractfile, entry),
            )
        # tarfile stops at the end marker, short of the checksum that tells of damage.
        archive.fileobj.read(2**20)
