"""Runs the archive in a child process, within time limits, and collects what happened."""

from __future__ import annotations

import json
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .. import handlers
from ..handlers.backends.formats import is_exported
from ..handlers.core.values import printable
from ..handlers.host import telemetry
from . import child
from .contents import Contents
from .probes import Probe
from .targets import Target

logger = logging.getLogger("pixserve")

_CHILD = "_pixserve_check"
_START_SECONDS = 120
_LONGEST_WAIT_SECONDS = 600
_LARGEST_BATCH = 64
_OUTPUT_KEPT_BYTES = 2**16


@dataclass(frozen=True)
class DryRun:
    events: list[dict[str, Any]]
    status: int
    waited: float | None
    """The seconds after which a step was given up, if one was."""
    output: str

    def all(self, name: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["event"] == name]


def dry_run(
    contents: Contents, target: Target, probes: list[Probe], timeout: float | None, scratch: Path
) -> DryRun:
    # A copy under another name, so that the archive gets no help from an imported pixserve.
    shutil.copytree(Path(child.__file__).parent, scratch / "path" / _CHILD / "checking/child")
    (scratch / "path" / _CHILD / "handlers").symlink_to(Path(handlers.__file__).parent)
    journal, output = scratch / "events.jsonl", scratch / "output.log"
    journal.touch()
    plan = {
        "root": contents.root,
        "scratch": scratch,
        "journal": journal,
        "files": contents.files,
        "name": str(contents.manifest.get("modelName") or "model"),
        "handler": contents.handler,
        "script": next(iter(contents.entries), None),
        "on_sagemaker": target.on_sagemaker,
        "batch_size": _batch_size(contents),
        "probes": [asdict(probe) for probe in probes],
    }
    (scratch / "plan").write_bytes(pickle.dumps(plan))
    limits = {"load": target.load_seconds, "request": target.request_seconds}
    limits = {step: timeout or min(limit, _LONGEST_WAIT_SECONDS) for step, limit in limits.items()}
    with output.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", f"{_CHILD}.checking.child", scratch / "plan"],
            cwd=contents.root,
            env=_environment(contents, target, scratch),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        waited = _wait(process, journal, limits)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    # While pixserve's handler loads, it sends a crash's traceback to a file of its own.
    text = "".join(map(_end_of, [output, *contents.root.glob(".pixserve-*.loading")]))
    logger.debug("%s", "\n".join(map(printable, text.splitlines())))
    return DryRun(_events(journal), process.returncode, waited, text)


def _batch_size(contents: Contents) -> int:
    stated = contents.config.get("batchSize")
    return min(stated, _LARGEST_BATCH) if isinstance(stated, int) and stated > 0 else 1


def _wait(
    process: subprocess.Popen[bytes], journal: Path, limits: dict[str, float]
) -> float | None:
    steps_seen, since = 0, time.monotonic()
    while process.poll() is None:
        steps = [event["step"] for event in _events(journal) if event["event"] == "step"]
        if len(steps) != steps_seen:
            steps_seen, since = len(steps), time.monotonic()
        limit = limits[steps[-1]] if steps else _START_SECONDS
        if time.monotonic() - since > limit:
            process.send_signal(signal.SIGUSR1)  # the child prints where it is, and ends
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            return limit
        time.sleep(0.05)
    return None


def _events(journal: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in journal.read_text().split("\n")[:-1]]


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_KEPT_BYTES))
        return file.read().decode(errors="replace")


def _environment(contents: Contents, target: Target, scratch: Path) -> dict[str, str]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy")
        and not name.startswith(("SAGEMAKER_", "HF_", "PIXSERVE_SET", "PIXSERVE_ENDPOINT"))
    }
    inherited = variables.get("PYTHONPATH", "").split(os.pathsep)
    path = [scratch / "path", *(Path(folder).absolute() for folder in inherited if folder)]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, path))
    # Empty caches, so that an earlier download cannot hide the need for one.
    for name in ("TORCH_HOME", "HF_HOME", "TMPDIR"):
        (scratch / name).mkdir()
        variables[name] = str(scratch / name)
    if not target.gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if target.on_sagemaker:
        variables |= {"SAGEMAKER_PROGRAM": "inference.py", "PIXSERVE_ENDPOINT": target.key}
    if contents.ours:
        variables["PIXSERVE_SET"] = json.dumps(_quick_settings(contents, target))
    return telemetry.switched_off(variables, scratch)


def _quick_settings(contents: Contents, target: Target) -> dict[str, str]:
    """Skips autotuning, and does not ask this machine for the target's GPU."""
    stored = contents.section("pixserve")
    runtime = stored.get("runtime", "auto")
    weights = contents.root / str(contents.manifest.get("serializedFile"))
    quick = {} if is_exported(weights) else {"runtime": "torch", "precision": "fp32"}
    if target.gpu and (runtime == "cudagraph" or str(stored.get("device")).startswith("cuda")):
        return quick | {"device": "auto"}
    return quick if runtime == "auto" else {}
