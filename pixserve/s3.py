"""Objects on S3, or on any store that boto3 is pointed at."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from .handlers.clips.formats import ALL_TYPES, BY_SUFFIX
from .handlers.errors import FileError, PixserveError, SettingsError, install_hint
from .handlers.host.files import writing

REQUESTS_AT_ONCE = 16
"""Of one kind. Each waits tens of milliseconds for its first byte."""


class Unreachable(FileError):
    """The store does not answer, so other objects would fail too."""


class _Denied(FileError):
    pass


def is_s3(text: str) -> bool:
    return text.lower().startswith("s3://")


@dataclass(frozen=True)
class S3Object:
    """Or a prefix. It has as much of a `Path` as a run needs."""

    bucket: str
    key: str
    client: Any = field(compare=False, repr=False)
    size: int = field(default=0, compare=False)
    etag: str = field(default="", compare=False)
    """It changes with the content. Only an object that was listed or looked up has one."""
    metadata: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Only `look_up` gives it."""

    @classmethod
    def parse(cls, uri: str) -> S3Object:
        bucket, _, key = uri.partition("://")[2].partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket):  # it may hold a secret, so it is not quoted
            raise FileError(
                "An s3:// address names no bucket. Write s3://BUCKET/KEY, and put credentials "
                "in AWS's variables and another store's address in AWS_ENDPOINT_URL."
            )
        if not find_spec("boto3"):
            raise SettingsError(f"s3:// needs boto3. {install_hint('s3', 'boto3')}")
        from .aws import Config, boto3

        config = Config(
            connect_timeout=10,
            retries={"mode": "standard"},
            max_pool_connections=2 * REQUESTS_AT_ONCE,
        )
        with _explained(f"open {uri}"):
            try:
                return cls(bucket, key, boto3.Session().client("s3", config=config))
            except ValueError:
                raise SettingsError("AWS_ENDPOINT_URL is no URL. Write https://HOST.") from None

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name: PurePath) -> S3Object:
        return S3Object(self.bucket, self.prefix + name.as_posix(), self.client)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def prefix(self) -> str:
        return f"{self.key.removesuffix('/')}/" if self.key else ""

    def with_name(self, name: str) -> S3Object:
        return S3Object(self.bucket, self.key.removesuffix(self.name) + name, self.client)

    def look_up(self, may_be_denied: bool = False) -> S3Object | None:
        """The object as it is now, or None if there is none.

        To a user who may list only some prefixes, S3 can deny an absent key instead of missing it.
        """
        from .aws import if_present

        try:
            with _explained(f"read {self}"):
                facts = self.name and if_present(self.client.head_object, **self._address)
        except _Denied:
            if not may_be_denied:
                raise
            return None
        if not facts:
            return None
        etag = facts["ETag"].strip('"')
        return replace(self, size=facts["ContentLength"], etag=etag, metadata=facts["Metadata"])

    def as_object(self) -> S3Object | None:
        """The object that a user means by this address, or None if they mean a prefix."""
        if self.suffix:
            return self.look_up()
        found = self.look_up(may_be_denied=True)
        return found if found and found.size else None  # some tools mark a folder with an empty one

    def walk(self) -> Iterator[tuple[S3Object, Path]]:
        """The objects under this prefix but hidden ones, each with its path from here."""
        with _explained(f"list {self}"):
            pages = self.client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=self.prefix):
                for entry in page.get("Contents", ()):
                    key, etag = entry["Key"], entry["ETag"].strip('"')
                    found = S3Object(self.bucket, key, self.client, entry["Size"], etag)
                    parts = [part for part in key.removeprefix(self.prefix).split("/") if part]
                    # Leaving out hidden names also leaves out `..`, which a key may hold.
                    if found.name and all(part[0] != "." for part in parts):
                        yield found, Path(*parts)

    def read(self, most: int | None = None) -> bytes:
        """Its first bytes, or all. It fails if the object has changed since it was found."""
        if not self.size:
            return b""
        part = {"Range": f"bytes=0-{most - 1}"} if most else {}
        with _explained(f"read {self}"):
            reply = self.client.get_object(**self._address, **part, IfMatch=f'"{self.etag}"')
            return reply["Body"].read()

    def download_to(self, path: Path) -> Path:
        with writing(path), _explained(f"read {self}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.client.download_file(self.bucket, self.key, str(path))
        if not (now := self.look_up()) or now.etag != self.etag:
            path.unlink()
            raise FileError(f"{self} changed while it was read. Try again.")
        return path

    def copy_to(self, other: S3Object) -> None:
        with _explained(f"copy {self} to {other}"):
            self.client.copy_object(CopySource=self._address, **other._address)

    def write(self, content: bytes | Path, metadata: Mapping[str, str]) -> None:
        format = BY_SUFFIX.get(suffix := self.suffix.lower(), suffix[1:])
        media_type = ALL_TYPES.get(
            format, "application/json" if format == "json" else f"image/{format}"
        )
        labels = {"ContentType": media_type, "Metadata": metadata}
        with _explained(f"write {self}"):
            if isinstance(content, Path):
                self.client.upload_file(str(content), self.bucket, self.key, labels)
            else:
                self.client.put_object(**self._address, Body=content, **labels)

    @property
    def _address(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}


@contextmanager
def _explained(purpose: str) -> Iterator[None]:
    from .aws import Denied, exceptions, explained

    try:
        with explained(purpose):
            yield
    except UnicodeEncodeError:
        cause = OSError(errno.EILSEQ, "S3 takes only names in UTF-8")
        raise FileError(f"Cannot {purpose}: {cause.strerror}. Rename it.") from cause
    except Denied as error:
        advice = "Check the credentials, and that they may list, read and write there."
        raise _Denied(f"Cannot {purpose}: access is denied. {advice}") from error
    except PixserveError as error:
        is_away = isinstance(
            error.__cause__, exceptions.ConnectionError | exceptions.HTTPClientError
        )
        raise (Unreachable if is_away else FileError)(str(error)) from None
