"""Keeps dependencies from phoning home. Call before importing any of them."""

from __future__ import annotations

import os
import sys


def switch_off() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO reports its own import, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
