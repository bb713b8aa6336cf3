"""What happens when a new release of torch drops something that pixserve uses."""

import subprocess
import sys

import pytest
import torch

SERVES = """
import sys, torch, pixserve
from tests.support import decibels, photo, quickly
{change}
model = pixserve.load(*sys.argv[1:], runtime="{runtime}", precision="fp32", tune_seconds=1)
assert decibels(model(photo()), quickly(*sys.argv[1:])(photo())) > 60
print(model.choice.runtime.name)
"""


def load_after(change, runtime="auto", *model):
    program = SERVES.format(change=change, runtime=runtime)
    words = [sys.executable, "-W", "ignore", "-c", program, *map(str, model)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def test_torchscript_runs_on_the_kernels_without_its_public_functions(tmp_path):
    torch.jit.script(torch.nn.Sequential(torch.nn.ReLU())).save(tmp_path / "m.pt")
    names = "load", "script", "trace", "set_fusion_strategy", "optimized_execution"
    change = f"[vars(torch.jit).pop(name, None) for name in {names}]; del torch._C._jit_onnx_log"
    runtime, log = load_after(change, "native", tmp_path / "m.pt")
    assert runtime == "native" and "2.16 or older" not in log


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("torch.Tensor._make_wrapper_subclass = None", "has changed a private API"),
        ("del torch.jit._fuser.optimized_execution", "no longer has torch.jit.optimized_execution"),
    ],
)
def test_a_private_api_that_is_gone_is_named(change, named):
    (line,) = {line for line in load_after(change)[1].splitlines() if named in line}
    assert torch.__version__ in line and "2.16 or older" in line
