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
from .tokens import UNNAMED, read_tokens

logger = logging.getLogger("pixserve")

_POLL_SECONDS = 0.5


class Renewal:
    def __init__(self, hosting: Hosting, child: Child) -> None:
        self._hosting, self._child, self._tokens = hosting, child, hosting.tokens
        self._were_named, self._stopped = False, threading.Event()
        if hosting.token_file and hosting.token_file.is_file():  # a pipe can be read only once
            self._start([hosting.token_file], self._renew_tokens)
        if hosting.tls_cert and hosting.tls_key:
            self._start([hosting.tls_cert, hosting.tls_key], self._renew_certificate)

    def stop(self) -> None:
        self._stopped.set()

    def _start(self, paths: Sequence[Path], renew: Callable[[], None]) -> None:
        threading.Thread(target=self._watch, args=[paths, renew], daemon=True).start()

    def _watch(self, paths: Sequence[Path], renew: Callable[[], None]) -> None:
        # The files may have changed while the models loaded, so the first look counts as news.
        seen = used = None
        with suppress(ServerError):  # the server has ended
            while not self._stopped.wait(_POLL_SECONDS):
                earlier, seen = seen, list(map(_content_of, paths))
                if seen == earlier != used:  # twice the same, so that it is not half written
                    used = seen
                    try:
                        renew()
                    except SettingsError as error:
                        logger.warning(
                            "%s Until then, the server keeps what it read before.", error
                        )

    def _renew_tokens(self) -> None:
        assert self._hosting.token_file
        self._were_named |= any(token.name != UNNAMED for token in self._tokens)
        tokens = read_tokens(self._hosting.token_file, self._were_named)
        if tokens != self._tokens:
            self._child.call("renew_tokens", tokens)
            self._tokens, names = tokens, ", ".join(token.name for token in tokens)
            logger.info("The tokens are now: %s.", names or "none, so that every caller is refused")

    def _renew_certificate(self) -> None:
        checked_pem_files(self._hosting.tls_cert, self._hosting.tls_key)
        self._child.call("renew_certificate")


def _content_of(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None
