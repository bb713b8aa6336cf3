"""Trained models of the Hub agree with their own pipelines, on turned and HEIC photos too."""

import json
import os
import subprocess

import pytest

from tests.hub import published
from tests.support import ROOT
from tests.viewer import needs_data

MOST = {
    "other_top_class": 0,
    "other_objects": 0,
    "score": 0.01,
    "cosine_below_1": 1e-3,
    "pixels": 2,
}


@needs_data
@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("repo", published.MODELS)
def test_it_matches_its_pipeline(repo):
    command = [published.python(), "-m", "tests.hub.published", repo]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | published.ENVIRONMENT)
    found = json.loads(printed.splitlines()[-1]).values()
    assert len(found) == 14
    worst = {key: max(each.get(key, 0) for each in found) for each in found for key in each}
    print(repo, worst)
    assert worst.pop("objects", 1) > 0
    assert not {key: value for key, value in worst.items() if value > MOST[key]}
