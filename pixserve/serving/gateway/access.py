"""Who may call: tokens with their rate limits, and the origins of pages in a browser."""

from __future__ import annotations

import asyncio
import hmac
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from time import monotonic

from ...handlers.core.values import quoted
from ...handlers.errors import Forbidden, RateLimited, StoreUnavailable, Unauthorized
from ..engine import Answer
from ..jobs.database import Database
from ..jobs.store import Store
from ..tokens import Token

_DATABASE_SECONDS = 0.5
_PREFLIGHT_SECONDS = 7200
"""The longest that Chromium keeps an answer."""


class Access:
    def __init__(self, tokens: Sequence[Token]) -> None:
        """A server that starts with tokens needs one for good, even once it has none left."""
        self.tokens, self.needs_token = tokens, bool(tokens)
        self._buckets: dict[str, tuple[float, float]] = {}
        """For each token's name, how many requests it had left, and when."""

    def identify(self, authorization: str) -> Token | None:
        """Returns None if the server needs no token."""
        if not self.needs_token:
            return None
        scheme, _, given = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("This server needs its token. Send `Authorization: Bearer TOKEN`.")
        secret = given.strip().encode()
        for token in self.tokens:
            if hmac.compare_digest(secret, token.secret.encode()):
                return token
        raise Unauthorized(
            "The token is wrong, or has been removed. Send one that the server knows."
        )

    def charge(self, token: Token | None) -> None:
        """Counts a request against the token's rate. Up to one period's worth is saved up."""
        if not (token and token.rate):
            return
        now, most = monotonic(), token.rate.requests
        interval = token.rate.seconds / most
        left, then = self._buckets.get(token.name, (most, now))
        left = min(left + (now - then) / interval, most)
        if left < 1:
            raise _too_fast(token, (1 - left) * interval)
        self._buckets[token.name] = left - 1, now

    async def charge_everywhere(self, token: Token | None, store: Store) -> None:
        """Servers with one database share each rate. While it is away, each counts alone."""
        if token and token.rate and store.is_shared and store.answers_since:
            name, period = f"{token.name} {token.rate}", token.rate.seconds
            with suppress(StoreUnavailable, TimeoutError):
                charging = store.ask(Database.charge, name, period / token.rate.requests, period)
                if seconds := await asyncio.wait_for(charging, _DATABASE_SECONDS):
                    raise _too_fast(token, seconds)
                return
        self.charge(token)


def _too_fast(token: Token, wait: float) -> RateLimited:
    seconds = math.ceil(wait)
    return RateLimited(
        f"The token {token.name} has used its rate of {token.rate}. Try again in {seconds} s.",
        seconds,
    )


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = origins

    def headers_for(self, origin: str | None) -> dict[str, str]:
        """What every reply carries, errors too, so that an allowed page can read it."""
        headers = {"vary": "Origin"} if self._origins else {}
        if origin and self._allows(origin):
            headers["access-control-allow-origin"] = headers["timing-allow-origin"] = origin
            headers["access-control-expose-headers"] = "*"  # a hook may add any
        return headers

    def preflight(self, headers: Mapping[str, str]) -> Answer:
        """It allows any route, so that the page gets to see a real request's own error."""
        if not self._allows(origin := headers["origin"]):
            raise Forbidden(
                f"Pages from {quoted(origin)} may not call this server. Start it with that origin "
                "as `--cors-origin`."
            )
        allowed = {
            "Access-Control-Allow-Methods": "GET, HEAD, POST, PUT, DELETE",
            "Access-Control-Allow-Headers": headers.get("access-control-request-headers", ""),
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return Answer(200, allowed)

    def _allows(self, origin: str) -> bool:
        return "*" in self._origins or origin in self._origins


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return method == "OPTIONS" and {"origin", "access-control-request-method"} <= headers.keys()
