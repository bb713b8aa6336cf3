"""The gateway's end of a worker's connection, and how long a large body stays in its memory."""

import asyncio
import random
import socket
import weakref
from queue import Queue

import numpy as np
import pytest

from pixserve.handlers.blobs import framing
from pixserve.handlers.wire.channel import Answered, Hello, Submit, pack, unpack
from pixserve.serving.engine import Answer
from pixserve.serving.gateway.budget import Budget, Outbox
from pixserve.serving.gateway.channels import Channels
from pixserve.serving.gateway.listener import Listener
from pixserve.serving.gateway.visit import Visit

WAIT = 60
HELLO = b"".join(pack(Hello("folder", 1, 3)))


@pytest.fixture(scope="module")
def listener():
    return Listener()


@pytest.fixture
def gateway(listener):
    """A worker's socket, the secret, and a queue of the channel, its messages and then None."""
    channels, heard = Channels(listener.loop), Queue()

    def attach(channel):
        channel.on_message, channel.on_close = heard.put, lambda: heard.put(None)
        heard.put(channel)
        return True

    channels.on_open, invited = attach, channels.open("127.0.0.1")
    with socket.create_connection(invited.address, WAIT) as worker:
        yield worker, invited.secret.encode(), heard


@pytest.mark.parametrize("seed", range(4))
def test_bodies_cross_whole_however_they_are_cut_and_half_of_one_never_does(
    listener, gateway, seed
):
    (worker, secret, heard), chance = gateway, random.Random(seed)
    bodies = [chance.randbytes(chance.choice([0, 1, 2**18, 3_000_001])) for _ in range(12)]
    sent = [Answered(str(number), 200, {}, {}, [body]) for number, body in enumerate(bodies)]
    stream = memoryview(secret + HELLO + b"".join(piece for each in sent for piece in pack(each)))
    stream = stream[:-1]
    while stream:
        stream = stream[worker.send(stream[: chance.choice([1, 7, 100, 10**6])]) :]
    channel, request = heard.get(timeout=WAIT), Submit("a", {}, False, ["x"] * 12, bodies)
    listener.between_requests(lambda: channel.send(request))
    with worker.makefile("rb") as file:
        assert unpack(*framing.read(file)) == request
    worker.close()
    assert list(iter(lambda: heard.get(timeout=WAIT), None)) == sent[:-1]


def test_a_wrong_secret_is_hung_up_on(gateway):
    worker, secret, heard = gateway
    worker.sendall(secret[:-1] + b"?")
    assert worker.recv(1) == b"" and heard.empty()


@pytest.mark.parametrize("size", [2**18 + 1, 2**20 + 2**17 + 1, 5_000_000])
def test_a_slow_reader_keeps_no_reply_in_memory_once_the_budget_has_let_it_go(listener, size):
    content, is_freed = random.Random(size).randbytes(size), Queue()

    async def app(scope, receive, send):
        client = scope["transport"].get_extra_info("socket")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        visit, array = Visit(scope, receive, send, asyncio.Lock()), np.array(bytearray(content))
        answer, held = Answer(200, {}, array.data), weakref.ref(array)
        del array
        await Outbox(visit, Budget(10**9), Budget(0)).take(answer)
        await visit.reply(answer, closing=True)
        is_freed.put(held() is None)
        await visit.end()

    port, got = listener.serve(app, "127.0.0.1", 0)[1], bytearray()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", port))
        client.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
        while piece := client.recv(1024):
            got += piece
    assert got.partition(b"\r\n\r\n")[2] == content and is_freed.get(timeout=WAIT)
