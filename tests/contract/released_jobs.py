"""A jobs folder in format 1, as a release wrote it, and the results that its jobs must have."""

import json
import tarfile

import numpy as np

from tests.clips.media import shown
from tests.contract.long_work import HELD, marked
from tests.support import ROOT, pixels_of


def unpack(parent):
    """Makes the folder `jobs`, and returns its jobs' ids by name."""
    with tarfile.open(ROOT / "tests/compat/v2/jobs.tar.xz") as tar:
        tar.extractall(parent, filter="data")
    return json.loads((parent / "ids.json").read_bytes())


def check(results):
    assert np.array_equal(pixels_of(results["succeeded"].content), marked(1, 16, 16))
    assert (results["failed"].status_code, results["cancelled"].status_code) == (415, 409)
    assert pixels_of(results["queued"].content).shape == (20, 20, 3)
    frames = [marked(HELD if n == 4 else n + 1, 16, 16, n) for n in range(6)]
    assert np.array_equal([each[..., :3] for each in shown(results["clip"].content).pixels], frames)
    assert results["clip"].headers["X-Pixserve-Resumed"] == "after 4 frames"
