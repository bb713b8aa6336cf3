"""Takes a job's body to disk as it arrives, and finds out whether it holds a clip."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Collection
from dataclasses import asdict
from email.message import Message
from typing import IO

from ...handlers.blobs import framing, sniff
from ...handlers.clips import formats
from ...handlers.core.limits import Limits
from ...handlers.core.settings import Settings
from ...handlers.core.traits import Traits
from ...handlers.errors import BadRequest, TooLarge
from ...handlers.wire.forms import is_form, spans_of
from ...handlers.wire.headers import QUERY, ROUTE, header_in
from ...handlers.wire.options import Names, request_choices
from ..engine import Deployment
from .record import JobRecord
from .store import Store

_PIECE_BYTES = 2**20
_SNIFFED_BYTES, _HEAD_BYTES = 1024, 4096


def too_large(limit: int, takes_videos: bool) -> TooLarge:
    return TooLarge(
        f"The request is over this server's limit of {limit:,} bytes. Send the image as JPEG, or "
        "raise the setting `max_bytes`."
        + " Send a larger video with `Content-Type: video/mp4`, or as a job."
        * takes_videos
    )


def check_size(size: int, settings: Settings, may_be_video: bool) -> None:
    if may_be_video and size > settings.max_request_bytes:
        Limits(settings, Traits("0..1")).admit_video_bytes(size)
    elif size > settings.max_request_bytes:
        raise too_large(settings.max_request_bytes, takes_videos=False)


async def receive(
    job: JobRecord, pieces: AsyncIterator[bytes], stated: int, deployment: Deployment, store: Store
) -> None:
    """Writes the job's files, and sets its `digest`."""
    settings, size = deployment.shipment.settings, 0
    check_size(stated, settings, _takes_clips(job, deployment))
    store.quota.check_room(job, stated)
    with store.writing():
        store.path(job).mkdir(0o700)
        file = store.path(job, "request").open("wb", buffering=0)
    with file:
        async for piece in _digested(job, pieces, stated, deployment):
            store.quota.check_room(job, size := size + len(piece))
            job.size = size
            await asyncio.to_thread(_write, file, piece, store)
    if _takes_clips(job, deployment):
        await asyncio.to_thread(_set_clip_apart, job, store, deployment.further_inputs, settings)
    check_size(size, settings, may_be_video=bool(job.clip))


async def digest(
    job: JobRecord, pieces: AsyncIterator[bytes], stated: int, deployment: Deployment
) -> None:
    """Sets the `digest` of a job that may repeat an earlier one, and keeps nothing of its body."""
    check_size(stated, deployment.shipment.settings, _takes_clips(job, deployment))
    async for _ in _digested(job, pieces, stated, deployment):
        pass


async def _digested(
    job: JobRecord, pieces: AsyncIterator[bytes], stated: int, deployment: Deployment
) -> AsyncIterator[bytes]:
    """Passes the pieces on while they are within the limit, and then sets the job's `digest`."""
    so_far, may_be_video, head, size = _Digest(job), _takes_clips(job, deployment), b"", 0
    is_one_file = not is_form(header_in(job.headers, "content-type"))
    async for piece in pieces:
        size, head = size + len(piece), head + piece[: _SNIFFED_BYTES - len(head)]
        if len(head) == _SNIFFED_BYTES and is_one_file:
            may_be_video &= bool(sniff.video_format(head))
        check_size(max(size, stated), deployment.shipment.settings, may_be_video)
        if job.key:
            so_far.add(piece)
        yield piece
    job.digest, job.request_bytes = so_far.finish(), size


def _takes_clips(job: JobRecord, deployment: Deployment) -> bool:
    return deployment.takes_clips and not header_in(job.headers, ROUTE)


def _write(file: IO[bytes], piece: bytes, store: Store) -> None:
    with store.writing():
        while piece:
            piece = piece[file.write(piece) :]


class _Digest:
    """Of all that a result depends on. A client picks a new boundary for a form at every try."""

    def __init__(self, job: JobRecord) -> None:
        (parsed := Message())["content-type"] = header_in(job.headers, "content-type")
        self._boundary, self._tail = (parsed.get_boundary() or "").encode("latin-1", "replace"), b""
        named = {name.lower(): value for name, value in job.headers.items()}
        chosen = sorted(
            (name, value)
            for name, value in named.items()
            if name in {"accept", QUERY, ROUTE} or name.startswith(("x-pixserve-", "x-amzn-sage"))
        )
        self._hash = hashlib.sha256(ascii((job.model, chosen, job.fields)).encode())

    def add(self, piece: bytes) -> None:
        if not self._boundary:
            return self._hash.update(piece)
        *whole, last = (self._tail + piece).split(self._boundary)
        end = max(0, len(last) - len(self._boundary) + 1)  # the rest may begin a boundary
        self._tail = last[end:]
        return self._hash.update(b"".join([*whole, last[:end]]))

    def finish(self) -> str:
        self._hash.update(self._tail)
        return self._hash.hexdigest()


class _OnDisk:
    """As much of `bytes` as is needed to take a form apart, for a file of any size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size

    def __getitem__(self, part: slice) -> bytes:
        return os.pread(self._descriptor, max(0, part.stop - part.start), part.start)

    def find(self, wanted: bytes, start: int, end: int) -> int:
        for place in range(start, end, _PIECE_BYTES):
            piece = self[place : min(place + _PIECE_BYTES + len(wanted), end)]
            if (found := piece.find(wanted)) >= 0:
                return place + found
        return -1


def _set_clip_apart(
    job: JobRecord, store: Store, inputs: Collection[str], settings: Settings
) -> None:
    """If the request is for a clip, that gets its own file, which FFmpeg can then read."""
    request = store.path(job, "request")
    with store.writing(), request.open("rb") as file:
        body = _OnDisk(file)
        spans = spans_of(body, header_in(job.headers, "content-type"))
        heads = {
            span: body[span.start : min(span.end, span.start + _HEAD_BYTES)]
            for span in spans
            if not Names(inputs).find(span.name)
        }
        files = [span for span, head in heads.items() if sniff.image_format(head)]
        files = files or [span for span, head in heads.items() if sniff.video_format(head)]
        kinds = (formats.moving_format_at(request, span.start, span.end) for span in files)
        if not (moving := next(filter(None, kinds), None)):
            return
        clip, *further = files
        if further:
            raise BadRequest(
                f"The request holds {len(files)} images or videos. Send one a request."
            )
        check_size(len(body) - (clip.end - clip.start), settings, may_be_video=False)
        fields = {span.name: body[span.start : span.end] for span in spans if span is not clip}
        headers = {name.lower(): value for name, value in job.headers.items()}
        choices = request_choices(fields, headers, inputs, moving)
        if not formats.is_clip(moving, choices.options):
            return
        if len(body) == clip.end - clip.start:
            request.rename(store.path(job, "clip"))
        else:
            with store.path(job, "clip").open("wb") as copy:
                for start in range(clip.start, clip.end, _PIECE_BYTES):
                    copy.write(body[start : min(start + _PIECE_BYTES, clip.end)])
        given = [v if isinstance(v, bytes) else str(v).encode() for v in choices.inputs.values()]
        request.write_bytes(framing.pack({"fields": list(choices.inputs)}, given))
    notes = {"Ignored": choices.ignored} if choices.ignored else {}
    job.clip = {"options": asdict(choices.options), "notes": notes}
