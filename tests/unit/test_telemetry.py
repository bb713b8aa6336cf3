"""What an installed pixserve does to a TorchServe worker before any handler is imported."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, write

# It imports neither library, so nothing is sent even if the test fails.
WORKER = """
    import os, site, sys
    site.addsitedir(sys.path[0])
    print(os.environ.get("ORT_DISABLE_TELEMETRY"), sys.modules.get("openvino_telemetry", "on"))
"""


@pytest.mark.parametrize(
    ("name", "expected"), [("model_service_worker.py", "1 None"), ("train.py", "None on")]
)
def test_telemetry_is_off_from_a_workers_start_and_nowhere_else(name, expected, tmp_path):
    shutil.copy(ROOT / "pixserve-telemetry.pth", tmp_path)
    plain = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, write(tmp_path / name, WORKER)]
    assert subprocess.check_output(command, env=plain, text=True).strip() == expected
