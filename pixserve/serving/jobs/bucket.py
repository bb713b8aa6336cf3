"""Jobs' files in S3. A fault that passes is a `StoreUnavailable`, and a refusal an `OSError`."""

from __future__ import annotations

import errno
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from ...handlers.errors import SettingsError, StoreUnavailable, install_hint
from .record import Stamp

try:
    import boto3
    from boto3.exceptions import S3UploadFailedError
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
except ImportError:
    raise SettingsError(f"Jobs in S3 need boto3. {install_hint('s3', 'boto3')}") from None

# A job tries again by itself, and a caller should hear of an outage soon.
_CONFIG = Config(
    connect_timeout=3,
    read_timeout=10,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=32,
)
_IN_ONE_PIECE_BYTES = 2**24
_MOST_IN_A_DELETE = 1000


class Bucket:
    def __init__(self, uri: str) -> None:
        self._bucket, _, prefix = uri[len("s3://") :].partition("/")
        self._root = f"{prefix.strip('/')}/".lstrip("/")

    @cached_property
    def _client(self) -> Any:
        return boto3.Session().client("s3", config=_CONFIG)

    def put(self, key: str, source: Path) -> None:
        with _translated():
            if source.stat().st_size > _IN_ONE_PIECE_BYTES:
                self._client.upload_file(str(source), **self._at(key))
            else:
                self._client.put_object(Body=source.read_bytes(), **self._at(key))

    def open(self, key: str, start: int = 0) -> IO[bytes]:
        part = {"Range": f"bytes={start}-"} if start else {}
        with _translated():
            return io.BufferedReader(
                _Body(self._client.get_object(**self._at(key), **part)["Body"])
            )

    def stat(self, key: str) -> Stamp:
        with _translated():
            head = self._client.head_object(**self._at(key))
        return Stamp(head["ContentLength"], int(head["LastModified"].timestamp()) * 10**9)

    def names(self, prefix: str) -> list[str]:
        start = self._root + f"{prefix}/" * bool(prefix)
        with _translated():
            listing = self._client.get_paginator("list_objects_v2")
            pages = listing.paginate(Bucket=self._bucket, Prefix=start, Delimiter="/")
            found = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
            return [name for key in found if key and (name := key[len(start) :].rstrip("/"))]

    def remove(self, prefix: str, names: Collection[str] | None = None) -> None:
        names = self.names(prefix) if names is None else names
        keys = [{"Key": f"{self._root}{prefix}/{name}"} for name in names]
        for start in range(0, len(keys), _MOST_IN_A_DELETE):
            some = {"Objects": keys[start : start + _MOST_IN_A_DELETE], "Quiet": True}
            with _translated():
                refused = self._client.delete_objects(Bucket=self._bucket, Delete=some).get(
                    "Errors"
                )
            if refused:
                raise OSError(errno.EACCES, f"S3 refuses to delete: {refused[0].get('Code')}")

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._root + key}


class _Body(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _translated():
            piece = self._stream.read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def close(self) -> None:
        self._stream.close()
        super().close()


@contextmanager
def _translated() -> Iterator[None]:
    """Any caller may see these errors, so they name no address."""
    try:
        try:
            yield
        except S3UploadFailedError as wrapper:
            raise wrapper.__context__ or wrapper from None
    except NoCredentialsError:
        raise OSError(errno.EACCES, "the server has no AWS credentials") from None
    except BotoCoreError as error:
        raise _away(type(error).__name__) from None
    except ClientError as error:
        status = error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
        code = error.response["Error"].get("Code", status)
        if status >= 500 or status in {408, 429}:
            raise _away(f"S3 answers {code}") from None
        raise OSError(
            errno.ENOENT if status == 404 else errno.EACCES, f"S3 answers {code}"
        ) from None


def _away(cause: str) -> StoreUnavailable:
    return StoreUnavailable(f"The jobs' bucket cannot be reached: {cause}. Try again shortly.")
