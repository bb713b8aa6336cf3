"""`pixserve compare`, and the scores beneath it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pixserve
from pixserve.comparing.scores import score
from pixserve.comparing.truths import paired
from pixserve.handlers import errors
from pixserve.handlers.images.picture import Picture
from tests.s3_server import s3  # noqa: F401
from tests.support import UPSCALER, command, decibels, noise, one_weight_model, saved, write
from tests.viewer import DATA

PLAIN = {"runtime": "torch", "precision": "fp32"}
BICUBIC = """
    import io
    from PIL import Image
    def load_model(path): return None
    def predict(model, payload):
        image = Image.open(io.BytesIO(payload))
        return image.resize((2 * image.width, 2 * image.height), Image.BICUBIC)
"""


def textbook_ssim(first, second):
    """Wang et al.'s formula, in fp64 and on whole planes."""
    x, y = (torch.tensor(each, dtype=torch.float64)[:, None] for each in (first, second))
    line = torch.exp(-(torch.arange(-5, 6, dtype=torch.float64) ** 2) / 4.5)
    window = torch.outer(line, line)[None, None] / line.sum() ** 2
    a, b, aa, bb, ab = (torch.conv2d(each, window) for each in (x, y, x * x, y * y, x * y))
    top = (2 * a * b + 6.5025) * (2 * (ab - a * b) + 58.5225)
    return float((top / ((a * a + b * b + 6.5025) * (aa - a * a + bb - b * b + 58.5225))).mean())


@given(st.integers(19, 110), st.integers(19, 110), st.integers(0, 4), st.sampled_from([1, 9, 99]))
def test_the_scores_are_the_textbook_s(height, width, border, spread):
    first = (noise(height, width) // 64 + np.linspace(0, 250, width)[:, None]).astype(np.uint8)
    second = (first + (noise(height, width, 1) / 127.5 - 1) * spread).round().clip(0, 255)
    pair = first, second.astype(np.uint8)
    inner = slice(border, height - border), slice(border, width - border)
    lumas = [(each @ [65.481, 128.553, 24.966] / 255 + 16)[inner] for each in pair]
    assert score(*map(Picture, pair), border) == pytest.approx(
        {
            "psnr": decibels(*pair),
            "ssim": textbook_ssim(*(each.transpose(2, 0, 1) for each in pair)),
            "psnr_y": decibels(*lumas),
            "ssim_y": textbook_ssim(*(each[None] for each in lumas)),
        },
        rel=2e-5,
        abs=2e-5,
    )


def test_alpha_counts_and_hidden_colours_do_not():
    rgb, clear = noise(16, 16), np.zeros((16, 16), np.uint8)
    equal = {"psnr": 100, "ssim": 1, "psnr_y": 100, "ssim_y": 1}
    assert score(Picture(rgb, clear), Picture(noise(16, 16, 1), clear)) == equal
    assert score(Picture(rgb), Picture(rgb, clear + 255).with_depth(np.uint16)) == equal
    assert score(Picture(0 * rgb, clear), Picture(0 * rgb))["psnr"] == pytest.approx(6.02, abs=0.01)
    assert score(Picture(rgb[:1, :1]), Picture(rgb[:1, :1]), 4) == equal | {
        "ssim": None,
        "ssim_y": None,
    }


def test_truths_are_found_by_name():
    def pairs(inputs, truths):
        found = paired(*({Path(n): Path(n) for n in names.split()} for names in (inputs, truths)))
        return " ".join(map(str, found.values()))

    truths = "a.png a.jpg d/a.png box2.png bo.png c_HR.png"
    assert pairs("a.jpg d/a.jpg box2.jpg bo_x4.png c_LR.png", truths) == (
        "a.jpg d/a.png box2.png bo.png c_HR.png"
    )
    with pytest.raises(errors.FileError, match="Remove one"):
        pairs("ax2.png", truths)
    with pytest.raises(errors.FileError, match=r"box3\.png has no truth"):
        pairs("box3.png", "box2.png")


@pytest.mark.skipif(not (DATA / "set5").exists(), reason="needs Set5 in ../shared/data")
def test_set5_gives_the_known_scores(tmp_path):
    write(tmp_path / "bicubic.py", BICUBIC)
    done = command(
        *("compare", "upscale-x2", "upscale-x2", "--set-b", "script=bicubic.py", "--json"),
        *("--set-a", "runtime=torch", "--set-a", "precision=fp32"),
        *("--on", DATA / "set5/LR_bicubic/X2", "--truth", DATA / "set5/HR"),
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [round(report[key]["psnr_y"], 2) for key in "ab"] == [37.00, 33.67]
    assert round(report["b"]["ssim_y"], 3) == 0.930, "as the papers give it for bicubic"
    assert Path(report["pictures"][0]["input"]).name == "butterflyx2.png"
    assert (tmp_path / "compare.html").read_text().count("<figure>") == 5 * 4


@pytest.mark.slow
def test_each_model_has_its_own_time_and_memory_and_a_bad_picture_fails_alone(tmp_path):
    heavy = "time.sleep(0.1)\nreturn image.flip(1) * self.gain"
    top = "import time\nBALLAST = torch.ones(2**26)"
    light, heavy = one_weight_model(tmp_path / "a"), one_weight_model(tmp_path / "b", heavy, top)
    (folder := tmp_path / "in").mkdir()
    odd = "<img src=x onerror=alert(1)>\udce9.png"
    for name, pixels in {odd: noise(20, 20), "grey.png": np.full((20, 20, 3), 9, np.uint8)}.items():
        (folder / name).write_bytes(saved(pixels))
    (folder / "<cut>.png").write_bytes(saved(noise(20, 20))[:60])
    done = command(
        *("compare", heavy[0], light[0], "--on", folder, "-o", tmp_path / "page.html", "--json"),
        *("--set-a", f"model-file={heavy[1]}", "--model-file", light[1]),
        *("--set", "runtime=torch", "--set", "precision=fp32", "--set", "range=0..1"),
    )
    assert done.returncode == 1 and "<cut>.png" in done.stderr
    report = json.loads(done.stdout)
    assert report["a"]["milliseconds"] >= 100 > report["b"]["milliseconds"]
    assert 200 < report["a"]["memory_mb"] - report["b"]["memory_mb"] < 320
    assert list(report["failed"]) == [str(folder / "<cut>.png")] and report["a"]["psnr"] is None
    assert [(Path(row["input"]).name, row["between"]["psnr"]) for row in report["pictures"]] == [
        (odd, pytest.approx(decibels(noise(20, 20), noise(20, 20)[..., ::-1]))),
        ("grey.png", 100),
    ]
    page = (tmp_path / "page.html").read_text()
    assert "&lt;img src=x" in page and "&lt;cut&gt;" in page and "grey.png" not in page
    assert not re.search("<img src=x|<cut>", page)


@pytest.mark.slow
def test_pictures_on_s3_and_truths_of_other_sizes(s3, tmp_path):  # noqa: F811
    for name, side in {"odd": 33, "large": 48}.items():
        s3.put(f"in/{name}.png", saved(noise(16, 16)))
        s3.put(f"truth/{name}.png", saved(noise(side, side)))
    report = pixserve.compare(UPSCALER, UPSCALER, s3.uri("in"), s3.uri("truth"), **PLAIN)
    assert [row["input"] for row in report["pictures"]] == [s3.uri("in/odd.png")]
    assert "B is 32×32, Truth is 48×48" in report["failed"][s3.uri("in/large.png")]
    assert report["between"]["psnr"] == 100 > report["a"]["psnr"] == report["b"]["psnr"]


@pytest.mark.slow
def test_a_model_that_cannot_be_compared_is_named(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(noise(16, 16)))
    classifier = Path(__file__).parents[1] / "compat/v1/classifier.mar"
    with pytest.raises(errors.SettingsError, match="Model B: It makes no picture"):
        pixserve.compare(UPSCALER, classifier, tmp_path)
    dying = write(
        tmp_path / "s.py", "import os\ndef load_model(p): os._exit(3)\ndef predict(m, b): 0"
    )
    with pytest.raises(errors.ServerError, match=r"model B ended with .*3"):
        pixserve.compare(UPSCALER, {"model": UPSCALER, "script": dying}, tmp_path, **PLAIN)


def test_mistakes_are_named_before_a_model_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("pixserve.comparing.comparison.run_trial", None)
    (photo := tmp_path / "a.png").write_bytes(saved(noise(16, 16)))
    (empty := tmp_path / "empty").mkdir()
    for keywords, said in [
        ({"on": tmp_path / "absent"}, "There is no folder"),
        ({"truth": empty}, "There are no pictures"),
        ({"page_file": photo}, "would overwrite"),
        ({"page_file": empty}, "is a folder"),
        ({"page_file": photo / "page.html"}, "Cannot write"),
        ({"b": "absent.pt"}, "no file or known model"),
        ({"b": {"model": UPSCALER, "precison": "fp32"}}, "precision"),
    ]:
        with pytest.raises(errors.PixserveError, match=said):
            pixserve.compare(**{"a": UPSCALER, "b": UPSCALER, "on": tmp_path} | keywords)
