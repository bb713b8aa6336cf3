"""Checks the address that was asked for, and finds free ports for everything else."""

from __future__ import annotations

import errno
import ipaddress
import socket
from contextlib import ExitStack

from ..handlers.core.values import quoted
from ..handlers.errors import ServerError, SettingsError


def ipv4_address(host: str) -> ipaddress.IPv4Address:
    try:
        return ipaddress.IPv4Address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise SettingsError(
            f"The host is {quoted(host)}, but must be an IPv4 address, such as 127.0.0.1."
        ) from None


def reserve(host: str, port: int, others: int, flag: str = "--port") -> list[int]:
    """`port`, or a free one for 0, and then `others` distinct free ports on loopback."""
    if not 0 <= port < 2**16:
        raise SettingsError(
            f"The port is {port}, but must be from 1 to 65535, or 0 for a free one."
        )
    with ExitStack() as sockets:
        ports = []
        for address in [(host, port)] + [("127.0.0.1", 0)] * others:
            probe = sockets.enter_context(socket.socket())
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(address)
                probe.listen()
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise ServerError(
                        f"Port {port} is in use. Stop what holds it, or choose another with "
                        f"`{flag}`; 0 picks a free one."
                    ) from None
                raise ServerError(
                    f"Cannot listen on {host}:{port}: {error.strerror}. "
                    f"Check `--host` and `{flag}`."
                ) from None
            ports.append(probe.getsockname()[1])
            if address in (("127.0.0.1", 0), ("0.0.0.0", 0)):  # a firewall may guard other hosts
                _set_aside(probe)
        return ports


def _set_aside(listener: socket.socket) -> None:
    """Keeps the system from handing the port to another program while a server starts.

    The side that closes a connection first waits in TIME_WAIT, for a minute on Linux. Its port is
    not offered as a free one in that time, but a server that asks for it by number gets it.
    """
    with socket.create_connection(("127.0.0.1", listener.getsockname()[1])):
        listener.accept()[0].close()
