"""Inputs and results on S3. A result's own metadata says what it was made from."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from ..handlers.clips.formats import ALL_TYPES, BY_SUFFIX, VIDEO_SUFFIXES
from ..handlers.errors import FileError, PixserveError
from ..handlers.host.files import writing
from ..handlers.images import decode
from .journal import Record

SCHEME = "s3://"

_RECIPE, _INPUT, _TILED = "pixserve-recipe-1", "pixserve-input-2", "pixserve-tiled-1"
"""The metadata's keys, each of which ends in its format's version."""
_LOOK_UPS_AT_ONCE = 10


@dataclass(frozen=True)
class S3Object:
    """Or a prefix. It has as much of a `Path` as a run needs."""

    bucket: str
    key: str
    client: Any = field(compare=False, repr=False)
    size: int = field(default=0, compare=False)
    etag: str = field(default="", compare=False)

    @classmethod
    def parse(cls, uri: str) -> S3Object:
        from ..aws import boto3

        bucket, _, key = uri.removeprefix(SCHEME).partition("/")
        with _explained(f"open {uri}"):
            return cls(bucket, key, boto3.Session().client("s3"))

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.key}"

    def __truediv__(self, name: PurePath) -> S3Object:
        return S3Object(self.bucket, self.prefix + name.as_posix(), self.client)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def prefix(self) -> str:
        return f"{self.key.removesuffix('/')}/" if self.key else ""

    def absolute(self) -> S3Object:
        return self

    def images(self) -> Iterator[tuple[S3Object, Path]]:
        """This object, or those under it, each with its place within the output folder."""
        for found in self.listing(self.key):
            if found.key == self.key and found.name:
                inner = [found.name]
            elif found.key.startswith(self.prefix) and found.name:
                inner = [part for part in found.key.removeprefix(self.prefix).split("/") if part]
            else:
                continue
            # Leaving out hidden names also leaves out `..`, which a key may hold.
            if Path(found.name).suffix.lower() in decode.SUFFIXES | VIDEO_SUFFIXES and all(
                part[0] != "." for part in inner
            ):
                yield found, Path(*inner)

    def listing(self, prefix: str) -> Iterator[S3Object]:
        with _explained(f"list {self}"):
            pages = self.client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=prefix):
                for item in page.get("Contents", ()):
                    yield S3Object(
                        self.bucket, item["Key"], self.client, item["Size"], item["ETag"]
                    )

    def with_name(self, name: str) -> S3Object:
        return S3Object(self.bucket, self.key.removesuffix(self.name) + name, self.client)

    def metadata(self) -> dict[str, str]:
        with _explained(f"read {self}"):
            return self.client.head_object(Bucket=self.bucket, Key=self.key)["Metadata"]

    def copy_to(self, other: S3Object) -> None:
        with _explained(f"copy {self} to {other}"):
            source = {"Bucket": self.bucket, "Key": self.key}
            self.client.copy_object(CopySource=source, Bucket=other.bucket, Key=other.key)

    def head(self, length: int) -> bytes:
        if not self.size:
            return b""
        with _explained(f"read {self}"):
            part = f"bytes=0-{length - 1}"
            return self.client.get_object(Bucket=self.bucket, Key=self.key, Range=part)[
                "Body"
            ].read()

    def download_to(self, path: Path) -> Path:
        with writing(path), _explained(f"read {self}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(self.bucket, self.key, str(path))
        return path

    def write(self, content: bytes | Path, metadata: dict[str, str]) -> None:
        suffix = Path(self.name).suffix.lower()
        format = BY_SUFFIX.get(suffix, suffix[1:])
        media_type = ALL_TYPES.get(
            format, "application/json" if format == "json" else f"image/{format}"
        )
        labels = {"ContentType": media_type, "Metadata": metadata}
        with _explained(f"write {self}"):
            if isinstance(content, Path):
                self.client.upload_file(str(content), self.bucket, self.key, labels)
            else:
                self.client.put_object(Bucket=self.bucket, Key=self.key, Body=content, **labels)


class S3Journal:
    """What `Journal` is to a folder."""

    def __init__(self, folder: S3Object) -> None:
        there = list(folder.listing(folder.prefix))
        self._etags = {each: each.etag.strip('"') for each in there}
        with ThreadPoolExecutor(_LOOK_UPS_AT_ONCE) as pool:
            self._metadata = dict(zip(there, pool.map(S3Object.metadata, there), strict=True))

    def record_of(self, place: object) -> Record | None:
        facts = self._metadata.get(place, {}) if isinstance(place, S3Object) else {}
        if _RECIPE not in facts:
            return None
        return Record(facts[_RECIPE], facts.get(_INPUT), json.loads(facts.get(_TILED, "null")))

    def write(
        self, target: S3Object, content: bytes | Path, record: Record, other_names: Iterator[str]
    ) -> S3Object | None:
        kept = None
        etag = self._etags.get(target)
        # A file is sent in parts, whose ETag is no digest of the whole.
        own = isinstance(content, bytes) and hashlib.md5(content, usedforsecurity=False).hexdigest()
        is_lost = etag not in {None, own}
        if is_lost and self._metadata[target].get(_INPUT) != record.content:
            places = map(target.with_name, other_names)
            kept = next(place for place in places if self._etags.get(place) in {None, etag})
            target.copy_to(kept)
        tiled = {_TILED: json.dumps(record.tiled_in)} if record.tiled_in else {}
        target.write(content, {_RECIPE: record.recipe, _INPUT: record.content or "", **tiled})
        return kept


@contextmanager
def _explained(purpose: str) -> Iterator[None]:
    from ..aws import explained

    try:
        with explained(purpose):
            yield
    except PixserveError as error:
        raise FileError(str(error)) from None
