"""What `Client` does with jobs. Large files stream in both directions."""

from __future__ import annotations

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tqdm import tqdm
from urllib3 import exceptions
from urllib3.fields import format_multipart_header_param

from ..handlers.errors import BadRequest, Cancelled, FileError, PixserveError, ServerError
from .payloads import ImageLike, as_body, portable
from .transport import Transport, error_in

_PIECE_BYTES = 2**20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_MOST_BREAKS = 5
_BAR = "{percentage:3.0f}%|{bar}| [{elapsed} gone, {remaining} left]"


@dataclass(frozen=True)
class Job:
    """A job as it was when the server was last asked."""

    id: str
    status: str
    """`queued`, `running`, `succeeded`, `failed` or `cancelled`."""
    progress: float
    error: PixserveError | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in {"queued", "running"}


def submit(
    transport: Transport, path: str, file: ImageLike, inputs: Mapping[str, Any], key: str | None
) -> Job:
    if key is not None and not (key.strip() and key.isascii() and key.isprintable()):
        raise BadRequest("`idempotency_key` must be ASCII text. Use a UUID.")
    main = Path(file).expanduser() if isinstance(file, str | os.PathLike) else as_body(file)
    # With a key, a try whose reply was lost cannot become a second job.
    headers = {"Prefer": "respond-async", "Idempotency-Key": key or secrets.token_hex(16)}
    parts, headers["Content-Type"] = [main], "application/octet-stream"
    if given := {name: portable(value) for name, value in inputs.items() if value is not None}:
        boundary = secrets.token_hex(16)
        parts = list(_form({"strict": True, **given, "the photo": main}, boundary))
        headers["Content-Type"] = f"multipart/form-data; boundary={boundary}"

    def pieces() -> Iterator[bytes]:
        for part in parts:
            yield from [part] if isinstance(part, bytes) else _read(part)

    headers["Content-Length"] = str(sum(map(_size, parts)))
    reply = transport.exchange("POST", path, pieces, headers)
    if reply.status != 202:
        raise ServerError(
            f"{transport.url} answered at once, so it has no jobs. Start it with `pixserve serve`."
        )
    return _job_in(reply.data)


def ask(transport: Transport, method: str, job: Job | str, action: str = "") -> Job:
    return _job_in(transport.exchange(method, _path(job) + action).data)


def wait(
    transport: Transport,
    job: Job | str,
    progress: Callable[[float], object] | bool,
    timeout: float | None,
) -> Job:
    started, pause, told = time.monotonic(), _FIRST_PAUSE_SECONDS, None
    with tqdm(total=1, bar_format=_BAR, smoothing=0, disable=progress is not True) as bar:
        while True:
            now = ask(transport, "GET", job)
            bar.update(max(0, now.progress - bar.n))
            if callable(progress) and now.progress != told:
                progress(told := now.progress)
            if now.error or now.status == "cancelled":
                raise now.error or Cancelled("The job was cancelled. Submit it again.")
            if now.has_ended:
                return now
            if timeout is not None and time.monotonic() - started > timeout:
                raise ServerError(
                    f"The job is still {now.status} after {timeout:g} s, at {now.progress:.0%}. "
                    "It goes on: wait again, or cancel it."
                )
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_SECONDS))


def download(transport: Transport, job: Job | str) -> Iterator[bytes]:
    have, breaks = 0, 0
    while True:
        rest = {"Range": f"bytes={have}-"} if have else {}
        reply = transport.exchange("GET", f"{_path(job)}/result", headers=rest, streams=True)
        try:
            if have and reply.status != 206:
                raise ServerError("The download broke off, and a proxy hides ranges. Try again.")
            for piece in reply.stream(_PIECE_BYTES):
                have, breaks = have + len(piece), 0
                yield piece
            return
        except exceptions.HTTPError as error:
            if (breaks := breaks + 1) == _MOST_BREAKS:
                raise ServerError(f"The download keeps breaking off: {error}. Try again.") from None
        finally:
            reply.close()
            reply.release_conn()


def _form(fields: Mapping[str, Any], boundary: str) -> Iterator[bytes | Path]:
    for name, value in fields.items():
        label = format_multipart_header_param("name", name)
        yield f"--{boundary}\r\nContent-Disposition: form-data; {label}\r\n\r\n".encode()
        text = value if isinstance(value, str | bytes | Path) else json.dumps(value)
        yield text.encode() if isinstance(text, str) else text
        yield b"\r\n"
    yield f"--{boundary}--\r\n".encode()


def _size(part: bytes | Path) -> int:
    if isinstance(part, bytes):
        return len(part)
    try:
        with part.open("rb") as file:
            return file.seek(0, os.SEEK_END)
    except OSError as error:
        raise FileError(f"Cannot read {part}: {error.strerror}. Check the path.") from None


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _path(job: Job | str) -> str:
    return f"/jobs/{quote(job if isinstance(job, str) else job.id, safe='')}"


def _job_in(reply: bytes) -> Job:
    said = json.loads(reply)
    error = said.get("error")
    return Job(
        said["id"], said["status"], said["progress"], error and error_in(error, error["code"])
    )
