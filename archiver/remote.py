"""Models that are given as a URL, or an address on S3 or Hugging Face, and are fetched once."""

from __future__ import annotations

import hashlib
import json
import logging
import posixpath
import re
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

from ..handlers.backends.formats import places_of
from ..handlers.blobs import sniff
from ..handlers.errors import ModelError
from ..handlers.host.files import cache_folder, write_atomically
from ..s3 import S3Object, is_s3
from . import hub
from .download import Check, DownloadError, download, safe_name, sha256_of, shown

logger = logging.getLogger("pixserve")

_RECORD_VERSION = 1
_NO_MODEL = re.compile(rb"\s*(<(!doctype html|html|head|body)|version https://git-lfs|\Z)", re.I)


def is_remote(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text))


def fetch(text: str) -> Path:
    """The file, or a repository's folder, in the cache."""
    if is_s3(text):
        return _fetch_from_s3(text.strip())
    url, _, fragment = text.strip().partition("#")
    if not re.match(r"(https?|hf)://", url, re.IGNORECASE):
        raise ModelError(
            f"{shown(text)} is no http, https, hf or s3 address. Download it, and give its path."
        )
    address = hub.parse(url)
    whole = bool(address and not address.file)
    option = _option(text, fragment, "include=(.+)" if whole else "sha256=([0-9a-fA-F]{64})")
    entry = _Entry(f"{address.url() if address else url}#{option}")
    if path := entry.intact():
        logger.info("Using the copy of %s in %s", shown(text), entry.folder)
        return path
    if not address or address.file:
        return entry.finish(_fetch_file(url, option, entry))
    name = safe_name(address.repo.partition("/")[2])
    for file, source in hub.files_of(address, option.split(",") if option else []).items():
        entry.add(source, f"{name}/{file}")
    return entry.finish(name)


class _Entry:
    """One address's folder in the cache. Its record is written last, so it vouches for all."""

    def __init__(self, key: str) -> None:
        digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
        self.folder = cache_folder().absolute() / "downloads" / digest[:24]
        self._files, self._record = self.folder / "files", self.folder / "record.json"
        self._digests: dict[str, str] = {}

    def add(
        self, source: str | S3Object, place: str, check: Check | None = None, rename: bool = False
    ) -> Path:
        url, check = str(source), check or (lambda path: None)
        if re.search(r"(^|/)\.{0,2}(/|$)|[\\\0]", place):
            raise DownloadError(url, "its path leaves the model's folder", "Use another source.")
        if isinstance(source, S3Object):
            logger.info("Downloading %s (%.1f MB)", shown(url), source.size / 1e6)
            with write_atomically(path := self._files / place) as file:
                if fault := check(source.download_to(Path(file.name))):
                    raise DownloadError(url, *fault)
        elif address := hub.parse(url):
            path = address.download(self._files / place, check)
        else:
            path = download(url, self._files / place, check, rename=rename)
        self._digests[path.relative_to(self._files).as_posix()] = sha256_of(path)
        return path

    def intact(self) -> Path | None:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(self._record.read_bytes())
            same = all(sha256_of(self._files / name) == d for name, d in record["files"].items())
            if same and record["version"] == _RECORD_VERSION:
                return self._files / record["model"]
        if self._record.exists():
            logger.warning("%s in the cache is damaged, and is being fetched again.", self.folder)
        return None

    def finish(self, model: str) -> Path:
        record = {"version": _RECORD_VERSION, "model": model, "files": self._digests}
        with write_atomically(self._record) as file:
            file.write(json.dumps(record, indent=1).encode())
        return self._files / model


def _option(text: str, fragment: str, pattern: str) -> str:
    if not fragment:
        return ""
    if match := re.fullmatch(pattern, fragment):
        return match[1]
    raise ModelError(
        f"What follows # in {shown(text)} is not understood. A file takes `#sha256=` and 64 hex "
        "digits, and a whole repository `#include=PATTERN,PATTERN`. Write any other # as %23."
    )


def _fetch_file(url: str, sha256: str, entry: _Entry) -> str:
    location, mark, query = url.partition("?")
    folder, _, last = location.rpartition("/")
    name = unquote(last) if not folder.endswith("/") else ""
    rename = bool(query) or "." not in name
    model = entry.add(url, safe_name(name), partial(_fault, sha256.lower()), rename)
    for address, place in _companions(model, last):
        entry.add(f"{folder}/{address}{mark}{query}", place)
    return model.name


def _fetch_from_s3(text: str) -> Path:
    """People write new weights to the same key, so a copy is known by its objects' ETags."""
    uri, mark, digits = text.partition("#sha256=")
    place = S3Object.parse(uri)
    sha256 = _option(text, mark[1:] + digits, "sha256=([0-9a-fA-F]{64})").lower()
    name = safe_name(uri.rstrip("/").rpartition("/")[2])
    if found := place.as_object():
        model = _copy_of({name: found}, name, sha256)
        files = {name: found}
        for address, path in _companions(model, quote(found.name)):
            if not (companion := (other := found.with_name(unquote(address))).look_up()):
                raise DownloadError(str(other), f"{name} needs it, and it is absent", "Upload it.")
            files[path] = companion
        return _copy_of(files, name, sha256) if len(files) > 1 else model
    files = {f"{name}/{path.as_posix()}": found for found, path in place.walk()}
    if not files or sha256:
        raise DownloadError(uri, "there is no such object", "Check the address.")
    return _copy_of(files, name)


def _copy_of(files: dict[str, S3Object], model: str, sha256: str = "") -> Path:
    entry = _Entry(ascii(([(str(each), each.etag) for each in files.values()], model, sha256)))
    if path := entry.intact():
        return path
    for place, source in files.items():
        entry.add(source, place, partial(_fault, sha256) if place == model else None)
    return entry.finish(model)


def _companions(model: Path, address: str) -> list[tuple[str, str]]:
    """The files that hold its weights: their addresses and their paths, both relative to it."""
    if model.suffix.lower() == ".xml":
        return [(f"{address.rpartition('.')[0]}.bin", f"{model.stem}.bin")]
    if model.suffix.lower() == ".onnx":
        places = map(posixpath.normpath, places_of(model))
        return [(quote(place), place) for place in places]
    return []


def _fault(sha256: str, path: Path) -> tuple[str, str] | None:
    with path.open("rb") as file:
        head = file.read(4096)
    if _NO_MODEL.match(head.removeprefix(b"\xef\xbb\xbf")):
        return (
            f"what came is {sniff.describe(head)}, not a model",
            "Give the address of the file itself, which often has `raw` or `download` in it.",
        )
    # A server that states no length can only be caught out by what it sent.
    if head.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path):
        return "it was cut off", "Try again."
    if sha256 and (found := sha256_of(path)) != sha256:
        return (
            f"its SHA-256 is {found}, not {sha256}",
            "Try again; if it stays so, the file has been replaced or the checksum is wrong.",
        )
    return None
