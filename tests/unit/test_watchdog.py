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


QUICK_BATCHES = """
import time
from pixserve.handlers.worker.watchdog import Watchdog

watchdog = Watchdog(1)
for _ in range(400):
    with watchdog:
        time.sleep(0.003)
{}
    time.sleep(1.5)
"""


@pytest.mark.parametrize(("then", "status"), [("if True:", 0), ("with watchdog:", 1)])
def test_after_quick_batches_an_idle_worker_lives_and_a_stuck_one_does_not(then, status):
    done = subprocess.run([sys.executable, "-c", QUICK_BATCHES.format(then)], capture_output=True)
    assert done.returncode == status and (b"line 10" in done.stderr) == bool(status)
