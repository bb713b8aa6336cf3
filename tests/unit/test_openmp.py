"""torch's threads stop spinning while the process waits for cores. benchmarks/ has the speed."""

import os
import subprocess
import sys

import pytest

from pixserve.handlers.core.machine import usable_cores

# Counts how often threads go to sleep between operators, which those that spin never do.
PROGRAM = """
import pathlib, resource, sys, time
import numpy, torch, pixserve
from pixserve.handlers.core import openmp

openmp.SCHEDULER_FIGURES = figures = pathlib.Path(sys.argv[1])
model = pixserve.load(runtime="torch", precision="fp32")
values, alone = torch.ones(2**17), None
for ran, waited in [(1, 0), (2, 1), (3, 1)]:
    figures.write_text(f"{ran * 10**10} {waited * 10**10} 0")
    model(numpy.zeros((64, 64, 3), numpy.uint8))
    time.sleep(1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(300):
        values.add_(1)
        sum(range(10_000))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or usable_cores() < 2, reason="needs two cores on Linux"
)
def test_threads_sleep_in_a_crowd_and_spin_again_once_it_has_gone(tmp_path):
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    command = [sys.executable, "-c", PROGRAM, tmp_path / "schedstat"]
    alone, crowded, after = map(int, subprocess.check_output(command, env=environment).split())
    assert crowded > 200 and max(alone, after) < crowded
