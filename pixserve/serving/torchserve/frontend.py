"""TorchServe's Java process, and the link to it. The other end is the plugin's Launcher.java."""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ...handlers.core import telemetry
from ...handlers.core.machine import describe_exit
from ...handlers.errors import ServerError
from ..gateway.log import log_request
from ..hosting import Hosting
from ..process import inherited_environment
from .output import ServerOutput
from .properties import PLUGIN_FOLDER

_START_SECONDS = 120
_JAVA_FLAGS = ("-XX:+UseSerialGC", "-Xms32m", "-XX:-UsePerfData", "-Dfile.encoding=UTF-8")


class Frontend:
    """Runs in `folder`, which holds config.properties and the model store."""

    def __init__(self, java: Path, folder: Path, variables: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            _command(java, folder),
            cwd=folder,
            env=_environment(folder, variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert self.process.stdout
        self.output = ServerOutput(self.process.stdout)
        self._ids = itertools.count()
        self._answers: dict[int, dict[str, Any]] = {}
        self._changed = threading.Condition()
        self._linked = True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def start(self, folders: list[str], hosting: Hosting) -> None:
        """Returns once it listens. The models are then still loading."""
        tls = {"tlsCert": hosting.tls_cert, "tlsKey": hosting.tls_key}
        self._send({"folders": folders, "token": hosting.token, **tls})
        deadline = time.monotonic() + _START_SECONDS
        while not self.output.listening:
            if self.process.poll() is not None:
                raise self.ended()
            if time.monotonic() > deadline:
                raise ServerError("TorchServe does not answer. Use --verbose to see its log.")
            time.sleep(0.05)

    def call(self, action: str, subject: object, timeout: float | None = None) -> Any:
        with self._changed:
            number = next(self._ids)
            self._send({"id": number, "action": action, "subject": str(subject)})
            self._changed.wait_for(lambda: number in self._answers or not self._linked, timeout)
            answer = self._answers.pop(number, None)
        if answer is None and not self._linked:
            raise self.ended()
        if answer is None or "error" in answer:
            cause = answer["error"] if answer else "no answer"
            raise ServerError(f"TorchServe failed to {action}: {cause}. Use --verbose for its log.")
        return answer["result"]

    def ended(self) -> ServerError:
        status = self.process.wait()
        self.output.finish()
        return ServerError(
            f"TorchServe ended with {describe_exit(status)}: "
            f"{self.output.last_error()}. Use --verbose for the whole log."
        )

    def kill(self) -> None:
        """With its workers. Returns when they are gone."""
        process, family = self.process, []
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(True) if process.poll() is None else []
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        assert process.stdin
        with suppress(OSError):
            process.stdin.close()
        deadline = time.monotonic() + 5
        while any(map(_is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _send(self, message: Mapping[str, object]) -> None:
        assert self.process.stdin
        with suppress(OSError, ValueError):  # it has ended, which the caller finds out next
            self.process.stdin.write(json.dumps(message, default=str).encode() + b"\n")
            self.process.stdin.flush()

    def _read(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                try:
                    message = dict(json.loads(line))
                except (ValueError, TypeError):  # Java's own warnings
                    self.output.take(line)
                    continue
                if "request" in message:
                    log_request(*message["request"])
                    continue
                with self._changed:
                    self._answers[message["id"]] = message
                    self._changed.notify_all()
        with self._changed:
            self._linked = False
            self._changed.notify_all()


def _command(java: Path, folder: Path) -> list[str]:
    spec = importlib.util.find_spec("ts")
    if not spec or not spec.origin:
        raise ServerError("TorchServe is missing. Run `pip install torchserve==0.12.0`.")
    ts = Path(spec.origin).parent
    jars = [ts / "frontend" / "model-server.jar", PLUGIN_FOLDER / "pixserve-plugin.jar"]
    return [
        *(str(java), *_JAVA_FLAGS),
        f"-Dmodel_server_home={ts.parent}",
        f"-Djava.io.tmpdir={folder}",
        f"-Dpixserve.folder={folder}",
        f"-Dlog4j.configurationFile={Path(__file__).with_name('log4j2.xml').as_uri()}",
        *("-cp", os.pathsep.join(map(str, jars)), "pixserve.Server"),
        *("--python", sys.executable, "-f", "config.properties", "-s", "store", "-ncs"),
    ]


def _environment(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    # TS_CONFIG_FILE and its like were meant for another TorchServe.
    environment = {k: v for k, v in inherited_environment().items() if not k.startswith("TS_")}
    environment |= {"TEMP": str(folder), "TMPDIR": str(folder), **variables}
    environment["PYTHONIOENCODING"] = "utf-8:backslashreplace"
    return telemetry.switched_off(environment, folder)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
