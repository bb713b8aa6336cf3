"""What happens when a new release of torch drops something that pixserve uses."""

import argparse
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pixserve.handlers.errors import ModelError
from pixserve.handlers.loading.checkpoint import read_checkpoint

SERVES = """
import sys, torch, pixserve
from tests.support import decibels, photo, quickly
{change}
model = pixserve.load(*sys.argv[1:], runtime="{runtime}", precision="fp32", tune_seconds=1)
assert decibels(model(photo()), quickly(*sys.argv[1:])(photo())) > 60
print(model.choice.target.name)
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
@pytest.mark.slow
def test_a_private_api_that_is_gone_is_named(change, named):
    (line,) = {line for line in load_after(change)[1].splitlines() if named in line}
    assert torch.__version__ in line and "2.16 or older" in line


@pytest.fixture(scope="module")
def legacy(tmp_path_factory):
    """Saves as torch did before 1.6, which 2.16 refuses to read safely."""

    def save(checkpoint):
        torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
        return path

    path = tmp_path_factory.mktemp("legacy") / "w.pth"
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch, "load")
        yield save


@given(
    st.sampled_from(
        [torch.float64, torch.half, torch.bfloat16, torch.long, torch.int8, torch.bool]
    ),
    st.lists(st.integers(0, 5), max_size=3),
    st.floats(0, 0.999),
)
def test_a_legacy_checkpoint_is_read_whole_or_not_at_all(legacy, dtype, shape, share):
    whole = (100 * torch.rand(4, *shape)).to(dtype)
    saved = {"whole": whole, "view": whole[1::2].transpose(0, -1), "one": whole[3]}
    saved["parameter"] = torch.nn.Parameter(torch.rand(3))
    read = read_checkpoint(path := legacy(saved | {"args": argparse.Namespace(scale=4)}))
    assert all(read[k].dtype == v.dtype and read[k].equal(v) for k, v in saved.items())
    assert read["args"].scale == 4
    os.truncate(path, max(32, int(share * path.stat().st_size)))
    with pytest.raises(ModelError, match="damaged"):
        read_checkpoint(path)


def test_a_legacy_checkpoint_runs_no_code(legacy, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert read_checkpoint(legacy({"trap": Trap(), "w": torch.ones(2)}))["w"].sum() == 2
    assert not (tmp_path / "ran").exists()
