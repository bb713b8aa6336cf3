"""Stands before TorchServe's management port when the server has a token.

Anyone on the machine may read, as they may read the metrics. A change needs the token.
"""

from __future__ import annotations

import asyncio

import urllib3
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ...handlers import errors
from ..gateway.access import Access
from ..tokens import UNNAMED, Token

_READING = {"GET", "OPTIONS"}


class ManagementPort:
    token: str

    def __init__(self, inner_port: int) -> None:
        """TorchServe listens on `inner_port`, where every request needs the token."""
        self._pool = urllib3.HTTPConnectionPool("127.0.0.1", inner_port, retries=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            if request.method not in _READING:
                access = Access([Token(UNNAMED, self.token)])
                access.identify(request.headers.get("authorization", ""))
            response = await asyncio.to_thread(self._forward, request)
        except errors.PixserveError as error:
            response = JSONResponse(error.as_json(), error.status)
        await response(scope, receive, send)

    def _forward(self, request: Request) -> Response:
        """The body is left out: only loading a model takes one, and that is switched off."""
        path, query = (request.scope[key].decode("latin-1") for key in ("raw_path", "query_string"))
        try:
            reply = self._pool.urlopen(
                request.method,
                f"{path}?{query}" if query else path,
                headers={"Authorization": f"Bearer {self.token}"},
                assert_same_host=False,
            )
        except urllib3.exceptions.HTTPError:
            raise errors.ModelUnavailable("TorchServe does not answer. See the log.") from None
        return Response(reply.data, reply.status, media_type=reply.headers.get("content-type"))
