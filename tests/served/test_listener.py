"""A client that is silent or too slow is dropped, unless it is the server that it waits for."""

import asyncio
import re
import socket
import time
from contextlib import contextmanager, suppress

import pytest
from starlette.requests import Request
from starlette.responses import Response

from pixserve.serving.gateway import connection, listener
from tests.support import eventually

LIMIT = 1.0


async def slow_echo(scope, receive, send):
    body = await Request(scope, receive).body()
    await asyncio.sleep(3 * LIMIT)
    await Response(bytes(10**8) if body == b"large" else body)(scope, receive, send)


@pytest.fixture
def connect(monkeypatch):
    for name in ("IDLE_SECONDS", "UPLOAD_SECONDS", "UNREAD_SECONDS"):
        monkeypatch.setattr(connection, name, LIMIT)
    server, port = listener.Listener().serve(slow_echo, "127.0.0.1", 0)

    @contextmanager
    def connected(sent):
        with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
            client.sendall(sent)
            yield client

    connected.open = server.server_state.connections
    yield connected
    server.should_exit = True


def head(length):
    return b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % length


@pytest.mark.parametrize(
    ("sent", "ending"),
    [
        (b"", b""),
        (b"POST / HTTP/1.1\r\nContent-Le", b'send it again.","request_id":"ID"}'),
        (head(9) + b"half", b'send it again.","request_id":"ID"}'),
        (head(5) + b"whole", b"\r\n\r\nwhole"),
    ],
)
def test_silence(connect, sent, ending):
    with connect(sent) as client:
        everything = re.sub(rb"[0-9a-f-]{36}", b"ID", client.makefile("rb").read())
    assert everything.endswith(ending) and bool(everything) == bool(ending)


@pytest.mark.parametrize("start", [b"POST / HTTP/1.1\r\nA: ", head(10**6)], ids=["head", "body"])
def test_a_trickle_is_dropped(connect, start):
    with connect(start) as client:
        client.settimeout(LIMIT / 10)
        for _ in range(600):
            with suppress(TimeoutError):
                assert client.recv(999).startswith(b"HTTP/1.1 408")
                return
            client.sendall(b"a")
    pytest.fail("the trickle was never dropped")


def test_an_upload_that_keeps_its_pace_may_take_any_time(connect):
    with connect(head(30 * 2**16)) as client:
        for _ in range(30):
            client.sendall(bytes(2**16))
            time.sleep(LIMIT / 10)
        assert client.recv(999).startswith(b"HTTP/1.1 200")


def test_a_client_that_never_reads_is_dropped(connect):
    with connect(head(5) + b"large") as client:
        client.recv(1, socket.MSG_PEEK)
        assert eventually(lambda: not connect.open)
