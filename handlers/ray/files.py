"""The two steps of `pixserve run` that Ray Data spreads. A file that fails, fails alone."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import FileError, ModelUnavailable, PixserveError, SettingsError, summarise
from ..worker.results import check_format, encoded, notes_of
from .worker import Worker

Row = dict[str, Any]
"""`index`, `content`, and `outcome`: JSON with the result's `notes`, or an `error`."""


def read(row: Row) -> Row:
    source = json.loads(row["source"])  # Arrow takes no file name that is not Unicode
    try:
        if source.startswith("s3://"):
            bucket, _, key = source.removeprefix("s3://").partition("/")
            return _row(row, _s3().get_object(Bucket=bucket, Key=key)["Body"].read())
        return _row(row, Path(source).read_bytes())
    except OSError as error:
        return _failed(row, FileError(f"Cannot read {source}: {error.strerror}. Check the path."))
    except Exception as error:
        remedy = "Check that the cluster's machines have boto3, and may read it."
        return _failed(row, FileError(f"Cannot read {source}: {summarise(error)}. {remedy}"))


class Convert:
    def __init__(self, format: str, quality: int | None) -> None:
        self._format, self._quality = format, quality
        self._worker: Worker | PixserveError
        try:
            self._worker = Worker()
            check_format(format, self._worker.makes_pictures)
        except (ModelUnavailable, SettingsError) as failure:
            self._worker = failure

    def __call__(self, row: Row) -> Row:
        from ..core.failures import as_our_error

        if isinstance(self._worker, PixserveError):
            return _row(row, b"", broken=str(self._worker))
        if "error" in json.loads(row["outcome"]):
            return row
        try:
            result = self._worker.result(row["content"])
            return _row(row, encoded(result, self._format, self._quality), notes=notes_of(result))
        except (Exception, SystemExit) as error:
            return _failed(row, as_our_error(error))


def _row(row: Row, content: bytes, **outcome: object) -> Row:
    return {"index": row["index"], "content": bytes(content), "outcome": json.dumps(outcome)}


def _failed(row: Row, error: PixserveError) -> Row:
    return _row(row, b"", error=error.as_json())


@cache
def _s3() -> Any:
    import boto3

    return boto3.client("s3")
