"""torch's threads stop spinning while the process waits for cores. benchmarks/ has the speed."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from pixserve.handlers.host.machine import brief_spin, user_chose_the_spin

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores on Linux"
)

# Counts how often threads go to sleep between operators, which those that spin never do.
START = """
import pathlib, resource, sys, time
import numpy, torch, pixserve

def sleeps():
    values, before = torch.ones(2**17), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(300):
        values.add_(1)
        sum(range(10_000))
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

model, image = pixserve.load(runtime="torch", precision="fp32"), numpy.zeros((64, 64, 3), "uint8")
"""
REAL_CROWD = """
for _ in range(40):
    model(image)
print(sleeps())
"""
COMING_AND_GOING = """
from pixserve.handlers.devices import openmp

openmp.SCHEDULER_FIGURES = figures = pathlib.Path(sys.argv[1])
for ran, waited in [(1, 0), (2, 1), (3, 1)]:
    figures.write_text(f"{ran * 10**10} {waited * 10**10} 0")
    time.sleep(0.1)  # the figures are read only so often
    model(image)
    time.sleep(1)
    print(sleeps())
"""


def counts(program, *arguments):
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    command = [sys.executable, "-c", START + program, *arguments]
    return map(int, subprocess.check_output(command, env=environment).split())


@pytest.mark.slow
def test_threads_sleep_while_other_processes_want_the_cores():
    with ExitStack() as crowd:
        for _ in os.sched_getaffinity(0):
            busy = crowd.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            crowd.callback(busy.kill)
        (crowded,) = counts(REAL_CROWD)
    assert crowded > 200


@pytest.mark.slow
def test_threads_sleep_in_a_crowd_and_spin_again_once_it_has_gone(tmp_path):
    alone, crowded, after = counts(COMING_AND_GOING, tmp_path / "schedstat")
    assert crowded > 200 and max(alone, after) < crowded


@pytest.mark.parametrize("chosen", [{"GOMP_SPINCOUNT": "30000"}, {"OMP_WAIT_POLICY": "active"}])
def test_a_workers_brief_spin_gives_way_to_the_users_and_is_not_taken_for_it(monkeypatch, chosen):
    monkeypatch.setattr(os, "environ", {})
    os.environ.update(brief_spin())
    assert "GOMP_SPINCOUNT" in os.environ and not user_chose_the_spin()
    os.environ.update(chosen)
    assert user_chose_the_spin() and not brief_spin()


SERVING = """
from pixserve.handlers.devices import openmp

torch.set_num_threads(2)
tiny = torch.full((2**17,), 1e-39)
openmp.leave_the_team_flushing()
for _ in range(2):
    with openmp.flushing_denormals():
        doubled = tiny * 2
    print(doubled.view(torch.int32).count_nonzero().item())
with openmp.sparing_the_team(tiny):
    print((tiny * 2).view(torch.int32).count_nonzero().item(), torch.get_num_threads())
print(torch.get_num_threads())
"""


def test_a_servers_team_keeps_flushing_and_its_own_thread_does_not():
    assert list(counts(SERVING)) == [0, 0, 2**17, 1, 2]
