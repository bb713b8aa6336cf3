"""The worker's end of its connection to the gateway. wire/channel.py has the messages."""

from __future__ import annotations

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ..blobs import framing
from ..core.model import Ticket
from ..scheduling.work import Declined
from ..wire import channel as messages
from ..wire.channel import FromWorker, Hello, Invitation
from ..wire.messages import Reply
from .context import RequestContext
from .worker import Worker

logger = logging.getLogger("pixserve")

_PROGRESS_SECONDS = 0.1
_CONNECT_SECONDS, _RECONNECT_SECONDS = 3, 2
_BUFFER_BYTES = 2**20


def invitation() -> Invitation | None:
    """Returns None where there is no gateway."""
    given = os.environ.get(messages.VARIABLE)
    return Invitation(**json.loads(given)) if given else None


class Channel(logging.Handler):
    """As a handler of the log, it passes lines on to the gateway."""

    def __init__(self, invited: Invitation, hello: Hello, worker: Worker) -> None:
        """Tries to connect before it returns, so that the gateway knows of it once it is ready."""
        super().__init__(logging.INFO)
        self._invited, self._hello = invited, hello
        self._worker, self._scheduler = worker, worker.scheduler
        self._link: socket.socket | None = None
        self._writing, self._has_work = threading.RLock(), threading.Event()
        self._computing = set[str]()
        self._is_leaving = False
        if error := self._connect():
            logger.warning(
                "The worker cannot reach the gateway at %s (%r). So it is slower, and its long "
                "work shows no progress and cannot be cancelled. Check the firewall between them.",
                *(invited.address, error),
            )
        self._reader = threading.Thread(target=self._keep_reading, daemon=True)
        self._reader.start()
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def computing(self, tickets: Sequence[Ticket]) -> None:
        """A batch is announced once, and not again as each of its calls ends."""
        if not self._computing.issuperset(ids := [ticket.id for ticket in tickets]):
            self._computing = set(ids)
            self._send(messages.Computing(ids))
            self._has_work.set()

    def leave(self) -> None:
        """Returns once it has answered all that the gateway has sent."""
        self._is_leaving = True
        self._send(messages.Leaving())
        self._reader.join()

    def emit(self, record: logging.LogRecord) -> None:
        self._send(messages.Logged(record.levelno, record.getMessage()))

    def _connect(self) -> OSError | None:
        address = self._invited.address
        link = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        try:
            link.settimeout(_CONNECT_SECONDS)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            if not isinstance(address, str):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            link.connect(address if isinstance(address, str) else tuple(address))
            link.sendall(b"".join([self._invited.secret.encode(), *messages.pack(self._hello)]))
            link.settimeout(None)
        except OSError as error:
            link.close()
            return error
        self._link, self._computing = link, set()
        return None

    def _keep_reading(self) -> None:
        while True:
            if link := self._link:
                with link, link.makefile("rb") as file, suppress(OSError, EOFError):
                    while True:
                        self._obey(messages.unpack(*framing.read(file)), link)
                self._link = None
            if self._is_leaving:
                return
            time.sleep(_RECONNECT_SECONDS)
            self._connect()  # the gateway then cancels whatever it has given up

    def _obey(self, message: object, link: socket.socket) -> None:
        match message:
            case messages.Submit(key, headers, only_if_short, names, contents):
                fields = dict(zip(names, contents, strict=True))
                request = RequestContext(headers).request(fields, key, Ticket(key))
                reply = self._worker.submit(request, only_if_short)
                reply.add_done_callback(partial(self._answer, key, link))
                self._has_work.set()
            case messages.Cancel(key):
                self._scheduler.cancel(key)
            case messages.Recall(key):
                self._scheduler.recall(key)

    def _answer(self, key: str, link: socket.socket, future: Future[Reply]) -> None:
        """It goes only to the connection that asked."""
        if isinstance((reply := future.result()).error, Declined):
            self._send(messages.Returned(key), link)
            return
        facts = key, reply.status, reply.http_headers(), reply.account()
        self._send(messages.Answered(*facts, [reply.body]), link)

    def _keep_reporting(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            time.sleep(_PROGRESS_SECONDS)
            if done := {each.id: each.done for each in self._scheduler.tickets if each.id}:
                self._has_work.set()
                self._send(messages.Progress(done))

    def _send(self, message: FromWorker, link: socket.socket | None = None) -> None:
        pieces = messages.pack(message)
        if sum(map(len, pieces)) <= _BUFFER_BYTES:
            pieces = [b"".join(pieces)]
        if link := link or self._link:
            with self._writing, suppress(OSError):  # the reader finds the connection closed too
                for piece in pieces:
                    link.sendall(piece)
