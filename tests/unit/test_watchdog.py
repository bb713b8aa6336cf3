import subprocess
import sys

import pytest

PROGRAM = """
import time
from pixserve.handlers.worker.watchdog import Watchdog

with Watchdog(2) as watchdog, watchdog.while_computing():
    until = time.monotonic() + 3
    while time.monotonic() < until:
        {}
"""


@pytest.mark.parametrize(("work", "status"), [("pass", 0), ("time.sleep(60)", 1)])
def test_a_long_forward_pass_lives_and_a_stuck_one_does_not(work, status):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(work)], capture_output=True)
    assert done.returncode == status and (b"line 8" in done.stderr) == bool(status)
