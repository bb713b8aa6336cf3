"""Models that are given as a URL or a Hugging Face address, and are fetched once into the cache."""

from __future__ import annotations

import hashlib
import json
import logging
import posixpath
import re
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import quote, unquote

from ..handlers.backends.formats import places_of
from ..handlers.core import sniff
from ..handlers.core.files import cache_folder, write_atomically
from ..handlers.errors import ModelError
from . import hub
from .download import DownloadError, opened, sha256_of, shown

__all__ = ["fetch", "is_remote", "shown"]

logger = logging.getLogger("pixserve")

_RECORD_VERSION = 1
_NO_MODEL = re.compile(rb"\s*(<(!doctype html|html|head|body)|version https://git-lfs|\Z)", re.I)


def is_remote(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text))


def fetch(text: str) -> Path:
    """The file, or a repository's folder, in the cache."""
    url, _, fragment = text.strip().partition("#")
    if not re.match(r"(https?|hf)://", url, re.IGNORECASE):
        raise ModelError(
            f"{shown(text)} is no http, https or hf address. Download it, and give its path."
        )
    address = hub.parse(url)
    whole = bool(address and not address.file)
    option = _option(text, fragment, "include=(.+)" if whole else "sha256=([0-9a-fA-F]{64})")
    entry = _Entry(f"{address.url() if address else url}#{option}")
    if path := entry.intact():
        logger.info("Using the copy of %s in %s", shown(text), entry.folder)
        return path
    if not address:
        return entry.finish(_fetch_file(url, None, option, entry))
    try:
        if not whole:
            return entry.finish(_fetch_file(address.url(), hub.token(), option, entry))
        name = _safe_name(address.repo.partition("/")[2])
        for file in hub.files_of(address, option.split(",") if option else []):
            _fetch_beside(file.url(), hub.token(), f"{name}/{file.file}", entry)
        return entry.finish(name)
    except DownloadError as error:
        if error.http_status not in {401, 403, 404}:
            raise
        raise DownloadError(error.url, error.cause, hub.DENIED) from None


class _Entry:
    """One address's folder in the cache. Its record is written last, so it vouches for all."""

    def __init__(self, key: str) -> None:
        digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
        self.folder = cache_folder().absolute() / "downloads" / digest[:24]
        self.names: list[str] = []
        self._record = self.folder / "record.json"

    def path(self, name: str) -> Path:
        return self.folder / "files" / name

    def intact(self) -> Path | None:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(self._record.read_bytes())
            same = all(self._digest(name) == digest for name, digest in record["files"].items())
            if same and record["version"] == _RECORD_VERSION:
                return self.path(record["model"])
        if self._record.exists():
            logger.warning("%s in the cache is damaged, and is being fetched again.", self.folder)
        return None

    def finish(self, model: str) -> Path:
        files = {name: self._digest(name) for name in self.names}
        record = {"version": _RECORD_VERSION, "model": model, "files": files}
        with write_atomically(self._record) as file:
            file.write(json.dumps(record, indent=1).encode())
        return self.path(model)

    def _digest(self, name: str) -> str:
        with self.path(name).open("rb") as file:
            return sha256_of(file)


def _option(text: str, fragment: str, pattern: str) -> str:
    if not fragment:
        return ""
    if match := re.fullmatch(pattern, fragment):
        return match[1]
    raise ModelError(
        f"What follows # in {shown(text)} is not understood. A file takes `#sha256=` and 64 hex "
        "digits, and a whole repository `#include=PATTERN,PATTERN`. Write any other # as %23."
    )


def _fetch_file(url: str, token: str | None, sha256: str, entry: _Entry) -> str:
    location, mark, query = url.partition("?")
    folder, _, last = location.rpartition("/")
    with opened(url, token) as download:
        name = unquote(last) if not folder.endswith("/") else ""
        name = _safe_name(name if "." in name and not query else download.suggested_name or name)
        download.save(entry.path(name), partial(_fault, sha256.lower()), name)
    entry.names.append(name)
    for address, place in _companions(entry.path(name), last):
        _fetch_beside(f"{folder}/{address}{mark}{query}", token, place, entry)
    return name


def _companions(model: Path, address: str) -> list[tuple[str, str]]:
    """The files that hold its weights: their addresses and their paths, both relative to it."""
    if model.suffix.lower() == ".xml":
        return [(f"{address.rpartition('.')[0]}.bin", f"{model.stem}.bin")]
    if model.suffix.lower() == ".onnx":
        places = map(posixpath.normpath, places_of(model))
        return [(quote(place), place) for place in places]
    return []


def _fetch_beside(url: str, token: str | None, place: str, entry: _Entry) -> None:
    if re.search(r"(^|/)\.{0,2}(/|$)|[\\\0]", place):
        raise DownloadError(url, "its path leaves the model's folder", "Use another source.")
    with opened(url, token) as download:
        download.save(entry.path(place), lambda file: None, _safe_name(place))
    entry.names.append(place)


def _fault(sha256: str, file: BinaryIO) -> tuple[str, str] | None:
    head = file.read(4096)
    if _NO_MODEL.match(head.removeprefix(b"\xef\xbb\xbf")):
        return (
            f"what came is {sniff.describe(head)}, not a model",
            "Give the address of the file itself, which often has `raw` or `download` in it.",
        )
    # A server that states no length can only be caught out by what it sent.
    if head.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(file):
        return "it was cut off", "Try again."
    if sha256 and (found := sha256_of(file)) != sha256:
        return (
            f"its SHA-256 is {found}, not {sha256}",
            "Try again; if it stays so, the file has been replaced or the checksum is wrong.",
        )
    return None


def _safe_name(name: str) -> str:
    name = PurePosixPath(name.replace("\\", "/")).name
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[-100:].lstrip(".-")
    return name or "model"
