"""A running TorchServe with its own ports and folders, which leaves nothing behind."""

from __future__ import annotations

import http.client
import importlib.util
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ..archiver.layout import lay_out
from ..archiver.model import ForeignArchive, Model
from ..archiver.requirements import with_requirements
from ..handlers import telemetry
from ..handlers.errors import ModelUnavailable, ServerError
from ..handlers.machine.cpu import usable_cores
from ..handlers.machine.processes import describe_exit
from ..handlers.settings import Settings
from . import ports
from .gpus import gpus_for_frontend
from .hosting import Hosting
from .java import find_java
from .output import ServerOutput
from .properties import PLUGIN_FOLDER, properties_text

logger = logging.getLogger("pixserve")

_POLL_SECONDS = 0.1
_FRONTEND_START_SECONDS = 120
_LONGEST_SOCKET_FOLDER = 60
"""Workers' sockets live in the temp folder, and their paths may have about 100 bytes."""
_DEATHS_BEFORE_GIVING_UP = 3
_GPU_BATCH = 8


class Server:
    """Ready to answer once constructed. Use it in a `with` block, or call `stop`."""

    def __init__(
        self,
        models: Sequence[Model | ForeignArchive],
        host: Hosting | str = "127.0.0.1",
        port: int = 8080,
    ) -> None:
        hosting = host if isinstance(host, Hosting) else Hosting(host, port)
        host, port = hosting.host, hosting.port
        self.names = [model.name for model in models]
        java = find_java()
        self.port, *others = ports.reserve(host, port, others=5)
        self._host = "127.0.0.1" if host == "0.0.0.0" else host
        self.url = f"http://{self._host}:{self.port}"
        self.management_url, self.metrics_url = (f"http://127.0.0.1:{p}" for p in others[:2])
        self.grpc_port = others[2]

        roomy = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        self._folder = Path(tempfile.mkdtemp(prefix="pixserve-", dir=None if roomy else "/tmp"))
        processes: list[subprocess.Popen[bytes]] = []
        self._finalizer = weakref.finalize(self, _clean_up, processes, self._folder)
        try:
            requirements = [model.requirements for model in models if isinstance(model, Model)]
            gpu_count, gpu_environment = gpus_for_frontend()
            self._stock_store(models, gpu_count)
            self._write_config(models, host, others[2:], gpu_count)
            self._process = self._start(java, gpu_environment, requirements)
            processes.append(self._process)
            assert self._process.stdout
            self.output = ServerOutput(self._process.stdout)
            self._wait_until_ready(any(isinstance(m, ForeignArchive) for m in models))
        except BaseException:
            self.stop()
            raise

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        """The process id of TorchServe's frontend."""
        return self._process.pid

    def prediction_url(self, name: str | None = None) -> str:
        return f"{self.url}/predictions/{name or self.names[0]}"

    def worker_pids(self, name: str | None = None) -> list[int]:
        address = self.management_url.removeprefix("http://")
        with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
            connection.request("GET", f"/models/{name or self.names[0]}")
            return [worker["pid"] for worker in json.load(connection.getresponse())[0]["workers"]]

    def wait(self) -> None:
        """Blocks while the server runs. Raises if it ends without `stop` having been called."""
        self._process.wait()
        if self._finalizer.alive:
            raise self._ended()

    def stop(self) -> None:
        self._finalizer()

    def _stock_store(self, models: Sequence[Model | ForeignArchive], gpu_count: int) -> None:
        total = 0
        for model in models:
            target = self._folder / "store" / f"{model.name}.d"  # no suffix that TorchServe unpacks
            if isinstance(model, ForeignArchive):
                shutil.copytree(model.folder, target)
                continue
            one_a_gpu = gpu_count if model.settings.device in {"auto", "cuda"} else 0
            workers = model.settings.workers or one_a_gpu or 1
            batch_size = model.settings.batch_size or (_GPU_BATCH if one_a_gpu else 1)
            settings = replace(model.settings, workers=workers, batch_size=batch_size)
            lay_out(replace(model, settings=settings), target)
            total += workers
        if total > usable_cores() and not gpu_count:
            logger.warning("%d workers will compete for %d cores.", total, usable_cores())

    def _write_config(
        self, models: Sequence[Model | ForeignArchive], host: str, spare: list[int], gpu_count: int
    ) -> None:
        limits = [model.settings if isinstance(model, Model) else Settings() for model in models]
        changes = {
            "inference_address": f"http://{host}:{self.port}",
            "management_address": self.management_url,
            "metrics_address": self.metrics_url,
            "grpc_inference_port": spare[0],
            "grpc_management_port": spare[1],
            "initial_worker_port": spare[2],
            "number_of_gpu": gpu_count,
            # With room for base64 and its line breaks.
            "max_request_size": int(1.4 * max(s.max_bytes for s in limits)) + 2**16,
            "max_response_size": max(s.max_reply_bytes for s in limits) + 2**20,
            # Another's handler may count on getting its JSON parsed.
            "decode_input_request": str(not all(isinstance(m, Model) for m in models)).lower(),
            "load_models": ",".join(f"{name}={name}.d" for name in self.names),
        }
        (self._folder / "config.properties").write_text(properties_text(changes))

    def _start(
        self, java: Path, gpu_environment: dict[str, str], requirements: list[Path | None]
    ) -> subprocess.Popen[bytes]:
        spec = importlib.util.find_spec("ts")
        if not spec or not spec.origin:
            raise ServerError("TorchServe is missing. Run `pip install torchserve==0.12.0`.")
        ts = Path(spec.origin).parent
        jars = [ts / "frontend" / "model-server.jar", PLUGIN_FOLDER / "pixserve-plugin.jar"]
        command = [
            *(
                str(java),
                "-XX:+UseSerialGC",
                "-Xms32m",
                "-XX:-UsePerfData",
                "-Dfile.encoding=UTF-8",
            ),
            f"-Dmodel_server_home={ts.parent}",
            f"-Djava.io.tmpdir={self._folder}",
            f"-Dpixserve.folder={self._folder}",
            f"-Dlog4j.configurationFile={Path(__file__).with_name('log4j2.xml').as_uri()}",
            *("-cp", os.pathsep.join(map(str, jars)), "pixserve.Server"),
            *("--python", sys.executable, "-f", "config.properties", "-s", "store", "-ncs"),
        ]
        # TS_CONFIG_FILE and its like were meant for another TorchServe.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("TS_")}
        # Relative paths would change their meaning in a worker's own folder.
        for key in {"PIXSERVE_CACHE", "PYTHONPATH"} & environment.keys():
            paths = filter(None, environment[key].split(os.pathsep))
            environment[key] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
        environment |= {"TEMP": str(self._folder), "TMPDIR": str(self._folder), **gpu_environment}
        environment["PYTHONIOENCODING"] = "utf-8:backslashreplace"
        return subprocess.Popen(
            command,
            cwd=self._folder,
            env=telemetry.switched_off(with_requirements(environment, requirements), self._folder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _wait_until_ready(self, first_death_is_final: bool) -> None:
        started, deaths, status = time.monotonic(), 0, None
        while status != "Healthy":
            time.sleep(_POLL_SECONDS)
            if self._process.poll() is not None:
                raise self._ended()
            earlier, (status, message) = status, self._ping()
            if status == "Unhealthy":
                raise ModelUnavailable(message)
            # One of our own workers reports a crash of the one before it, with its place.
            deaths += status == "Restarting" and earlier != status
            if deaths >= (1 if first_death_is_final else _DEATHS_BEFORE_GIVING_UP):
                time.sleep(3 * _POLL_SECONDS)  # for its last lines
                subject = message.partition(" lost its")[0]
                raise ModelUnavailable(
                    f"{subject} died while loading: {self.output.last_error()}. "
                    "Use --verbose for the whole log."
                )
            if status is None and time.monotonic() - started > _FRONTEND_START_SECONDS:
                raise ServerError("TorchServe does not answer. Use --verbose to see its log.")

    def _ping(self) -> tuple[str | None, str]:
        # Not urllib, which would send this through any proxy that the environment names.
        with (
            suppress(OSError, ValueError, http.client.HTTPException),
            closing(http.client.HTTPConnection(self._host, self.port, timeout=5)) as connection,
        ):
            if self.output.listening:  # until then, whoever answers on the port is someone else
                connection.request("GET", "/ping")
                reply = json.load(connection.getresponse())
                return reply.get("status"), reply.get("message", "")
        return None, ""

    def _ended(self) -> ServerError:
        self.output.finish()
        return ServerError(
            f"TorchServe ended with {describe_exit(self._process.returncode)}: "
            f"{self.output.last_error()}. Use --verbose for the whole log."
        )


def _clean_up(processes: list[subprocess.Popen[bytes]], folder: Path) -> None:
    for process in processes:
        family = []
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(True) if process.poll() is None else []
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if process.stdin:
            process.stdin.close()
        deadline = time.monotonic() + 5
        while any(map(_is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
