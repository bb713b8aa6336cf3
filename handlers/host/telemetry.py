"""Keeps dependencies from phoning home. pixserve-telemetry.pth does so before any of our code."""

from __future__ import annotations

import os
import sys
from pathlib import Path

# OpenVINO reports its own import, unless this package cannot be imported.
_OPENVINO_REPORTER = "openvino_telemetry"


def switch_off() -> None:
    """For this process. Call before importing ONNX Runtime, OpenVINO or BaseHandler."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault(_OPENVINO_REPORTER, None)  # type: ignore[arg-type]


def switched_off(environment: dict[str, str], folder: Path) -> dict[str, str]:
    """For child processes that run other people's handlers. Writes a file into `folder`."""
    blocker = folder / "no-telemetry" / f"{_OPENVINO_REPORTER}.py"
    blocker.parent.mkdir(exist_ok=True)
    blocker.write_text("raise ImportError('telemetry is switched off')\n")
    path = os.pathsep.join(filter(None, [str(blocker.parent), environment.get("PYTHONPATH")]))
    return environment | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": path}
