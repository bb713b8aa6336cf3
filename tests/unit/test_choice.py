import json
import os
import re
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

import pixserve
from pixserve.cli import main
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.core.machine import cpu_flags
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.errors import ModelError
from pixserve.handlers.runtimes.choice import list_candidates
from pixserve.handlers.runtimes.cuda_graphs import WideNorm, widen_norms
from pixserve.handlers.runtimes.fidelity import Measurement
from pixserve.handlers.runtimes.registry import RUNTIMES
from tests import networks
from tests.support import decibels, one_weight_model, photo, quickly

TIMED = {"device": "cpu", "precision": "fp32", "tune_seconds": 100}
ONNX = {"runtime": "onnxruntime", "precision": "fp32"}


def outcomes(pipeline):
    trials = pipeline.describe()["trials"]
    return {trial["runtime"]: trial["skipped"] for trial in trials if trial["precision"] == "fp32"}


def test_the_fastest_is_chosen_remembered_and_measured_again_if_damaged(empty_cache, caplog):
    first = pixserve.load(**TIMED)
    timed = [trial for trial in first.choice.measurements if trial.milliseconds]
    assert {"torch", "onnxruntime"} <= {trial.runtime for trial in timed}
    assert first.choice.runtime.name == min(timed, key=lambda trial: trial.milliseconds).runtime
    assert not first.choice.cached

    (stored,) = (empty_cache / "choices").iterdir()
    trials = json.loads(stored.read_text())
    next(trial for trial in trials if trial["runtime"] == "onnxruntime")["milliseconds"] = 0.001
    stored.write_text(json.dumps(trials))
    for exported in (empty_cache / "onnx").iterdir():
        exported.write_bytes(exported.read_bytes()[:-9])
    second = pixserve.load(**TIMED)
    assert second.choice.cached and second.choice.runtime.name == "onnxruntime"
    assert decibels(second(photo()), quickly()(photo())) > 60

    stored.write_text('[{"runtime": 3')
    assert not pixserve.load(**TIMED).choice.cached
    assert f"{stored} in the cache is damaged" in caplog.text


def test_fp32_serves_even_with_no_time_to_measure(empty_cache, monkeypatch):
    def unfinished(network, settings, threads, candidates, side):
        return [Measurement(*each, skipped="not finished") for each in candidates]

    monkeypatch.setattr("pixserve.handlers.runtimes.choice.autotune", unfinished)
    assert pixserve.load(**TIMED).choice.runtime.label == "torch fp32 on cpu"


@pytest.mark.slow
def test_workers_that_start_together_autotune_once(empty_cache):
    program = "import pixserve; print(pixserve.load(tune_seconds=100).choice.cached)"
    workers = [subprocess.Popen([sys.executable, "-c", program], stdout=-1) for _ in range(2)]
    assert sorted(worker.communicate()[0].strip() for worker in workers) == [b"False", b"True"]


@pytest.mark.parametrize(
    ("when_exported", "hint", "seconds"),
    [
        ("ctypes.string_at(0)", "crashes: Segmentation fault", 100),
        ("time.sleep(600)", "not finished within", 8),
    ],
)
def test_a_candidate_that_dies_or_hangs_is_skipped(tmp_path, when_exported, hint, seconds):
    body = f"if torch.jit.is_tracing():\n    {when_exported}\nreturn image * self.gain"
    weights, code = one_weight_model(tmp_path, body, "import ctypes, time")
    pipeline = pixserve.load(weights, model_file=code, **TIMED | {"tune_seconds": seconds})
    assert hint in outcomes(pipeline)["onnxruntime"]
    assert decibels(pipeline(photo()), photo()) > 90


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        ("return image * (0.98 if torch.jit.is_tracing() else 1)", r"drifts to \d\d\.\d dB"),
        ("return image.reshape(1, 3, int(image.shape[2]), -1) * self.gain", "line 7 depends on"),
        ("return 1 - image if image.mean() > 0.99 else image", "line 7 depends on"),
        ("return torch.fft.ifft2(torch.fft.fft2(image)).real", "fft"),
    ],
)
def test_an_unfaithful_runtime_is_refused_even_when_asked_for(tmp_path, body, hint):
    weights, code = one_weight_model(tmp_path, body)
    with pytest.raises(ModelError, match=hint):
        pixserve.load(weights, model_file=code, device="cpu", **ONNX)


def test_a_missing_runtime_names_its_pip_command(monkeypatch):
    monkeypatch.setattr(RUNTIMES["onnxruntime"], "package", "absent-runtime")
    with pytest.raises(ModelError, match="pip install absent-runtime"):
        pixserve.load(device="cpu", **ONNX)


@pytest.mark.skipif(bool({"avx512_fp16", "asimdhp"} & cpu_flags()), reason="this CPU has fp16")
def test_fp16_on_a_cpu_without_it_is_an_error():
    with pytest.raises(ModelError, match="no fp16 arithmetic"):
        pixserve.load(device="cpu", runtime="torch", precision="fp16")


def test_an_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PIXSERVE_CACHE", str(tmp_path / "file" / "cache"))
    pipeline = pixserve.load(device="cpu", tune_seconds=100)
    assert outcomes(pipeline)["onnxruntime"] is None and pipeline(photo()).size == (112, 80)


@pytest.mark.parametrize(
    "runtime",
    ["native", "onnxruntime", "openvino", pytest.param("compile", marks=pytest.mark.slow)],
)
def test_every_runtime_gives_the_same_picture_at_any_size(runtime):
    if missing := RUNTIMES[runtime].missing():
        pytest.skip(missing)
    pipeline, reference = quickly(runtime=runtime, device="cpu"), quickly(device="cpu")
    compiled = counters["stats"]["unique_graphs"]
    for size in [(1, 1), (64, 64), (37, 301)]:
        result = pipeline.process(pipeline.decode(photo(*size)))
        assert result.notes["Runtime"].startswith(runtime)
        assert decibels(result.rgb, reference(photo(*size))) > 55
    assert counters["stats"]["unique_graphs"] == compiled >= (runtime == "compile")


def test_int8_is_used_only_when_asked_for_and_reports_its_loss():
    pipeline = pixserve.load(device="cpu", precision="int8")
    reported = float(re.search(r"([\d.]+) dB from fp32", pipeline.warnings()[0])[1])
    result = pipeline.process(pipeline.decode(photo(111, 93)))
    assert "int8" in result.notes["Runtime"]
    assert reported - 1 < decibels(result.rgb, quickly()(photo(111, 93))) < 60
    candidates, skipped = list_candidates(pipeline.network, Settings())
    assert "int8" not in str([candidates, skipped])


@pytest.mark.slow
def test_bench_compares_the_runtimes(capsys):
    assert main(["bench", "upscale-x2", "--size", "64", "--set", "device=cpu"]) == 0
    table = capsys.readouterr().out
    assert "at 64x64" in table and table.count("chosen") == 1
    assert re.search(r"onnxruntime +fp32 +[\d.]+ +[\d.]+x +\d\d", table)
    assert re.search("compile +fp32 +skipped: .*tune_seconds", table)


@pytest.mark.parametrize("build", [AnimeGANv2, networks.Style, networks.Gated])
def test_wide_norms_compute_what_torchs_do(build):
    torch.manual_seed(0)
    module = build().eval().requires_grad_(False)
    for parameter in (p for p in module.parameters() if p.ndim == 1):
        parameter.add_(0.2 * torch.randn_like(parameter))
    images = torch.rand(2, 3, 32, 40).contiguous(memory_format=torch.channels_last)
    if build is networks.Gated:
        images = images[:1]
    expected = module(images)
    widen_norms(module)
    assert any(isinstance(layer, WideNorm) for layer in module.modules())
    torch.testing.assert_close(module(images), expected, atol=1e-4, rtol=0)


def test_neither_telemetry_nor_the_compiler_is_loaded():
    program = """
import os, sys, pixserve.handlers
pixserve.handlers.ImageHandler
import openvino
print("torch._dynamo" in sys.modules, sys.modules["openvino_telemetry"])
"""
    pytest.importorskip("openvino")
    # CI=true is OpenVINO's own off switch, and stands behind ours should that fail.
    environment = os.environ | {"CI": "true"}
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=environment) == b"False None\n"
    )
