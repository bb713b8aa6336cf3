"""What the page shows of each kind of model. SCREENSHOTS names a folder for a picture of each."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import pixserve
from pixserve.handlers.samples import PORTRAIT
from tests.clips import loops
from tests.clips.media import panning, played, video
from tests.contract.gates import QUICK
from tests.kinds.networks import COLOURS, file_of, flag, scores, yolo
from tests.kinds.test_objects import FOUND, ROWS, WIDE
from tests.signatures.networks import exported
from tests.support import pixels_of, saved
from tests.web.playground import (
    PHONE,
    choose,
    downloaded,
    expect,
    finished,
    is_inside,
    opened,
    pick_model,
    rerun,
    seen,
)


class Blobs(torch.nn.Module):
    def forward(self, z, label):
        coarse = (z + label.cumsum(1)[:, :1]).view(1, 3, 4, 4)
        return torch.nn.functional.interpolate(coarse, scale_factor=16.0, mode="bilinear").tanh()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, plain = tmp_path_factory.mktemp("kinds"), {"range": "0..1", "input_size": "64x64"}
    noise = {"z": torch.zeros(1, 48), "label": torch.zeros(1, 4)}
    loops.export_like(folder / "rife.onnx")
    red = file_of(folder, lambda x: (20 * (x[:, :1] - x[:, 2:] - 0.2)).sigmoid(), "red.onnx")
    models = {
        "up": {"model": "upscale-x2", **QUICK},
        "seldom": {"model": "upscale-x2", "idle_seconds": 600, **QUICK},
        "blobs": {"model": exported(Blobs(), noise, folder / "blobs.onnx"), "task": "generate"},
        "classes": {"model": file_of(folder, scores), "task": "classes", "labels": COLOURS} | plain,
        "depth": {"model": file_of(folder, lambda x: 8 * x[:, :1], "d.onnx"), "task": "depth"}
        | plain,
        "objects": yolo(folder / "yolo.onnx", ROWS),
        "red": {"model": red, "task": "mask"} | plain,
        "rife": {"model": folder / "rife.onnx", "task": "interpolate", "runtime": "onnxruntime"},
    }
    with pixserve.serve(models, port=0) as running:
        yield running


@pytest.fixture(params=["desktop", pytest.param("phone", marks=pytest.mark.slow)])
def page(browser, server, request):
    options = PHONE if request.param == "phone" else {}
    with opened(browser, f"{server.url}/ui/", **options) as page:
        yield page
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)


def test_a_generator_needs_no_file_and_draws_another(page, server):
    pick_model(page, "blobs")
    finished(page, "the picture")
    client, first = pixserve.Client(server.url, "blobs"), downloaded(page)
    assert first[0] == "blobs-0.png"
    assert np.array_equal(pixels_of(first[1]), client.generate(0, label=1))
    with rerun(page):
        page.get_by_role("button", name="Another picture").click()
    seed = page.get_by_role("textbox", name="seed").input_value()
    assert np.array_equal(pixels_of(downloaded(page)[1]), client.generate(int(seed), label=1))
    assert f"seed={seed}" in page.locator("#curl").text_content() and seed != "0"
    assert not page.locator("#pick").is_visible() and not page.locator("#strength").is_visible()


def test_a_class_map_has_a_legend(page):
    pick_model(page, "classes")
    choose(page, saved(flag()[0][:, :75]))
    legend = page.get_by_role("list", name="Classes").get_by_role("listitem")
    expect(legend).to_have_count(3)
    assert legend.last.text_content() == "blue20.0%"


def test_depth_is_in_colour_with_its_ends(page):
    pick_model(page, "depth")
    choose(page, PORTRAIT.read_bytes())
    finished(page)
    least, most = page.get_by_role("group", name="Range of depths").inner_text().split()
    assert 0 <= float(least) < 1 and 7 < float(most) <= 8
    assert np.ptp(seen(page.locator("#stage .scale i")), axis=2).max() > 100


def test_boxes_lie_over_the_photo(page):
    pick_model(page, "objects")
    choose(page, saved(WIDE))
    boxes = page.locator("#stage .boxes > div")
    expect(boxes).to_have_count(len(FOUND))
    frame, box = page.locator("#frame").bounding_box(), boxes.first.bounding_box()
    scale = WIDE.shape[1] / frame["width"]
    corner = [(box[axis] - frame[axis]) * scale for axis in "xy"]
    assert corner == pytest.approx(list(FOUND[0][-1][:2]), abs=1)


def test_a_cut_out_can_be_finished(page):
    pick_model(page, "red")
    choose(page, saved(flag()[0]))
    finished(page)
    with rerun(page):
        page.get_by_label("Trim to the subject").check()
    assert pixels_of(downloaded(page)[1]).shape[1] == pytest.approx(30, abs=3)
    for label, value in ("Output width", "80"), ("Output height", "80"), ("Background", "blue"):
        with rerun(page):
            page.get_by_label(label, exact=True).fill(value)
            page.keyboard.press("Enter")
    with rerun(page):
        page.get_by_role("combobox", name="Fit").select_option("contain")
    made = pixels_of(downloaded(page)[1])
    assert made.shape == (80, 80, 3) and made[40, 0].tolist() == [0, 0, 255]


def test_an_interpolator_takes_a_frame_rate(page, tmp_path):
    pick_model(page, "rife")
    expect(page.locator("#inputs")).to_contain_text("img1")
    choose(page, video(tmp_path / "in.mp4", panning(5)).read_bytes(), "in.mp4")
    finished(page, "in.mp4")
    expect(page.locator("#inputs")).to_be_empty()
    doubled = len(played(downloaded(page)[1]).times)
    with rerun(page):
        page.get_by_label("Frame rate").fill("4x")
        page.keyboard.press("Enter")
    assert len(played(downloaded(page)[1]).times) == pytest.approx(2 * doubled, abs=1)


def test_two_models_side_by_side_and_one_of_them_loads_on_demand(page, request):
    pick_model(page, "up")
    page.get_by_role("combobox", name="Compare with").select_option("seldom")
    is_first = "desktop" in request.node.name
    if is_first:
        expect(page.locator("#model-news")).to_contain_text("seldom is not loaded")
    choose(page, PORTRAIT.read_bytes())
    if is_first:
        expect(page.locator("#status")).to_contain_text("Loading seldom")
    expect(page.get_by_role("link", name="Download")).to_have_count(2)
    expect(page.locator("#model-news")).to_be_empty()
    panes = page.locator(".stage").all()
    assert [pane.locator(".title").text_content() for pane in panes] == ["up", "seldom"]
    assert all(is_inside(pane.locator(".after"), pane) for pane in panes)
