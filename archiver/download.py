"""Streams one URL into one file, with progress. The file is whole, or it is absent."""

from __future__ import annotations

import base64
import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from email.message import Message
from http.client import responses
from pathlib import Path, PurePosixPath
from string import punctuation
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass, url2pathname

import urllib3
from tqdm import tqdm
from urllib3.exceptions import HTTPError

from ..handlers.errors import ModelError
from ..handlers.host.files import write_atomically

Check = Callable[[Path], tuple[str, str] | None]
"""Reads what has arrived, and says what is wrong with it and what to do."""

TIMEOUT_SECONDS = 120
_STREAMED = {"timeout": TIMEOUT_SECONDS, "retries": False, "preload_content": False}
_MOST_REDIRECTS = 10
_CHUNK_BYTES = 2**18
_HOST_AND_PATH = re.compile(
    r"(?:[^/?#]*@)?((?:[^/?#@:]+|\[[\w:.]+\])(?::\d+)?(?:/[^?#]*)?)([?#]|$)"
)
_DENIED = "Check the address, and that you may read it."
_REMEDIES = {401: _DENIED, 403: _DENIED, 404: "Check the address.", 410: "Check the address."}


class DownloadError(ModelError):
    def __init__(self, url: str, cause: str, remedy: str = "Try again.") -> None:
        super().__init__(f"Cannot download {shown(url)}: {cause}. {remedy}")
        self.cause = cause


def refusal(url: str, status: int, remedy: str | None = None) -> DownloadError:
    cause = f"the server says {status} {responses.get(status, '')}".strip()
    return DownloadError(url, cause, remedy or _REMEDIES.get(status, "Try again."))


def shown(url: str) -> str:
    """Without the user, password, query and fragment, any of which may be a secret."""
    scheme, separator, rest = url.partition("://")
    if scheme.lower() != "hf":
        # Where a password's odd characters leave the host in doubt, nothing is shown.
        match = _HOST_AND_PATH.match(rest)
        rest = match[1] if match else "..."
    text = scheme + separator + rest.partition("#")[0]
    return "".join(letter if letter.isprintable() else "?" for letter in text[:300])


def download(
    url: str, path: Path, check: Check, label: str = "", most_bytes: int = 0, rename: bool = False
) -> Path:
    """`check` gets no more than `most_bytes`. With `rename`, the server may name the file."""
    with ExitStack() as stack, unlogged("urllib3.connection", "urllib3.connectionpool"):
        try:
            reply = _follow(url, stack)
        except ValueError:  # its text quotes the URL
            remedy = "Check it, and write special characters of a password as %XX."
            raise DownloadError(url, "that is not a valid address", remedy) from None
        except (HTTPError, OSError) as error:
            raise unreachable(url, error) from None
        headers, due = Message(), reply.length_remaining
        headers["Content-Disposition"] = reply.headers.get("Content-Disposition", "")
        path = path.with_name(safe_name(headers.get_filename() or path.name)) if rename else path
        bar = tqdm(desc=label or safe_name(path.name), total=due, unit="B", unit_scale=True)
        with write_atomically(path) as file, bar:
            try:
                for chunk in reply.stream(_CHUNK_BYTES, decode_content=False):
                    bar.update(file.write(chunk))
                    if 0 < most_bytes < file.tell():
                        break
            except HTTPError:
                how_far = f"{file.tell():,} of {due:,}" if due else f"{file.tell():,}"
                raise DownloadError(url, f"it was cut off after {how_far} bytes") from None
            file.flush()
            if fault := check(Path(file.name)):
                raise DownloadError(url, *fault)
    return path


def safe_name(name: str) -> str:
    name = PurePosixPath(name.replace("\\", "/")).name
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[-100:].lstrip(".-") or "model"


@contextmanager
def unlogged(*loggers: str) -> Iterator[None]:
    """Silences a library that logs whole addresses, with their secrets."""
    with ExitStack() as stack:
        for log in map(logging.getLogger, loggers):
            log.addFilter(nothing := lambda record: False)
            stack.callback(log.removeFilter, nothing)
        yield


def unreachable(url: str, error: BaseException) -> DownloadError:
    """Quotes the system's error beneath `error`, since a library's own text may hold a secret."""
    inner: BaseException | None = error
    while inner and type(inner).__module__ not in {"builtins", "socket", "ssl"}:
        inner = inner.__cause__ or inner.__context__
    cause = inner if isinstance(inner, OSError) else f"no usable answer ({type(error).__name__})"
    return DownloadError(url, str(cause), "Check the address and the network, and try again.")


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _follow(url: str, stack: ExitStack) -> urllib3.BaseHTTPResponse:
    """Follows redirects itself, because each host may need another proxy."""
    first = place = urlsplit(url)
    if first.scheme == "file":
        file = stack.enter_context(Path(url2pathname(first.path)).open("rb"))  # noqa: SIM115
        return urllib3.HTTPResponse(file, preload_content=False)
    for _ in range(_MOST_REDIRECTS):
        host = place.netloc.rpartition("@")[2]
        at_home = (place.scheme, host) == (first.scheme, first.netloc.rpartition("@")[2])
        headers = {"User-Agent": "pixserve"} | (_login(url, "Authorization") if at_home else {})
        pool = urllib3.PoolManager()
        if (proxy := getproxies().get(place.scheme)) and not proxy_bypass(host):
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            pool = urllib3.ProxyManager(proxy, proxy_headers=_login(proxy, "Proxy-Authorization"))
        target = place._replace(netloc=host).geturl()
        reply = pool.urlopen("GET", target, redirect=False, headers=headers, **_STREAMED)
        stack.callback(reply.close)
        if not (location := reply.get_redirect_location()):
            if reply.status >= 300:
                raise refusal(url, reply.status)
            return reply
        before, place = place, urlsplit(urljoin(target, quote(location, punctuation, "latin-1")))
        if place.scheme not in {"https", before.scheme}:
            raise DownloadError(url, f"it redirects from {before.scheme} to {place.scheme}")
    raise DownloadError(url, "its redirects lead nowhere")


def _login(url: str, header: str) -> dict[str, str]:
    parts = urlsplit(url)
    pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {header: f"Basic {base64.b64encode(pair).decode()}"} if "@" in parts.netloc else {}
