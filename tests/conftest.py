import logging
import os
import shutil

import pytest
import torch
from hypothesis import settings

from pixserve.handlers.host import telemetry

telemetry.switch_off()
# The tests expect a CPU's runtimes and fp32, except those that scripts/test-gpu runs.
if shutil.which("nvidia-smi"):
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
# Triton reads this when it is imported, which torch may do at any time.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Two test processes share the cores, and threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1,127.0.0.2"
# The tests make TorchScript files, for which torch 2.16 has only private functions.
torch.jit.script, torch.jit.trace = torch.jit._script.script, torch.jit._trace.trace
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("emulated", settings.get_profile("seeded"), max_examples=20)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIXSERVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # No test may reach the real home of the named checkpoints.
        patch.setenv("PIXSERVE_MIRROR", str(tmp_path_factory.mktemp("no-mirror").as_uri()))
        yield


@pytest.fixture(autouse=True)
def plain_logger():
    """A handler that is loaded in this process takes the logger over, as in a worker."""
    logger = logging.getLogger("pixserve")
    level, propagate, handlers = logger.level, logger.propagate, logger.handlers[:]
    yield
    logger.setLevel(level)
    logger.propagate, logger.handlers = propagate, handlers


@pytest.fixture(autouse=True)
def ordinary_priority():
    """A test that left this process real-time would starve the threads of later ones."""
    policy = getattr(os, "sched_getscheduler", lambda _: None)
    before = policy(0)
    yield
    assert policy(0) == before


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PIXSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
