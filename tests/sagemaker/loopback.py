"""Keeps a process that holds AWS clients from reaching anything but this machine."""

import socket
from contextlib import contextmanager
from unittest import mock


def _admit(host):
    if host != "127.0.0.1":
        raise AssertionError(f"a test tried to reach {host}")


@contextmanager
def loopback_only():
    resolve, connect = socket.getaddrinfo, socket.socket.connect

    def guarded_resolve(host, *more, **options):
        _admit(host)
        return resolve(host, *more, **options)

    def guarded_connect(self, address):
        if self.family != socket.AF_UNIX:
            _admit(address[0])
        return connect(self, address)

    with (
        mock.patch("socket.getaddrinfo", guarded_resolve),
        mock.patch("socket.socket.connect", guarded_connect),
    ):
        yield
