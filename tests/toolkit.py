"""AWS's real inference toolkit, on loopback, in an environment without pixserve."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from filelock import FileLock

from pixserve.archiver.unpacking import unpack
from pixserve.handlers.host import telemetry
from pixserve.serving.ports import reserve
from pixserve.serving.torchserve.java import find_java
from tests.support import eventually

TOOLKIT_PINS = ("sagemaker-pytorch-inference==2.0.25", "torchserve==0.12.0", "setuptools==80.9.0")
# pixserve, and what it would use if AWS's image had it.
NOT_IN_THE_IMAGE = r"__editable__|pixserve|onnx|openvino|nvgpu|isal|safetensors|pillow_heif"
# A borrowed TorchServe would put all of the lender's packages on its workers' path.
NOT_BORROWED = rf"{NOT_IN_THE_IMAGE}|ts$|torchserve"

START = """
import os, pathlib, time, psutil
from sagemaker_pytorch_serving_container import serving, torchserve

def own_frontend():  # the original scans the machine, and may stop someone else's
    pid_file = pathlib.Path(os.environ["TEMP"], ".model_server.pid")
    for _ in range(600):
        if pid_file.exists() and (pid := pid_file.read_text()):
            return psutil.Process(int(pid))
        time.sleep(0.1)
    raise RuntimeError("TorchServe did not start")

torchserve.TS_CONFIG_FILE = os.path.abspath("sagemaker-ts.properties")
torchserve._retrieve_ts_server_process = own_frontend
serving.main()
"""


def venv_with(pins, lender=sys.executable, hidden=r"__editable__|pixserve"):
    """The Python of a cached venv that has `pins`, and borrows the rest from `lender`."""
    ask = "import json, site, sys; print(json.dumps([sys.version, site.getsitepackages()]))"
    version, lent = json.loads(subprocess.check_output([lender, "-I", "-c", ask]))
    key = hashlib.sha256(repr((pins, version, lent, hidden)).encode()).hexdigest()[:12]
    home = Path(tempfile.gettempdir(), f"test-venv-{os.getuid()}-{key}")
    python, borrowed = home / "bin/python", home / "borrowed"
    with FileLock(f"{home}.lock"):
        if fresh := not (home / "complete").exists():
            subprocess.run([lender, "-m", "venv", "--clear", "--without-pip", home], check=True)
            borrowed.mkdir()
            (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")
        # One link a package, so that some can be left out.
        for link in [link for link in borrowed.iterdir() if not link.exists()]:
            link.unlink()
        for package in [package for folder in lent for package in Path(folder).glob("*")]:
            link = borrowed / package.name
            if not re.match(hidden, package.name) and not link.exists():
                link.symlink_to(package)
        if fresh:
            install = ["install", "--quiet", "--no-compile", "--no-warn-conflicts", *pins]
            subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
            (home / "complete").touch()
    return python


@contextmanager
def real_toolkit(archive: Path | None, environment: dict | None = None):
    """Yields as soon as the frontend listens. With no archive, it is a multi-model container."""
    lender = os.environ.get("PIXSERVE_TOOLKIT_PYTHON", sys.executable)
    python = venv_with(TOOLKIT_PINS, lender, NOT_BORROWED)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model").mkdir()
        if archive:
            unpack(Path(archive), folder / "model")
        variables = _variables(python, folder, environment or {}, multi_model=not archive)
        probe = subprocess.run(
            [python, "-c", "import pixserve"], cwd=folder, env=variables, capture_output=True
        )
        assert b"No module named 'pixserve'" in probe.stderr
        log = folder / "output.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [python, "-c", START],
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            eventually(
                lambda: b"Model server started" in log.read_bytes() or process.poll() is not None,
                seconds=300,
            )
            assert process.poll() is None, log.read_text()
            url, metrics_url = variables["TS_INFERENCE_ADDRESS"], variables["TS_METRICS_ADDRESS"]
            yield SimpleNamespace(url=url, metrics_url=metrics_url, log=log, process=process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _variables(python, folder, given, multi_model):
    # The toolkit installs code/requirements.txt, which must not reach the cached venv.
    site = next(python.parents[1].glob("lib/*/site-packages")).relative_to(python.parents[1])
    foreign = ("TS_", "SAGEMAKER_", "AWS_", "CA_REPOSITORY_ARN", "PYTHONPATH")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
    ports = reserve("127.0.0.1", 0, 4)
    defaults = {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "PIP_PREFIX": str(folder / "required"),
        "PYTHONPATH": str(folder / "required" / site),
        "PYTHONUNBUFFERED": "1",
        "JAVA_HOME": str(find_java().resolve().parents[1]),
        "SAGEMAKER_MULTI_MODEL": str(multi_model).lower(),
    }
    confined = {
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(("SAGEMAKER_BASE_DIR", "TEMP", "TMPDIR"), str(folder)),
        # One port for both, as on SageMaker.
        "TS_INFERENCE_ADDRESS": f"http://127.0.0.1:{ports[0]}",
        "TS_MANAGEMENT_ADDRESS": f"http://127.0.0.1:{ports[0]}",
        "TS_METRICS_ADDRESS": f"http://127.0.0.1:{ports[1]}",
        "TS_GRPC_INFERENCE_PORT": str(ports[2]),
        "TS_GRPC_MANAGEMENT_PORT": str(ports[3]),
        "TS_INITIAL_WORKER_PORT": str(ports[4]),
    }
    return telemetry.switched_off(inherited | defaults | given | confined, folder)
