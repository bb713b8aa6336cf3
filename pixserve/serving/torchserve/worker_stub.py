"""What Java starts in the place of TorchServe's worker. It lasts as long as the worker does.

It hands its streams and surroundings to fork_server.py. If that gives it no worker, it becomes one
in the usual way. It imports little, because there is one of it for each worker.
"""
# ruff: noqa: PTH120, PTH110, PTH109

import _socket
import marshal
import os
import struct
import sys

MAY_FORK = ".may-fork"
"""A file in the folder of each model whose workers run this release of our handlers."""


def main() -> None:
    here = os.path.dirname(__file__)
    link = _socket.socket(_socket.AF_UNIX)
    if os.path.exists(MAY_FORK) and _ask(link, f"{os.path.dirname(here)}/forks"):
        link.recv(1)
        os._exit(1)
    stock = os.path.realpath(f"{here}/stock_worker.py")
    os.execv(sys.executable, [sys.executable, stock, *sys.argv[1:]])


def _ask(link: _socket.socket, address: str) -> bool:
    streams = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("3i", 0, 1, 2)
    try:
        link.connect(address)
        link.sendmsg([b"?"], [streams])
        link.sendall(marshal.dumps((sys.argv, os.getcwd(), dict(os.environ))))
        return bool(link.recv(1))
    except OSError:
        return False


if __name__ == "__main__":
    main()
