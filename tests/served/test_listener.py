"""A connection that falls silent is closed, unless it is the server that it waits for."""

import asyncio
import socket

import pytest
from starlette.requests import Request
from starlette.responses import Response

from pixserve.serving.gateway import listener


async def slow_echo(scope, receive, send):
    body = await Request(scope, receive).body()
    await asyncio.sleep(3 * listener.IDLE_SECONDS)
    await Response(body)(scope, receive, send)


@pytest.mark.parametrize(
    ("sent", "ending"),
    [
        (b"", b""),
        (b"POST / HTTP/1.1\r\nContent-Le", b""),
        (b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf", b'send it again."}'),
        (b"POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\nwhole", b"\r\n\r\nwhole"),
    ],
)
def test_silence(monkeypatch, sent, ending):
    monkeypatch.setattr(listener, "IDLE_SECONDS", 0.5)
    server, port = listener.Listener().serve(slow_echo, "127.0.0.1", 0)
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(sent)
        everything = connection.makefile("rb").read()
    server.should_exit = True
    assert everything.endswith(ending) and bool(everything) == bool(ending)
