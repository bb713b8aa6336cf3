import json
import os
import re
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from torch._dynamo.utils import counters

import pixserve
from pixserve.cli import main
from pixserve.handlers.architectures.animegan import AnimeGANv2
from pixserve.handlers.core.settings import Settings
from pixserve.handlers.errors import Cancelled, ModelError
from pixserve.handlers.execute.footprint import Footprint
from pixserve.handlers.host.machine import cpu_flags
from pixserve.handlers.runtimes.onnx_export import for_one_size
from pixserve.handlers.targets.cuda_operators import CudaOperators
from pixserve.handlers.tuning.autotune import CUT_SHORT
from pixserve.handlers.tuning.choice import _ranked, list_candidates
from pixserve.handlers.tuning.fidelity import FidelityCheck, Measurement
from pixserve.handlers.tuning.registry import TARGETS
from pixserve.handlers.tuning.timing import Timing
from tests import networks
from tests.support import decibels, one_weight_model, photo, quickly, result_for, write

TIMED = {"device": "cpu", "precision": "fp32", "tune_seconds": 100}
ONNX = {"runtime": "onnxruntime", "precision": "fp32"}


def outcomes(pipeline):
    trials = pipeline.describe()["trials"]
    return {trial["runtime"]: trial["skipped"] for trial in trials if trial["precision"] == "fp32"}


def test_the_fastest_is_chosen_remembered_and_measured_again_if_damaged(empty_cache, caplog):
    first = pixserve.load(**TIMED)
    timed = [trial for trial in first.choice.measurements if trial.milliseconds]
    assert {"torch", "onnxruntime"} <= {trial.runtime for trial in timed}
    assert first.choice.target.name == min(timed, key=lambda trial: trial.milliseconds).runtime
    assert not first.choice.cached

    (stored,) = (empty_cache / "choices").iterdir()
    trials = json.loads(stored.read_text())
    next(trial for trial in trials if trial["runtime"] == "onnxruntime")["milliseconds"] = 0.001
    stored.write_text(json.dumps(trials))
    for exported in (empty_cache / "onnx").iterdir():
        exported.write_bytes(exported.read_bytes()[:-9])
    second = pixserve.load(**TIMED)
    assert second.choice.cached and second.choice.target.name == "onnxruntime"
    assert decibels(second(photo()), quickly()(photo())) > 60

    stored.write_text('[{"runtime": 3')
    assert not pixserve.load(**TIMED).choice.cached
    assert f"{stored} in the cache is damaged" in caplog.text


def timed_as(monkeypatch, *starts):
    """At each start, a candidate takes its entry's milliseconds, or is skipped with its text."""
    asked, results = [], list(starts)

    def measure(network, settings, threads, candidates, side):
        asked.append((candidates, side))
        given = results.pop(0)
        found = [given.get(candidate, 50.0) for candidate in candidates]
        return [
            Measurement(*each, skipped=it)
            if isinstance(it, str)
            else Measurement(*each, it, side=96)
            for each, it in zip(candidates, found, strict=True)
        ]

    monkeypatch.setattr("pixserve.handlers.tuning.choice.autotune", measure)
    return asked


def test_what_was_cut_short_is_timed_at_the_next_start_and_may_win(empty_cache, monkeypatch):
    late = "onnxruntime", "fp32"
    asked = timed_as(monkeypatch, {late: CUT_SHORT}, {late: 1.0})
    first, second, third = (pixserve.load(**TIMED).choice for _ in range(3))
    assert [each.cached for each in (first, second, third)] == [False, False, True]
    assert first.target.name != second.target.name == third.target.name == "onnxruntime"
    assert asked[1] == ([late], 96)


@pytest.mark.skipif("avx2" not in cpu_flags(), reason="this CPU has no 16-bit kernels")
@pytest.mark.parametrize(("milliseconds", "precision"), [(9.5, "fp32"), (8.5, "int16")])
def test_16_bits_must_be_clearly_faster(empty_cache, monkeypatch, milliseconds, precision):
    timed_as(monkeypatch, {("native", "fp32"): 10.0, ("native", "int16"): milliseconds})
    choice = pixserve.load(device="cpu").choice
    assert (choice.target.name, choice.target.precision) == ("native", precision)
    assert choice.executable.kernels is choice.target


@pytest.mark.parametrize(
    ("int16", "bf16", "precision"),
    [(8.0, 7.5, "int16"), (8.0, 7.0, "bf16"), (9.5, 8.9, "bf16"), (12.0, 9.5, "fp32")],
)
def test_bf16_must_be_clearly_faster_than_what_would_serve_without_it(int16, bf16, precision):
    times = {"bf16": bf16, "int16": int16, "fp32": 10.0}
    assert _ranked([Measurement("any", *each) for each in times.items()])[0].precision == precision


@pytest.mark.parametrize(
    ("fp16", "bf16", "precision"), [(5.0, 4.7, "fp16"), (5.0, 4.4, "bf16"), (9.5, 8.9, "bf16")]
)
def test_bf16_must_be_clearly_faster_than_fp16_which_keeps_more_bits(fp16, bf16, precision):
    times = {"bf16": bf16, "fp16": fp16, "fp32": 10.0}
    ranked = _ranked([Measurement("any", *each) for each in times.items()], on_cpu=False)
    assert ranked[0].precision == precision


@pytest.mark.parametrize(("on_cpu", "precision"), [(True, "fp32"), (False, "bf16")])
def test_a_cpu_gives_no_coarser_picture_to_save_a_millisecond(on_cpu, precision):
    measurements = [Measurement("any", "bf16", 1.0), Measurement("any", "fp32", 2.0)]
    assert _ranked(measurements, on_cpu)[0].precision == precision


@pytest.mark.parametrize(
    ("noise", "is_fresh"),
    [("image.new_empty(image.shape).normal_()", True), ("torch.randn(image.shape)", False)],
)
def test_a_noisy_network_gets_the_kernels_unless_they_would_freeze_its_noise(
    tmp_path, noise, is_fresh
):
    weights, code = one_weight_model(tmp_path, f"return image * self.gain + 0.05 * {noise}")
    check = FidelityCheck(Footprint(quickly(weights, model_file=code, range="0..1").network), 1)
    measurement, runtime = check.admit("native", "fp32")
    assert (bool(runtime), "drifts" in str(measurement)) == (is_fresh, not is_fresh)


def test_a_failed_export_prints_nothing(tmp_path, capfd):
    weights, code = one_weight_model(tmp_path, "return torch.fft.ifft2(torch.fft.fft2(image)).real")
    with pytest.raises(ModelError, match="fft"):
        pixserve.load(weights, model_file=code, device="cpu", **ONNX)
    assert capfd.readouterr().out == ""


def test_a_network_that_depends_on_the_size_is_exported_for_one_that_recurs(tmp_path, monkeypatch):
    body = "return image * self.gain if image.shape[3] < 100 else 1 - image"
    weights, code = one_weight_model(tmp_path, body)
    model, exports = pixserve.load(weights, model_file=code, range="0..1", **ONNX), []

    def export(network, images):
        exports.append(images.shape[3])
        return for_one_size(network, images)

    monkeypatch.setattr("pixserve.handlers.runtimes.exported.for_one_size", export)
    model(photo(20, 50))
    assert exports == []
    model.choice.target._by_size._export_seconds = 1e-9
    for _ in range(3):
        assert decibels(model(photo(20, 120)), 255 - photo(20, 120)) > 90
        assert decibels(model(photo(20, 77)), photo(20, 77)) > 90
    assert exports == [120]  # the second size has not yet cost as much as that export did


def test_a_trial_gives_the_decibels_of_the_export_that_it_timed(tmp_path):
    body = "image = image + 0.001 * torch.onnx.is_in_onnx_export()\n"
    body += "return image * self.gain if image.shape[3] < 100 else 1 - image"
    weights, code = one_weight_model(tmp_path, body)
    network = quickly(weights, model_file=code, range="0..1").network
    trial = Timing(FidelityCheck(Footprint(network), 1), 64).time("onnxruntime", "fp32")
    assert trial.decibels == pytest.approx(60, abs=0.1)


@pytest.mark.parametrize(("side", "is_folded"), [(64, True), (256, False)])
def test_a_small_export_for_one_size_holds_its_constants_worked_out(tmp_path, side, is_folded):
    body = "mask = torch.zeros(image.shape[2:])\nmask[-3:, 5:] = 1\nreturn image * self.gain * mask"
    weights, code = one_weight_model(tmp_path, body)
    network = quickly(weights, model_file=code, range="0..1").network
    model = onnx.load_from_string(for_one_size(network, torch.rand(1, 3, side, side)))
    assert ({node.op_type for node in model.graph.node} == {"Mul"}) == is_folded


def test_a_network_that_reads_a_weight_as_a_number_can_be_exported(tmp_path):
    weights, code = one_weight_model(tmp_path, "return 1 - image * self.gain.item()")
    model = pixserve.load(weights, model_file=code, range="0..1", **ONNX)
    assert decibels(model(photo()), 255 - photo()) > 90


def test_a_cancelled_export_is_made_later(tmp_path):
    body = "return image * self.gain if image.shape[3] < 100 else 1 - image"
    weights, code = one_weight_model(tmp_path, body)
    runtime = pixserve.load(weights, model_file=code, range="0..1", **ONNX).choice.target
    runtime._by_size._export_seconds, image = 0, torch.rand(1, 3, 20, 30)

    def cancel(*_):
        raise Cancelled("Stop.")

    with torch.nn.modules.module.register_module_forward_pre_hook(cancel), pytest.raises(Cancelled):
        runtime(image)
    runtime(image)
    assert image.shape in runtime._by_size.backends


def test_a_slow_network_that_makes_no_picture_is_not_tried_at_every_size(tmp_path, monkeypatch):
    monkeypatch.setattr("pixserve.handlers.loading.probing._SECONDS_OF_FAILURES", 0.5)
    body = "time.sleep(image[0, 0].numel() / 80_000)\nreturn image[:, :, 1:] * self.gain"
    weights, code = one_weight_model(tmp_path, body, "import time")
    with pytest.raises(ModelError, match=r"too slow to try at .*512x512.*input_size"):
        quickly(weights, model_file=code, task="pictures")


def test_denormals_are_flushed_on_every_thread_while_a_network_runs(tmp_path):
    weights, code = one_weight_model(tmp_path, "return image * 1e-30 * 1e-9 * 1e30 * 1e9")
    assert not np.any(quickly(weights, model_file=code, range="0..1")(photo(400, 400)))
    assert (torch.full((10**6,), 1e-30) * 1e-9).all()


def test_fp32_serves_even_with_no_time_to_measure(empty_cache, monkeypatch):
    def unfinished(network, settings, threads, candidates, side):
        return [Measurement(*each, skipped="not finished") for each in candidates]

    monkeypatch.setattr("pixserve.handlers.tuning.choice.autotune", unfinished)
    assert pixserve.load(**TIMED).choice.target.label == "torch fp32 on cpu"


@pytest.mark.slow
def test_workers_that_start_together_autotune_once(empty_cache):
    program = "import pixserve; print(pixserve.load(tune_seconds=100).choice.cached)"
    workers = [subprocess.Popen([sys.executable, "-c", program], stdout=-1) for _ in range(2)]
    assert sorted(worker.communicate()[0].strip() for worker in workers) == [b"False", b"True"]


@pytest.mark.parametrize("settings", [{"runtime": "native"}, {"precision": "int8"}, {}], ids=str)
def test_what_is_named_starts_even_if_timing_runs_out(settings, empty_cache, tmp_path, monkeypatch):
    write(tmp_path / "sitecustomize.py", "import time; time.sleep(60)")  # only the child is slow
    monkeypatch.syspath_prepend(tmp_path)
    model = pixserve.load(device="cpu", tune_seconds=1, **settings)
    assert not any(each.milliseconds for each in model.choice.measurements)
    assert model.choice.target.name == ("onnxruntime" if "precision" in settings else "native")
    assert decibels(model(photo()), quickly()(photo())) > (25 if "precision" in settings else 60)


@pytest.mark.parametrize(
    ("when_exported", "hint", "seconds"),
    [
        ("ctypes.string_at(0)", "crashes: Segmentation fault", 100),
        ("time.sleep(600)", "not finished within", 8),
    ],
)
@pytest.mark.slow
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
        ("return torch.from_numpy(image.numpy() + 0) * self.gain", "line 7 depends on"),
        ("return 1 - image if image.mean() > 0.99 else image", "line 7 depends on"),
        ("return torch.fft.ifft2(torch.fft.fft2(image)).real", "fft"),
    ],
)
def test_an_unfaithful_runtime_is_refused_even_when_asked_for(tmp_path, body, hint):
    weights, code = one_weight_model(tmp_path, body)
    with pytest.raises(ModelError, match=hint):
        pixserve.load(weights, model_file=code, device="cpu", **ONNX)


def test_a_missing_runtime_names_its_pip_command(monkeypatch):
    monkeypatch.setattr(TARGETS["onnxruntime"], "package", "absent-runtime")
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
    if missing := TARGETS[runtime].missing():
        pytest.skip(missing)
    pipeline, reference = quickly(runtime=runtime, device="cpu"), quickly(device="cpu")
    compiled = counters["stats"]["unique_graphs"]
    for size in [(1, 1), (64, 64), (37, 301)]:
        result = result_for(pipeline, photo(*size))
        assert result.notes["Runtime"].startswith(runtime)
        assert decibels(result.rgb, reference(photo(*size))) > 55
    assert counters["stats"]["unique_graphs"] == compiled >= (runtime == "compile")


def test_int8_is_used_only_when_asked_for_and_reports_its_loss():
    pipeline = pixserve.load(device="cpu", precision="int8")
    reported = float(re.search(r"([\d.]+) dB from fp32", pipeline.warnings()[0])[1])
    result = result_for(pipeline, photo(111, 93))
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
def test_the_norms_for_a_gpu_compute_what_torchs_do(build, monkeypatch):
    torch.manual_seed(0)
    module = build().eval().requires_grad_(False)
    for parameter in (p for p in module.parameters() if p.ndim == 1):
        parameter.add_(0.2 * torch.randn_like(parameter))
    images = torch.rand(2, 3, 32, 40).contiguous(memory_format=torch.channels_last)
    if build is networks.Gated:
        images = images[:1]
    expected = module(images)
    monkeypatch.setattr(torch, "std_mean", statistics := Mock(wraps=torch.std_mean))
    with torch.inference_mode(), CudaOperators():
        torch.testing.assert_close(module(images), expected, atol=1e-4, rtol=0)
    assert statistics.called


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_norm_for_a_gpu_turns_a_flat_picture_into_its_bias(dtype):
    flat, bias = torch.full((1, 4, 8, 8), 3.3, dtype=dtype), torch.full((4,), 0.3, dtype=dtype)
    with torch.inference_mode(), CudaOperators():
        result = torch.group_norm(flat, 2, torch.ones_like(bias), bias)
    torch.testing.assert_close(result, torch.full_like(flat, 0.3), atol=2e-3, rtol=0)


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


@pytest.mark.parametrize("body", ["return image * self.gain", "return image.cumsum(2).clamp(0, 1)"])
def test_a_start_imports_none_of_torchs_slow_packages(tmp_path, body):
    """The first network can be captured. The second cannot, so its footprint is measured."""
    weights, code = one_weight_model(tmp_path, body)
    program = f"""
import sys, numpy, pixserve
model = pixserve.load(
    {str(weights)!r}, model_file={str(code)!r}, range="0..1", runtime="torch", precision="fp32"
)
model(numpy.zeros((99, 99, 3), "uint8"))
print(*sys.modules.keys() & {{"torch._dynamo", "torch.distributed.tensor", "sympy"}})
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"\n"
