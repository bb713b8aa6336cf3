"""Gives a running server its tokens and its certificate again whenever their files change."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..handlers.errors import ServerError, SettingsError
from .hosting import Hosting, checked_pem_files
from .process import Child
from .tokens import UNNAMED, parse_tokens, still_in

logger = logging.getLogger("pixserve")

_POLL_SECONDS = 0.5


class Renewal:
    def __init__(self, hosting: Hosting, child: Child) -> None:
        self._hosting, self._child = hosting, child
        self._tokens = self._last_valid = hosting.tokens
        self._were_named, self._stopped = False, threading.Event()

    def start(self) -> None:
        hosting = self._hosting
        if hosting.token_file:
            self._start([hosting.token_file], self._renew_tokens)
        if hosting.tls_cert and hosting.tls_key:
            self._start([hosting.tls_cert, hosting.tls_key], self._renew_certificate)

    def stop(self) -> None:
        self._stopped.set()

    def _start(self, paths: Sequence[Path], renew: Callable[..., None]) -> None:
        threading.Thread(target=self._watch, args=[paths, renew], daemon=True).start()

    def _watch(self, paths: Sequence[Path], renew: Callable[..., None]) -> None:
        # The files may have changed since they were checked, so the first look counts as news.
        seen = used = None
        with suppress(ServerError):  # the server has ended
            while not self._stopped.wait(_POLL_SECONDS):
                earlier, seen = seen, list(map(_content_of, paths))
                if seen == earlier != used:  # twice the same, so that it is not half written
                    used = seen
                    renew(*seen)

    def _renew_tokens(self, content: bytes | None) -> None:
        path = self._hosting.token_file
        assert path
        self._were_named |= any(token.name != UNNAMED for token in self._last_valid)
        try:
            if content is None:
                raise SettingsError(f"{path} is gone, or cannot be read. Put it back.")
            tokens = self._last_valid = parse_tokens(path, content, self._were_named)
        except Exception as error:  # whatever is wrong, what has left the file must be revoked
            tokens = still_in(content or b"", self._last_valid)
            cause = error if isinstance(error, SettingsError) else f"{path} is malformed. Mend it."
            logger.warning("%s Until then, only earlier tokens that it still holds work.", cause)
        if tokens != self._tokens:
            # A mistake must not hand the first token's rights to the second.
            first = next((each for each in self._last_valid[:1] if each in tokens), None)
            self._child.call("renew_tokens", tokens, first)
            self._tokens, names = tokens, ", ".join(token.name for token in tokens)
            logger.info("The tokens are now: %s.", names or "none, so that every caller is refused")

    def _renew_certificate(self, *_: bytes | None) -> None:
        try:
            checked_pem_files(self._hosting.tls_cert, self._hosting.tls_key)
            self._child.call("renew_certificate")
        except SettingsError as error:
            logger.warning("%s Until then, the server keeps what it read before.", error)


def _content_of(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes() if path.is_file() else None
    return None
