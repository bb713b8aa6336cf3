"""Refuses the network, and notes files read from outside the archive.

This shows what an honest model depends on. It is no sandbox: native code passes unseen.
"""

from __future__ import annotations

import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

from .journal import Journal

REFUSAL = "pixserve check refuses network access"

_LOOK_UPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_FETCHER = re.compile(r"\b(wget|curl|gdown|git clone|aws s3|(pip3?|conda|apt|apt-get) install)\b")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib", "/run/", "/System/", "/Library/")


class Guard:
    def __init__(self, journal: Journal, scratch: Path) -> None:
        self.refusals = 0
        self._journal = journal
        folders = [
            scratch,
            sys.prefix,
            sys.base_prefix,
            *sys.path,
            os.environ.get("PIXSERVE_CACHE"),
        ]
        self._expected = (
            *_SYSTEM,
            *(f"{Path(folder).resolve()}/" for folder in folders if folder),
            f"{Path.home()}/.",
        )
        self._seen: set[Path] = set()

    def install(self) -> None:
        sys.addaudithook(self._audit)
        # These look a host's name up before they raise their audit event.
        for name in ("connect", "connect_ex", "sendto"):
            setattr(socket.socket, name, self._guarded(getattr(socket.socket, name)))

    def _guarded(self, method: Any) -> Any:
        def guarded(connection: socket.socket, *arguments: Any) -> Any:
            self._audit("socket.connect", (connection, arguments[-1]))
            return method(connection, *arguments)

        return guarded

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._note_file(arguments[0], arguments[2])
        elif event == "urllib.Request" and not arguments[0].startswith(("file:", "data:")):
            self._refuse(arguments[0].partition("?")[0])
        elif event in _LOOK_UPS and arguments[0]:
            self._refuse(":".join(map(str, arguments[:2])))
        elif event in _SENDS and isinstance(arguments[1], tuple):
            self._refuse(":".join(map(str, arguments[1][:2])))
        elif event in {"subprocess.Popen", "os.system"}:
            words = arguments[event != "os.system"]
            command = " ".join(map(str, words)) if isinstance(words, list | tuple) else str(words)
            if fetcher := _FETCHER.search(command):
                self._refuse(f"with {fetcher[0]}")

    def _refuse(self, address: str) -> None:
        self.refusals += 1
        self._journal.write("network", address=address[:200], place=self._journal.here())
        raise ConnectionRefusedError(REFUSAL)

    def _note_file(self, name: object, flags: int) -> None:
        if not isinstance(name, str | os.PathLike) or os.fspath(name)[-3:] in {".py", "pyc"}:
            return
        path = Path(os.path.realpath(name))
        if path in self._seen or str(path).startswith(self._expected):
            return
        self._seen.add(path)  # which also lets code read back what it wrote
        reading = not flags & (os.O_WRONLY | os.O_RDWR)
        if reading and path.is_file() and (place := self._journal.here()):
            self._journal.write("outside", path=str(path), place=place)
