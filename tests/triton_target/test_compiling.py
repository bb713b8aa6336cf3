"""The kernels compile for each usual GPU, and fit its shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.core.running import needs_triton
from tests.support import ROOT

SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}
"""The most that one block may have on a T4, an A100, an A10G, an L4 and an H100."""


@needs_triton
@pytest.mark.parametrize("how", [[], pytest.param(["--all"], marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("capability", SHARED_KB)
def test_they_compile_and_fit(capability, how):
    words = [sys.executable, "-m", "tests.triton_target.compiling", str(capability), *how]
    printed = subprocess.check_output(words, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    functions = list(map(json.loads, printed.splitlines()))
    assert {each["name"] for each in functions} == {
        *("fused", "norm", "attend", "read_levels", "write_levels"),
        *("filter_tile", "code_block", "pack_tile", "probe"),
    }
    assert max(each["shared"] for each in functions) <= SHARED_KB[capability] * 1024
    products = [each for each in functions if each["name"] == "fused" and "tl.dot" in each["text"]]
    assert bool(products) == (capability >= 80)
    assert all(each["tensor_cores"] for each in products)
    streamed = [each for each in products if "tap_" in each["text"]]
    assert all(each["prefetches"] and not each["scalar_loads"] for each in streamed)
