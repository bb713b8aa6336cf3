"""`pixserve bench --explain` shows every kernel with its time, and what stays in torch."""

import json
import re

import pixserve
from pixserve.cli import main
from tests.support import one_weight_model

NATIVE = {"runtime": "native", "precision": "fp32", "device": "cpu"}
ARGUMENTS = ["bench", "upscale-x2", "--explain", "--size", "48"]
ARGUMENTS += [word for name, value in NATIVE.items() for word in ("--set", f"{name}={value}")]


def test_each_kernel_has_a_line_with_its_time(capsys):
    assert main(ARGUMENTS) == 0
    text = capsys.readouterr().out
    assert len(re.findall(r"\d\.\d\d +\(32, 48, 48\) +conv 3x3 › rectify\n", text)) == 7
    assert "Nothing stays in torch." in text


def test_the_graph_is_printed_with_its_sizes_as_symbols(capsys):
    assert main([*ARGUMENTS, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert all(step["milliseconds"] > 0 for step in report["steps"])
    assert report["graph"].startswith("%0 = input(): float32[3, H, W]\n%1 = conv(%0, weight=")


def test_it_says_what_stays_in_torch_and_why(tmp_path):
    weights, code = one_weight_model(tmp_path, "return (image * self.gain).cos().flip(2) + image")
    report = pixserve.bench(weights, explain=True, size=48, model_file=code, range="0..1", **NATIVE)
    left = {each["step"]: each["in_torch_because"] for each in report["steps"]}
    assert "no kernel does cos" in left["cos › whole"] and "flip" in left["flip"]
    assert left["affine"] is None and "flip" in report["no_bands_because"]
