"""TorchServe's Java process, and the link to it. The other end is the plugin's Link.java.

The link is a socket on the process's standard input. It carries blocks, each of which follows its
length in four bytes. To Java go a JSON head with an `id` and an `action`, and then a block for each
part of a request. From Java come a JSON head and one block of body. A head with an `id` answers the
call with that id, and any other is news.
"""

from __future__ import annotations

import asyncio
import json
import os
import socket
import subprocess
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...handlers.errors import ServerError
from ...handlers.host.machine import brief_spin, describe_exit
from ..engine import PIECE_BYTES, read_exactly
from .home import frontend_jar, home_for, with_fork_server
from .output import ServerOutput
from .properties import PLUGIN_FOLDER

_JAVA_FLAGS = (
    "-XX:+UseSerialGC",
    "-Xms32m",
    "-XX:-UsePerfData",
    "-XX:TieredStopAtLevel=1",
    "-Dfile.encoding=UTF-8",
)

Head = dict[str, Any]
Receiver = Callable[[Head, bytes], None]


class Link:
    """Starts TorchServe in this process's folder, which holds its configuration and model store."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        java: Path,
        variables: Mapping[str, str],
        on_news: Callable[[Head], None],
    ) -> None:
        folder, (ours, theirs) = Path.cwd(), socket.socketpair()
        # TS_CONFIG_FILE and its like were meant for another TorchServe.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("TS_")}
        command, to_fork = with_fork_server(_command(java, folder), folder)
        environment |= brief_spin() | to_fork
        with theirs:
            self.process = subprocess.Popen(
                command,
                env={**environment, "TEMP": str(folder), "TMPDIR": str(folder), **variables},
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        assert self.process.stdout
        self.output = ServerOutput(self.process.stdout)
        self.receivers: dict[str, Receiver] = {}
        """Who gets the answers to each open call."""
        self._loop, self._on_news = loop, on_news
        connecting = asyncio.open_unix_connection(sock=ours, limit=PIECE_BYTES)
        reader, self._writer = asyncio.run_coroutine_threadsafe(connecting, loop).result()
        self._reading = asyncio.run_coroutine_threadsafe(self._read(reader), loop)

    def send(self, head: Head, parts: Sequence[bytes] = ()) -> None:
        """Call it on the event loop."""
        blocks = [json.dumps(head).encode(), *parts]
        if not self._writer.is_closing():
            self._writer.writelines(
                [b for block in blocks for b in (len(block).to_bytes(4, "big"), block)]
            )

    def call(self, action: str, folder: str = "", token: str = "") -> bytes:
        """Has TorchServe do something, and waits for it. Call it from another thread."""
        key, answer = str(uuid.uuid4()), Future[tuple[Head, bytes]]()
        self.receivers[key] = lambda *given: answer.set_result(given)
        head = {"id": key, "action": action, "folder": folder, "token": token}
        self._loop.call_soon_threadsafe(self.send, head)
        wait([answer, self._reading], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
        del self.receivers[key]
        if not answer.done():
            raise self.ended()
        head, body = answer.result()
        if "error" in head:
            raise ServerError(
                f"TorchServe failed to {action}: {head['error']}. Use --verbose for its log."
            )
        return body

    def ended(self) -> ServerError:
        status = self.process.wait()
        self.output.finish()
        return ServerError(
            f"TorchServe ended with {describe_exit(status)}: "
            f"{self.output.last_error()}. Use --verbose for the whole log."
        )

    async def _read(self, reader: asyncio.StreamReader) -> None:
        async def block() -> bytes:
            size = int.from_bytes(await reader.readexactly(4), "big")
            return await read_exactly(reader, size)

        try:
            with suppress(EOFError, OSError):
                while True:
                    head, body = json.loads(await block()), await block()
                    if "id" not in head:
                        self._on_news(head)
                    elif receiver := self.receivers.get(head["id"]):
                        receiver(head, body)
                    del body  # it may be large, and the next may be long in coming
        finally:
            self._writer.close()  # which ends TorchServe, if it has not ended already
            self._on_news({"ended": True})


def _command(java: Path, folder: Path) -> list[str]:
    jars = [frontend_jar(), PLUGIN_FOLDER / "pixserve-plugin.jar"]
    return [
        *(str(java), *_JAVA_FLAGS),
        f"-Dmodel_server_home={home_for(folder)}",
        f"-Djava.io.tmpdir={folder}",
        f"-Dpixserve.folder={folder}",
        f"-Dlog4j.configurationFile={Path(__file__).with_name('log4j2.xml').as_uri()}",
        *("-cp", os.pathsep.join(map(str, jars)), "pixserve.Server"),
        *("--python", sys.executable, "-f", "config.properties", "-s", "store", "-ncs"),
    ]
