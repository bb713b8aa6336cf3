"""A port that was reserved stays free until the server that it was meant for binds it."""

import socket
import sys

import pytest

from pixserve.serving.ports import reserve


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems hand out ports in order.")
def test_the_system_gives_a_reserved_port_to_nobody_else():
    reserved = set(reserve("127.0.0.1", 0, 100))
    handed_out = set()
    for _ in range(5000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            handed_out.add(other.getsockname()[1])
    assert len(reserved) == 101
    assert not reserved & handed_out


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_server_can_listen_on_a_reserved_port(host):
    port = reserve(host, 0, 0)[0]
    assert reserve(host, port, 0) == [port]
    with socket.create_server((host, port)) as server:
        assert server.getsockname() == (host, port)
