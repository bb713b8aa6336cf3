"""Packs a folder into a .mar or a model.tar.gz. The same files give the same bytes."""

from __future__ import annotations

import gzip
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path
from typing import BinaryIO

from ..handlers.errors import FileError
from ..handlers.host.files import write_atomically


def is_for_sagemaker(output: Path) -> bool:
    if not output.name.endswith((".mar", ".tar.gz")):
        raise FileError(f"The archive's name must end in .mar or .tar.gz, unlike {output.name!r}.")
    return output.suffix != ".mar"


def pack(folder: Path, output: Path) -> None:
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    with write_atomically(output) as file:
        (_tar if is_for_sagemaker(output) else _zip)(dict(sorted(files.items())), file)


def _zip(files: dict[str, Path], file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, (stat.S_IFREG | 0o644) << 16
            entry.file_size = path.stat().st_size
            with path.open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)


def _tar(files: dict[str, Path], file: BinaryIO) -> None:
    with (
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name, path in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = path.stat().st_size
            with path.open("rb") as source:
                archive.addfile(entry, source)
