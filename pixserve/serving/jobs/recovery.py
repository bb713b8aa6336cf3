"""Finds the jobs in a folder at the start, from whatever is left of their records."""

from __future__ import annotations

import json
import logging
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...handlers.blobs import sniff
from ...handlers.clips.formats import ALL_TYPES
from ...handlers.errors import ResultLost
from .database import Database
from .record import RECORD, JobRecord, Stamp, parse

logger = logging.getLogger("pixserve")

DIRECT = ".direct"
"""Ends the name of the folder of a video whose caller waits. No later start needs that."""
CANCELLED = "cancelled"
"""What `request` is renamed to if the disk has no room to record a cancel."""

_FOLDER = re.compile(rf"[0-9a-f]{{32}}({re.escape(DIRECT)})?")
_OURS = re.compile(rf"request|clip|result|{RECORD}|{CANCELLED}|\d+\.segment|\..*\.part")
_HEAD_BYTES = 2**16
_NO_RECORD = ResultLost("The job's record was lost before it had ended. Submit it again.")


def recover(folder: Path, database: Database, rows: Mapping[str, bytes]) -> dict[JobRecord, bool]:
    """Every job, oldest first, and whether its own file is up to date."""
    found, unlisted, orphans = dict[JobRecord, bool](), 0, 0
    knows_all = not (database.is_damaged or database.is_new)
    for path in folder.iterdir():
        if not (_FOLDER.fullmatch(path.name) and path.is_dir()):
            continue
        sizes, key = _sizes_in(path), path.name
        in_row, in_file = parse(rows.get(key, b""), key), parse(_head(path / RECORD, -1), key)
        if job := in_file or (in_row and _with_files(in_row, path, sizes)):
            unlisted += not in_row
        elif not all(map(_OURS.fullmatch, sizes)):
            continue  # the user may have given a folder that holds other things too
        elif path.suffix or (knows_all and key not in rows and not {"result", RECORD} & {*sizes}):
            shutil.rmtree(path, ignore_errors=True)  # no caller was ever given its id
            continue
        else:
            job, orphans = (
                _from_files(JobRecord("unknown", {}, id=key, owner=""), path, sizes),
                orphans + 1,
            )
        found[job] = bool(in_file)
        if CANCELLED in sizes and not job.finished:
            job.status, job.finished, job.files, found[job] = "cancelled", time.time(), {}, False
            job.size = 0
    _report(database, unlisted, orphans, len(rows.keys() - {job.id for job in found}))
    return dict(sorted(found.items(), key=lambda each: each[0].created))


def _with_files(job: JobRecord, path: Path, sizes: Mapping[str, int]) -> JobRecord:
    """Adds what a row does not say. It may also be older than the folder."""
    if job.finished:
        job.files = {name: Stamp(size) for name, size in sizes.items() if name == "result"}
        job.files |= {"result": Stamp(job.size)} if job.reply else {}
    elif "result" in sizes and "request" not in sizes and CANCELLED not in sizes:
        return _from_files(job, path, sizes)
    else:
        names = ["request", "clip"] if job.clip else ["request"]
        job.files = {name: Stamp(sizes.get(name, 0)) for name in names}
        job.sent = job.headers, job.fields
    return job


def _from_files(job: JobRecord, path: Path, sizes: Mapping[str, int]) -> JobRecord:
    """Ends a job as its files suggest, and keeps them all for the usual time."""
    job.files = {name: Stamp(size) for name, size in sizes.items() if name != RECORD}
    job.status, job.finished, job.size = "failed", time.time(), sum(sizes.values())
    if "request" in sizes or "result" not in sizes:  # the upload goes once the result is whole
        job.error = _NO_RECORD.as_json()
        return job
    head = _head(path / "result", _HEAD_BYTES)
    kind = ALL_TYPES.get(sniff.image_format(head) or sniff.video_format(head) or "")
    kind = kind or ("application/json" if head[:1] in {b"{", b"["} else "application/octet-stream")
    job.reply = {"status": 200, "headers": {"Content-Type": kind}}
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if (error := json.loads(head))["code"] in range(400, 600) and error["message"]:
            job.error, job.reply["status"] = error, error["code"]
            return job
    job.status, job.progress = "succeeded", 1.0
    return job


def _report(database: Database, unlisted: int, orphans: int, gone: int) -> None:
    if unlisted or database.is_damaged:
        logger.warning(
            "%s is damaged or out of date. The rows of %d jobs are rebuilt from their folders.",
            *(database.path, unlisted),
        )
    if orphans:
        logger.warning(
            "The records of %d jobs in %s are lost. Their files are kept for `--jobs-keep-seconds` "
            "from now. Since their owners are not known, only a server without tokens gives them "
            "out.%s",
            *(orphans, database.path.parent),
            f" The damaged database is now {database.set_aside()}." if database.is_damaged else "",
        )
    if gone:
        logger.warning("%d jobs in %s have no folder, and count as deleted.", gone, database.path)


def _sizes_in(path: Path) -> dict[str, int]:
    with suppress(OSError):
        return {file.name: file.lstat().st_size for file in path.iterdir()}
    return {"unreadable": 0}


def _head(path: Path, size: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(size)
    return b""
