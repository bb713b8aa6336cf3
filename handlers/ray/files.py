"""The two steps of `pixserve run` that Ray Data spreads. A file that fails, fails alone."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

from ..clips.rendering import render
from ..core.failures import as_our_error
from ..core.model import Options, Usage
from ..errors import FileError, PixserveError, summarise
from ..models.base import read_params
from ..models.files import file_work
from ..wire.messages import check_file_format, file_content, notes_of
from .archive import ArchiveWorker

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
    def __init__(
        self,
        format: str,
        quality: int | None,
        params: dict[str, object],
        is_format_open: bool = False,
    ) -> None:
        self._is_format_open = is_format_open
        self._broken: dict[str, Any] = {}
        try:
            self._handler = ArchiveWorker().handler
            check_file_format(format, self._handler.served.signature)
            written = Options(format, quality)
            self._inputs, self._options = read_params(self._handler.served, params, written)
        except PixserveError as failure:
            self._broken = failure.as_json()

    def __call__(self, row: Row) -> Row:
        if self._broken:
            return _row(row, b"", broken=self._broken)
        if "error" in json.loads(row["outcome"]):
            return row
        try:
            given = row["content"], self._inputs, self._options, self._is_format_open
            result = self._handler.worker.scheduler.run(file_work(self._handler.served, *given))
            return _row(row, file_content(result, self._options), notes=notes_of(result))
        except (Exception, SystemExit) as error:
            return _failed(row, as_our_error(error))

    def parsed_options(self) -> Row:
        """Only the model knows which of the parameters are options, and which its own inputs."""
        facts = {"broken": self._broken} if self._broken else {"options": vars(self._options)}
        return _row({"index": 0}, b"", **facts)

    def render(self, segment: bytes) -> Row:
        """Runs one segment of a clip."""
        row = {"index": 0}
        if self._broken:
            return _row(row, b"", broken=self._broken)
        try:
            work = render(segment, self._handler.served, self._inputs, Usage())
            return _row(row, self._handler.worker.scheduler.run(work))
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
