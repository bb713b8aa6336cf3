"""HTTP for `Client`: kept connections, retries within a deadline, and errors as our classes."""

from __future__ import annotations

import json
import logging
import math
import os
import random
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import urllib3
from urllib3 import exceptions

from ..handlers import errors
from ..handlers.core.failures import ERRORS_BY_NAME
from ..handlers.errors import FileError, PixserveError, ServerError, SettingsError, WorkerDied

logger = logging.getLogger("pixserve.client")

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
_KEPT_CONNECTIONS = 32
_RETRIED = (429, 502, 503)  # 502 is how a proxy reports a dropped connection
_MOST_DEATHS = 3
"""A request that is on this many workers as they die is probably what kills them."""

# For errors that a proxy or plain TorchServe made. The first class with a status stands for it.
_BY_STATUS = {kind.status: kind for kind in reversed(ERRORS_BY_NAME.values()) if kind.status < 504}
Upload = Callable[[], Iterator[bytes]]
"""Gives a body in pieces, from its start at every try."""

_JITTER = random.SystemRandom()  # leaves the caller's seeded sequence alone


class Transport:
    def __init__(
        self,
        url: str,
        token: str | None,
        ca_file: str | os.PathLike[str] | None,
        timeout: float,
        retry_seconds: float,
    ) -> None:
        self.url = _checked(url)
        if not (timeout > 0 and retry_seconds >= 0):
            raise SettingsError("`timeout` must be above 0, and `retry_seconds` 0 or more.")
        token = (token or "").strip()
        if not re.fullmatch(r"[ -~]*", token):
            raise SettingsError("The token has a character that no header can carry. Copy it anew.")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._timeout, self._retry_seconds = timeout, retry_seconds
        self._pool = urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS, ssl_context=_trusting(ca_file))

    def close(self) -> None:
        self._pool.clear()

    def request(
        self,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        retry: bool = True,
    ) -> bytes:
        """GETs `path`, or POSTs `body` to it. Returns the body of a 2xx reply, or raises."""
        return self.exchange("GET" if body is None else "POST", path, body, headers, retry).data

    def exchange(
        self,
        method: str,
        path: str,
        body: bytes | Upload | None = None,
        headers: Mapping[str, str] | None = None,
        retry: bool = True,
        streams: bool = False,
    ) -> urllib3.BaseHTTPResponse:
        """Returns a 2xx reply, or raises. With `streams`, the caller reads its body."""
        deadline = time.monotonic() + self._timeout
        last_try, pause, deaths = math.inf, _FIRST_PAUSE_SECONDS, 0
        while True:
            try:
                reply = self._send(method, path, body, headers or {}, deadline, streams)
            except exceptions.HTTPError as cause:
                error, passing = self._unreachable(cause)
                asked = 0.0
            else:
                if 200 <= reply.status < 300:
                    return reply
                error, passing, asked = _error_of(reply), reply.status in _RETRIED, _asked(reply)
            deaths += isinstance(error, WorkerDied)
            now = time.monotonic()
            last_try = min(last_try, deadline, now + self._retry_seconds)
            wait = asked + _JITTER.uniform(pause / 2, pause)
            if not (retry and passing) or deaths == _MOST_DEATHS or now + wait >= last_try:
                raise error
            logger.debug("Trying again in %.1f s after %r", wait, error)
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _send(
        self,
        method: str,
        path: str,
        body: bytes | Upload | None,
        headers: Mapping[str, str],
        deadline: float,
        streams: bool,
    ) -> urllib3.BaseHTTPResponse:
        seconds = deadline - time.monotonic()
        seconds = None if seconds == math.inf else max(seconds, 0.001)  # type: ignore[assignment]
        # A large upload may take longer than that in all, as long as it moves.
        each = urllib3.Timeout(connect=seconds, read=seconds)
        return self._pool.request(
            method,
            self.url + path,
            body=body() if callable(body) else body,
            headers={**headers, **self._headers},
            timeout=each if callable(body) else urllib3.Timeout(total=seconds),
            preload_content=not streams,
            retries=False,
            redirect=False,
        )

    def _unreachable(self, cause: exceptions.HTTPError) -> tuple[PixserveError, bool]:
        """The error, and whether it may pass."""
        reason = cause.__cause__ or (cause.args[-1] if cause.args else cause)
        # NewConnectionError is a TimeoutError too.
        if isinstance(cause, exceptions.TimeoutError) and isinstance(reason, TimeoutError):
            text = f"{self.url} gave no answer in {self._timeout:g} s. Raise `timeout`."
            return ServerError(text), False
        if isinstance(cause, exceptions.SSLError) and not isinstance(reason, ssl.SSLEOFError):
            text = (
                f"TLS with {self.url} failed: {reason}. Check that the server uses TLS, and give "
                "a private certificate as `ca_file`."
            )
            return ServerError(text), False
        text = (
            f"The connection to {self.url} failed: {reason}. "
            "Check the address, http or https, and that the server is running."
        )
        return ServerError(text), not isinstance(cause, exceptions.NameResolutionError)


def _checked(url: str) -> str:
    with suppress(exceptions.LocationParseError):
        parts = urllib3.util.parse_url(url)
        extra = parts.auth or parts.query or parts.fragment
        if parts.scheme in ("http", "https") and parts.host and not extra:
            return parts.url.rstrip("/")
    raise SettingsError(
        "The URL must be like http://127.0.0.1:8080, with a path if a proxy adds one, "
        "but no password or query."
    )


def _trusting(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext | None:
    try:
        return ssl.create_default_context(cafile=Path(ca_file).expanduser()) if ca_file else None
    except OSError as error:
        raise FileError(
            f"Cannot use {ca_file} as `ca_file`: {error.strerror}. Give a PEM certificate."
        ) from None


def _asked(reply: urllib3.BaseHTTPResponse) -> float:
    """The seconds in Retry-After, which may be a date."""
    with suppress(exceptions.InvalidHeader, ValueError, OverflowError):
        return urllib3.Retry().get_retry_after(reply) or 0.0
    return 0.0


def error_in(said: Any, status: int) -> PixserveError:
    """The error that a server's JSON describes."""
    general = errors.BadRequest if 400 <= status < 500 else ServerError
    kind = ERRORS_BY_NAME.get(str(said.get("type"))) or _BY_STATUS.get(status, general)
    return kind(str(said.get("message")))


def _error_of(reply: urllib3.BaseHTTPResponse) -> PixserveError:
    if place := reply.get_redirect_location():
        return ServerError(
            f"The server redirects to {place!r}. The client follows no redirect, so that the "
            "token and the image go nowhere else: use that address if you trust it."
        )
    name, message = "", f"The server answered {reply.status} {reply.reason}: {reply.data[:200]!r}"
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        said = json.loads(reply.data)
        message, name = str(said["message"]), str(said["type"])
    error = error_in({"type": name, "message": message}, reply.status)
    error.request_id = reply.headers.get("X-Request-Id")
    if isinstance(error, errors.RateLimited):
        error.retry_seconds = math.ceil(_asked(reply))
    return error
