"""TensorFlow lives in a venv of its own, so that every other test shows that it is not needed."""

import os
import subprocess

from tests.support import ROOT
from tests.toolkit import venv_with

PINS = ("tensorflow-cpu==2.22.0",)


def run(*words):
    """Runs that venv's Python, with this checkout importable."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TF_CPP_MIN_LOG_LEVEL": "2"}
    command = [venv_with(PINS), "-W", "ignore", *map(str, words)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def make_models(folder):
    run(ROOT / "tests/formats/digits.py", folder)
