"""Undoes a request's Content-Encoding."""

from __future__ import annotations

import zlib
from dataclasses import replace

from ..core.values import quoted
from ..errors import BadRequest, TooLarge, UnsupportedMedia
from .messages import Request

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def inflated(request: Request, most_bytes: int) -> Request:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    body = request.fields.get("body")
    # Clients also put "utf-8" and "base64" there, which change nothing for us.
    if encoding in {"br", "zstd", "compress"}:
        raise UnsupportedMedia(
            f"The body is compressed with {quoted(encoding)}. Use gzip, or none."
        )
    if encoding not in {"gzip", "deflate"} or not isinstance(body, bytes | bytearray):
        return request
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = inflater.decompress(body, most_bytes + 1)
    except zlib.error:
        body = b""
    if len(body) > most_bytes:
        raise TooLarge(
            f"The body unpacks to over {most_bytes:,} bytes. Send less, or raise `max_bytes`."
        )
    if not inflater.eof or inflater.unused_data:
        raise BadRequest(f"The body is not one whole {encoding} stream. Compress it again.")
    return replace(request, fields={**request.fields, "body": body})
