import json
import subprocess
import sys

import pytest

import pixserve
from pixserve.handlers.errors import ModelError
from pixserve.handlers.machine.cpu import cpu_flags
from pixserve.handlers.runtimes import choice
from pixserve.handlers.runtimes.registry import RUNTIMES
from tests.support import decibels, one_weight_model, photo, quickly

ONNX = {"runtime": "onnxruntime", "precision": "fp32"}


def outcomes(pipeline):
    trials = pipeline.describe()["trials"]
    return {trial["runtime"]: trial["skipped"] for trial in trials if trial["precision"] == "fp32"}


def test_the_fastest_is_chosen_remembered_and_measured_again_if_damaged(empty_cache):
    first = pixserve.load(device="cpu", tune_seconds=100)
    timed = [trial for trial in first.choice.trials if trial.milliseconds]
    assert {"torch", "onnxruntime"} <= {trial.runtime for trial in timed}
    assert first.choice.runtime.name == min(timed, key=lambda trial: trial.milliseconds).runtime
    assert not first.choice.cached

    (stored,) = (empty_cache / "choices").iterdir()
    trials = json.loads(stored.read_text())
    next(trial for trial in trials if trial["runtime"] == "onnxruntime")["milliseconds"] = 0.001
    stored.write_text(json.dumps(trials))
    for exported in (empty_cache / "onnx").iterdir():
        exported.write_bytes(exported.read_bytes()[:-9])
    second = pixserve.load(device="cpu", tune_seconds=100)
    assert second.choice.cached and second.choice.runtime.name == "onnxruntime"
    assert decibels(second(photo()), quickly()(photo())) > 60

    stored.write_text('[{"runtime": 3')
    assert not pixserve.load(device="cpu", tune_seconds=100).choice.cached


def test_workers_that_start_together_hold_one_contest(empty_cache):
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
    pipeline = pixserve.load(weights, model_file=code, device="cpu", tune_seconds=seconds)
    assert hint in outcomes(pipeline)["onnxruntime"]
    assert decibels(pipeline(photo()), photo()) > 90


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        ("return image * (0.98 if torch.jit.is_tracing() else 1)", r"drifts to \d\d\.\d dB"),
        ("return image.reshape(1, 3, int(image.shape[2]), -1) * self.gain", "drifts|fails"),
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
    with choice._alone(1):
        assert pixserve.load(device="cpu", **ONNX)(photo()).size == (112, 80)
