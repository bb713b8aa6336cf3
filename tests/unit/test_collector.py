import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import fake_gpu

LINE = re.compile(r"(\w+)\.\w+:(\d+\.\d+)\|#Level:(\w+)(?:,device_id:(\d))?\|#hostname:[\w.-]+,\d+")
HOST = {"CPUUtilization", "MemoryUsed", "MemoryAvailable", "MemoryUtilization", "DiskUsage"}
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="the fake NVML needs a C compiler")


def collect(folder, pids="", hidden=(), has_gpu=True):
    if has_gpu:
        (folder / "nvidia0").touch()
    program = (
        "import pathlib, sys; from pixserve.handlers.metrics import __main__ as m; "
        "m.gpu._DEVICES = pathlib.Path(sys.argv[1]); m.main()"
    )
    environment = os.environ | {
        "PATH": str(folder),
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": str(fake_gpu.without(folder, *hidden)),
        "TMPDIR": str(folder),
    }
    done = subprocess.run(
        [sys.executable, "-c", program, folder],
        input=pids + "\n",
        capture_output=True,
        text=True,
        env=environment,
        check=True,
        timeout=30,
    )
    metrics, _, memory = done.stdout.partition("\n\n")
    parsed = [LINE.fullmatch(line).groups() for line in metrics.splitlines()]
    assert {name for name, _, level, _ in parsed if level == "Host"} >= HOST
    gpus = {(name, int(device)): float(value) for name, value, _, device in parsed if device}
    return gpus, memory.split(), done.stderr


def test_without_any_gpu_source_one_line_is_logged_once(tmp_path):
    gpus, _, said = collect(tmp_path, hidden=("pynvml", "nvgpu"))
    assert not gpus and len(said.splitlines()) == 1 and "nvgpu is not installed" in said
    assert collect(tmp_path, hidden=("pynvml", "nvgpu"))[2] == ""


@pytest.mark.parametrize("hidden", [(), ("pynvml", "nvgpu")])
def test_a_machine_with_no_gpu_hears_nothing_of_gpu_tools(tmp_path, hidden):
    assert collect(tmp_path, hidden=hidden, has_gpu=False)[2] == ""
    assert collect(fake_gpu.nvidia_smi(tmp_path, "fails"), hidden=hidden, has_gpu=False)[2] == ""


def test_a_dead_worker_is_left_out(tmp_path):
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()
    _, memory, _ = collect(tmp_path, f"{dead.pid},{os.getpid()},-1", ("pynvml", "nvgpu"))
    assert [line.split(":")[0] for line in memory] == [str(os.getpid())]
    assert int(memory[0].split(":")[1]) > 10**7


@needs_cc
def test_nvml_comes_first(tmp_path):
    gpus, _, said = collect(fake_gpu.nvml(fake_gpu.nvidia_smi(tmp_path)))
    assert (gpus["GPUUtilization", 1], gpus["GPUMemoryUsed", 1]) == (20, 2000)
    assert gpus["GPUMemoryUtilization", 0] == 12.5 and said == ""


@needs_cc
def test_nvgpu_is_next_and_nvidia_smi_fills_its_gap(tmp_path):
    gpus, _, said = collect(fake_gpu.nvml(fake_gpu.nvidia_smi(tmp_path), init_status=9))
    assert (gpus["GPUMemoryUsed", 0], gpus["GPUUtilization", 0]) == (2000, 37)
    assert len(said.splitlines()) == 1 and "NVML failed" in said


@pytest.mark.parametrize(
    ("mode", "expected", "hint"),
    [
        ("works", {"GPUUtilization": 37, "GPUMemoryUsed": 4000, "GPUMemoryUtilization": 25}, "^$"),
        ("mig", {"GPUMemoryUsed": 4000, "GPUMemoryUtilization": 25}, "only some figures$"),
        ("fails", {}, "nvidia-smi failed"),
        ("hangs", {}, "no answer in 4 s$"),
    ],
)
def test_nvidia_smi_alone_costs_only_its_own_figures(tmp_path, mode, expected, hint):
    gpus, _, said = collect(fake_gpu.nvidia_smi(tmp_path, mode), hidden=("pynvml", "nvgpu"))
    assert {name: value for (name, _), value in gpus.items()} == expected
    assert re.search(hint, said) and "\n" not in said
