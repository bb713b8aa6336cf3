"""Streams one URL into one file, with progress. The file is whole, or it is absent."""

from __future__ import annotations

import base64
import hashlib
import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote_to_bytes, urlsplit, urlunsplit

from tqdm import tqdm

from ..handlers.core.files import write_atomically
from ..handlers.errors import ModelError

Check = Callable[[BinaryIO], tuple[str, str] | None]
"""Reads what has arrived, and says what is wrong with it and what to do."""

_TIMEOUT_SECONDS = 120
_CHUNK_BYTES = 2**18
_HOST_AND_PATH = re.compile(
    r"(?:[^/?#]*@)?((?:[^/?#@:]+|\[[\w:.]+\])(?::\d+)?(?:/[^?#]*)?)([?#]|$)"
)
_DENIED = "Check the address, and that you may read it."
_REMEDIES = {401: _DENIED, 403: _DENIED, 404: "Check the address.", 410: "Check the address."}


class DownloadError(ModelError):
    def __init__(self, url: str, cause: str, remedy: str = "Try again.", status: int = 0) -> None:
        super().__init__(f"Cannot download {shown(url)}: {cause}. {remedy}")
        self.url, self.cause, self.http_status = url, cause, status


def shown(url: str) -> str:
    """Without the user, password, query and fragment, any of which may be a secret."""
    scheme, separator, rest = url.partition("://")
    if scheme.lower() != "hf":
        # Where a password's odd characters leave the host in doubt, nothing is shown.
        match = _HOST_AND_PATH.match(rest)
        rest = match[1] if match else "..."
    text = scheme + separator + rest.partition("#")[0]
    return "".join(letter if letter.isprintable() else "?" for letter in text[:300])


class Download:
    def __init__(self, url: str, response: Any) -> None:
        self._url, self._response = url, response
        self.suggested_name: str | None = response.headers.get_filename()

    def chunks(self) -> Iterator[bytes]:
        received, due = 0, self._length()
        with _explained(self._url):
            while chunk := self._response.read(_CHUNK_BYTES):
                received += len(chunk)
                yield chunk
        if due and received < due:
            raise DownloadError(self._url, f"it was cut off after {received:,} of {due:,} bytes")

    def save(self, path: Path, check: Check, label: str, most_bytes: int | None = None) -> None:
        """`check` can still keep the file from appearing. It gets no more than `most_bytes`."""
        bar = tqdm(desc=label, total=self._length(), unit="B", unit_scale=True)
        with write_atomically(path) as file, bar:
            for chunk in self.chunks():
                bar.update(file.write(chunk))
                if most_bytes and file.tell() > most_bytes:
                    break
            file.flush()
            with Path(file.name).open("rb") as arrived:
                if fault := check(arrived):
                    raise DownloadError(self._url, *fault)

    def _length(self) -> int | None:
        length = self._response.headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None


@contextmanager
def opened(url: str, token: str | None = None) -> Iterator[Download]:
    with _explained(url):
        response = urllib.request.build_opener(_Redirects).open(
            _request(url, token), timeout=_TIMEOUT_SECONDS
        )
    with response:
        yield Download(url, response)


def sha256_of(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()


def _request(url: str, token: str | None) -> urllib.request.Request:
    parts = urlsplit(url)
    if parts.scheme != "file" and (not parts.hostname or parts.port == 0):
        raise ValueError
    user, _, host = parts.netloc.rpartition("@")
    path, query = (quote(part, safe="%/:@!$&'()*+,;=?[]") for part in (parts.path, parts.query))
    request = urllib.request.Request(urlunsplit((parts.scheme, host, path, query, "")))
    request.add_header("User-Agent", "pixserve")
    if user:
        pair = base64.b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode()
        request.add_unredirected_header("Authorization", f"Basic {pair}")
    elif token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


class _Redirects(urllib.request.HTTPRedirectHandler):
    http_error_308 = urllib.request.HTTPRedirectHandler.http_error_302  # Python 3.10 lacks it

    def redirect_request(self, req: Any, fp: Any, code: int, *rest: Any) -> Any:  # type: ignore[override]
        before, after = urlsplit(req.full_url), urlsplit(rest[-1])
        if after.scheme not in {"https", before.scheme}:
            raise urllib.error.URLError(f"it redirects from {before.scheme} to {after.scheme}")
        following = super().redirect_request(req, fp, 302, *rest)
        if following and before[:2] == after[:2] and req.has_header("Authorization"):
            following.add_unredirected_header("Authorization", req.get_header("Authorization"))
        return following


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        error.close()
        status = f"{error.code} {http.client.responses.get(error.code, '')}".strip()
        cause = "its redirects lead nowhere" if error.code < 400 else f"the server says {status}"
        raise DownloadError(
            url, cause, _REMEDIES.get(error.code, "Try again."), error.code
        ) from None
    except http.client.IncompleteRead:
        raise DownloadError(url, "it was cut off") from None
    except (ValueError, http.client.InvalidURL):  # their text quotes the URL or the token
        remedy = "Check it, and write special characters of a password as %XX."
        raise DownloadError(url, "that is not a valid address or token", remedy) from None
    except http.client.HTTPException as error:
        raise DownloadError(url, f"the answer is not HTTP ({type(error).__name__})") from None
    except OSError as error:
        remedy = "Check the address and the network, and try again."
        raise DownloadError(url, str(getattr(error, "reason", None) or error), remedy) from None
