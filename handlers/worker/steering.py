"""Lets the gateway steer work that a worker has begun, which neither engine can do by itself.

While a batch runs for long, a thread checks in with the gateway ten times a second. It reports each
request's progress, and learns which are cancelled and whether a short request waits. If one does,
the model's own thread fetches it at its next pause, answers it, and goes on where it was.
The other end is pixserve/serving/gateway/steering.py.
"""

from __future__ import annotations

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..core import framing
from ..core.framing import Head
from ..core.model import Control, Ticket
from ..wire.headers import STEERING_VARIABLE
from ..wire.messages import Reply, Request

logger = logging.getLogger("pixserve")

_CHECK_IN_SECONDS = 0.1
_TIMEOUT_SECONDS = 30
_RECONNECT_SECONDS = 10
_MOST_CREDIT_SECONDS = 1.0
_UNDISTURBED_SECONDS = 0.4
"""Work that is done sooner is short itself, and pauses for no one."""

AnswerShort = Callable[[dict[str, bytes], dict[str, str], Ticket], Reply | None]
"""Takes a request's fields, headers and ticket. Returns None if the request is not short."""


class Steering:
    def __init__(self, address: Any, secret: str, answer_short: AnswerShort) -> None:
        self._address, self._secret, self._answer_short = address, secret, answer_short
        self._link: Any = None
        self._talking, self._failed_at = threading.Lock(), float("-inf")
        self._batch: tuple[list[Ticket], Control, float] | None = None
        self._has_work, self._someone_waits = threading.Event(), False
        self._credit, self._resumed_at = 0.0, 0.0
        """Long work earns a second of credit with each second, and short requests spend it."""
        threading.Thread(target=self._keep_checking_in, daemon=True).start()

    @classmethod
    def find(cls, answer_short: AnswerShort) -> Steering | None:
        """Returns None where there is no gateway."""
        given = json.loads(os.environ.get(STEERING_VARIABLE) or "null")
        return given and cls(given["address"], given["secret"], answer_short)

    @contextmanager
    def steering(
        self, requests: Sequence[Request], control: Control
    ) -> Iterator[Callable[[], None]]:
        tickets = [request.ticket for request in requests if request.ticket]
        self._credit, self._resumed_at = -_UNDISTURBED_SECONDS, time.monotonic()
        self._batch, self._someone_waits = (tickets, control, time.monotonic()), False
        if tickets:
            self._has_work.set()
        try:
            yield partial(self._give_way, tickets, control)
        finally:
            self._has_work.clear()
            self._batch = None

    def _keep_checking_in(self) -> None:
        while self._has_work.wait():
            time.sleep(_CHECK_IN_SECONDS)
            if not (batch := self._batch) or time.monotonic() - batch[2] < _CHECK_IN_SECONDS:
                continue
            tickets, control, _ = batch
            orders = self._ask(_report("check-in", tickets))[0]
            for ticket in tickets:
                ticket.is_cancelled |= ticket.id in orders.get("cancelled", ())
            self._someone_waits = bool(orders.get("someone_waits"))
            control.abort_if_cancelled()
            del batch, control

    def _give_way(self, tickets: list[Ticket], control: Control) -> None:
        if not self._someone_waits:
            return
        earned = time.monotonic() - self._resumed_at
        self._credit = min(self._credit + earned, _MOST_CREDIT_SECONDS)
        while self._credit > 0 and self._someone_waits and not control.is_cancelled:
            started = time.monotonic()
            head, blocks = self._ask(_report("take", tickets))
            if "id" not in head:
                self._someone_waits = False
                break
            fields = dict(zip(head["fields"], blocks, strict=True))
            reply = self._answer_short(fields, head["headers"], Ticket(head["id"]))
            if reply:
                facts = {"status": reply.status, "headers": reply.http_headers()}
                facts |= {"action": "reply", "account": reply.account()}
                self._ask(facts, [bytes(reply.body)])
            else:
                self._ask({"action": "decline"})
            self._credit -= time.monotonic() - started
        self._resumed_at = time.monotonic()

    def _ask(self, head: Head, blocks: Sequence[bytes] = ()) -> tuple[Head, list[bytes]]:
        """Without the gateway the answer is empty, and work simply runs to its end."""
        with self._talking:
            if time.monotonic() - self._failed_at < _RECONNECT_SECONDS:
                return {}, []
            try:
                self._link = self._link or self._connect()
                self._link.write(framing.pack(head, blocks))
                self._link.flush()
                return framing.read(self._link)
            except (OSError, EOFError) as error:
                logger.warning(
                    "The worker cannot reach the gateway at %s (%r), so its long work shows no "
                    "progress and cannot be cancelled. Check the firewall between them.",
                    *(self._address, error),
                )
                self._link, self._failed_at = None, time.monotonic()
                return {}, []

    def _connect(self) -> Any:
        is_local = isinstance(self._address, str)
        with socket.socket(socket.AF_UNIX if is_local else socket.AF_INET) as link:
            link.settimeout(_TIMEOUT_SECONDS if is_local else _TIMEOUT_SECONDS / 10)
            link.connect(self._address if is_local else tuple(self._address))
            link.settimeout(_TIMEOUT_SECONDS)
            link.sendall(self._secret.encode())
            return link.makefile("rwb")  # which keeps the socket open


def _report(action: str, tickets: list[Ticket]) -> Head:
    return {
        "action": action,
        "progress": {ticket.id: ticket.done for ticket in tickets},
        "running": [ticket.id for ticket in tickets if ticket.is_running],
    }
