"""Real servers for tests: plain `torchserve --start`, and the `pixserve serve` command."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import requests
from werkzeug.serving import make_server

from pixserve.handlers.host import telemetry
from pixserve.serving.ports import reserve
from pixserve.serving.torchserve.java import find_java
from tests.support import PIXSERVE, ROOT, eventually

ENGINES = ["torchserve", pytest.param("ray", marks=pytest.mark.slow)]

BIN = Path(sys.executable).parent


@contextmanager
def plain_torchserve(store, models="all", config=None, environment=None, bin=BIN, in_checkout=True):
    """With the shipped config.properties unless `config` is given; only the ports are changed."""
    ports = reserve("127.0.0.1", 0, 4)
    url, management, metrics = (f"http://127.0.0.1:{port}" for port in ports[:3])
    text = (ROOT / "config.properties").read_text() if config is None else config
    text += f"""
inference_address={url}
management_address={management}
metrics_address={metrics}
grpc_inference_port={ports[3]}
grpc_management_port={ports[4]}
"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.properties").write_text(text)
        if in_checkout:
            Path(folder, "plugin").symlink_to(ROOT / "plugin")
        places = {
            "TEMP": folder,
            "TMPDIR": folder,
            "JAVA_HOME": str(find_java().resolve().parents[1]),
        }
        log = Path(folder, "output.log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [
                    *(bin / "torchserve", "--start", "--foreground", "--ncs"),
                    *("--ts-config", "config.properties", "--model-store", store),
                    *(("--models", models) if models else ()),
                ],
                cwd=folder,
                env=telemetry.switched_off(os.environ | places | (environment or {}), Path(folder)),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            eventually(
                lambda: "Model server started" in log.read_text() or process.poll() is not None
            )
            assert process.poll() is None, log.read_text()
            yield SimpleNamespace(
                url=url, management_url=management, metrics_url=metrics, log=log, process=process
            )
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def serve_command(*words, program=PIXSERVE, **options):
    """Yields the process, with `url`, `port`, `metrics_url` and the `curl` line that it printed."""
    with subprocess.Popen(
        [*program, "serve", *map(str, words), "--port", "0"], stdout=-1, text=True, **options
    ) as process:
        try:
            ready = r"Ready at (\S+:(\d+)), with metrics at (\S+)/metrics"
            process.url, port, process.metrics_url = re.match(
                ready, process.stdout.readline()
            ).groups()
            process.port = int(port)
            process.curl = process.stdout.readline()
            yield process
        finally:
            process.terminate()


@contextmanager
def running(words, log, **options):
    """Yields a process whose two streams go to the file `log`."""
    with (
        log.open("w") as file,
        subprocess.Popen(words, stdout=file, stderr=subprocess.STDOUT, **options) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def listening(application):
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()


def ping(server):
    return requests.get(f"{server.url}/ping", timeout=10)


def post(server, name, body=None, **options):
    return requests.post(f"{server.url}/predictions/{name}", data=body, timeout=300, **options)


def workers(server, name):
    return requests.get(f"{server.management_url}/models/{name}", timeout=10).json()[0]["workers"]


def metric(server, name, **labels):
    """The sum of the matching Prometheus samples, or None."""
    lines = requests.get(f"{server.metrics_url}/metrics", timeout=10).text.splitlines()
    wanted = [f'{key}="{value}"' for key, value in labels.items()]
    found = [x for x in lines if x.startswith(name + "{") and all(w in x for w in wanted)]
    return sum(float(line.rpartition(" ")[2]) for line in found) if found else None


def worker_processes(pid):
    """Those below a process. The metrics collector beside them comes and goes."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if "model_service_worker" in "".join(child.cmdline()) else []
    return found


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
