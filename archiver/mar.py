"""Packs a folder into a .mar, and unpacks one."""

from __future__ import annotations

import shutil
import stat
import zipfile
import zlib
from pathlib import Path

from ..handlers.atomic import write_atomically
from ..handlers.errors import ModelError

MANIFEST = "MAR-INF/MANIFEST.json"


def pack(folder: Path, output: Path) -> None:
    """The same files give the same bytes: sorted, undated, and not compressed."""
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    with write_atomically(output) as file, zipfile.ZipFile(file, "w") as archive:
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, (stat.S_IFREG | 0o644) << 16
            entry.file_size = path.stat().st_size
            with path.open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)


def is_mar(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False


def unpack(path: Path, folder: Path) -> None:
    """zipfile makes no links and keeps every member inside `folder`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if MANIFEST not in archive.namelist():
                raise ModelError(
                    f"{path.name} has no {MANIFEST} at its top. Make it with `pixserve build`."
                )
            size = sum(entry.file_size for entry in archive.infolist())
            if size > shutil.disk_usage(folder).free:
                raise ModelError(
                    f"{path.name} unpacks to {size:,} bytes, more than is free in {folder.parent}. "
                    "Make room, or point TMPDIR at a larger disk."
                )
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ModelError(
            f"{path.name} is cut off, damaged or no archive ({error}). Copy or build it again."
        ) from None
    except OSError as error:
        raise ModelError(f"Cannot unpack {path}: {error.strerror}. Check both places.") from None
