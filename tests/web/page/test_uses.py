"""The playground's uses, in real browsers and against a real server on each engine."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import pixserve
from pixserve.serving.hosting import Hosting
from pixserve.serving.ports import reserve
from pixserve.serving.server import Server
from tests.clips.media import panning, played, shown, video
from tests.clips.streams import FRAME
from tests.servers import ENGINES, plain_torchserve
from tests.support import eventually, noise, photo, pixels_of, saved
from tests.web.models import LABELS, TOKEN, twice
from tests.web.playground import (
    GIVE,
    GREEN,
    HELD,
    HELD_PIXELS,
    LEFT_HALF,
    LEVELS_SHOWN,
    PHONE,
    PNG,
    STEPS,
    choose,
    downloaded,
    expect,
    finished,
    give_painter_its_inputs,
    held,
    in_firefox_too,
    is_inside,
    jobs_on,
    log_in,
    models,
    opened,
    pick_model,
    rerun,
    seen,
    snippets,
)

# Playwright's own interception starts late, and misses a quick key press.
INSTEAD_OF_THE_DIALOG = """(input) => {
    input.onclick = () => { document.title = "asked"; return false; };
}"""


# One photo


@in_firefox_too
def test_a_photo_goes_in_and_its_result_comes_out(page):
    choose(page)
    finished(page)
    name, content = downloaded(page)
    assert name == "photo-twice.png" and np.array_equal(pixels_of(content), twice(photo()))
    expect(page.locator("#health")).to_have_text("Ready")
    details = page.locator("#details").inner_text()
    assert all(words in details for words in ("56 × 40", "112 × 80", "torch fp32", "inference"))

    with rerun(page):
        page.get_by_label("Output width").press_sequentially("56")
        page.keyboard.press("Enter")
    with rerun(page):
        page.get_by_role("slider", name="Strength").fill("0")
    assert np.array_equal(pixels_of(downloaded(page)[1]), photo())
    page.get_by_label("Format").select_option("jpeg")
    expect(page.locator("#download")).to_have_attribute("download", "photo-twice.jpg")
    assert downloaded(page)[1].startswith(b"\xff\xd8")


def test_drop_and_paste(page):
    for event in "drop", "paste":
        page.locator("body").evaluate(GIVE, [event, list(PNG)])
        finished(page, f"{event}.png")


def test_a_wrong_token_is_asked_for_again(locked):
    expect(locked.get_by_role("alert")).to_have_text("This server needs its token.")
    choose(locked)
    log_in(locked, "wrong")
    expect(locked.get_by_role("alert")).to_have_text("The server refused that token.")
    log_in(locked)
    finished(locked)
    assert TOKEN not in locked.content()


def test_the_divider_follows_keys_and_the_mouse_and_stays_in_view(page):
    page.get_by_role("button", name="Choose a photo").focus()
    page.locator("#file").evaluate(INSTEAD_OF_THE_DIALOG)
    page.keyboard.press("Enter")
    expect(page).to_have_title("asked")
    choose(page, saved(noise(500, 1500)))
    finished(page)
    handle, slider = page.locator("#handle"), page.get_by_role("slider", name="Share")

    def divider_meets_the_cut():
        frame, line = (page.locator(each).bounding_box() for each in ("#frame", "#divider"))
        covered = page.locator("#frame").evaluate("f => f.style.getPropertyValue('--covered')")
        return abs(frame["x"] + frame["width"] - float(covered[:-2]) - line["x"] - 1) < 1

    page.keyboard.press("Tab")
    for key, value in ("End", "100"), ("Home", "0"), ("ArrowRight", "1"):
        page.keyboard.press(key)
        expect(slider).to_have_value(value)
        assert is_inside(handle, page.locator("#frame")) and divider_meets_the_cut()
    page.get_by_label("Actual size").check()
    expect(page.locator("#after")).to_have_css("width", "3000px")
    handle.hover()
    page.mouse.down()
    box = page.locator("#compare").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 99)
    page.mouse.up()
    expect(slider).to_have_value("25")
    page.locator("#scroller").evaluate("view => view.scrollTo(9999, 9999)")
    assert eventually(divider_meets_the_cut, 20) and is_inside(handle, page.locator("#stage"))


def test_a_photo_that_is_stored_turned_is_upright_on_both_sides(page):
    quarters = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (0, 0, 0)]], np.uint8)
    pixels = quarters.repeat(20, 0).repeat(30, 1)
    for kind, orientation in [*(("WEBP", n) for n in range(1, 9)), ("PNG", 6), ("JPEG", 6)]:
        (exif := Image.Exif())[0x112] = orientation
        choose(page, saved(pixels, kind, exif=exif, lossless=True), name := f"{orientation}.{kind}")
        finished(page, name)
        sides = []
        for share in "0", "100":
            page.get_by_role("slider", name="Share").fill(share)
            sides.append(seen(page.locator("#frame")))
        assert np.abs(sides[0] - sides[1]).mean() < 8, name


def test_transparency_is_shown_on_a_chequerboard(page):
    choose(page, saved(np.zeros((40, 56, 4), np.uint8)))
    finished(page)
    assert set(seen(page.locator("#frame"))[60:99, 20:99].ravel()) >= {204, 255}


# The form


@in_firefox_too
def test_the_form_follows_the_signature(page):
    give_painter_its_inputs(page)
    choose(page, LEFT_HALF, "half.png", "[aria-label='File for mask']")
    finished(page)
    expected = photo()
    expected[:, :28] = 0, 255, 0
    assert np.array_equal(pixels_of(downloaded(page)[1]), expected)

    with rerun(page):
        page.get_by_role("slider", name="amount").fill("0")
    expect(page.get_by_role("textbox", name="amount")).to_have_value("0")
    with rerun(page):
        page.get_by_role("checkbox", name="invert").check()
    with rerun(page):
        page.get_by_role("combobox", name="channel").select_option("red")
    assert np.array_equal(pixels_of(downloaded(page)[1]), 255 - photo()[..., [0, 0, 0]])

    page.get_by_role("textbox", name="amount").select_text()
    page.keyboard.type("3/2")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("amount is '3/2', but must be a number")
    page.get_by_role("button", name="Remove style").click()
    expect(page.locator("#status")).to_have_text("The model also needs style.")
    pick_model(page, "twice")
    finished(page)
    expect(page.locator("#inputs")).to_be_empty()


def paint_two_corners(page):
    """The top left with the mouse, and the bottom right with keys."""
    page.get_by_role("button", name="Paint mask").click()
    page.get_by_label("Brush size").fill("30")
    canvas = page.get_by_role("application", name="Mask")
    canvas.click(position={"x": 9, "y": 9})
    for key in ["ArrowRight", "ArrowDown"] * 8 + ["Shift+ArrowLeft"]:
        canvas.press(key)
    page.get_by_role("button", name="Use mask").click()
    finished(page)
    is_green = (pixels_of(downloaded(page)[1]) == (0, 255, 0)).all(2)
    assert is_green[:4, :4].all() and is_green[-4:, -12:].all() and not is_green[12:28].any()


@in_firefox_too
def test_a_mask_can_be_painted_and_goes_with_its_photo(page):
    give_painter_its_inputs(page)
    paint_two_corners(page)
    assert pixels_of(downloaded(page, "Save mask")[1])[0, [0, -1], 0].tolist() == [255, 0]
    page.get_by_role("button", name="Paint mask").click()
    page.get_by_role("button", name="Clear").click()
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name="Save mask")).to_be_visible()
    choose(page, name="next.png")
    expect(page.locator("#status")).to_have_text("The model also needs mask.")


@pytest.mark.parametrize("locked", [PHONE], indirect=True)
def test_a_phone_shows_everything_and_a_classifier_has_no_format(page):
    choose(page, saved(noise(60, 900)), "x" * 200)
    finished(page, "x" * 200)
    page.locator("#compare").tap(position={"x": 30, "y": 5})
    expect(page.get_by_role("slider", name="Share")).to_have_value("10")
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 20, 18)")
    page.get_by_label("Format").select_option("webp")
    for name in "twice", "painter", "colours":
        pick_model(page, name)
        assert page.evaluate("document.documentElement.scrollWidth") == 320
    choose(page, GREEN)
    finished(page)
    rows = page.get_by_role("list", name="Predictions").get_by_role("listitem")
    expect(rows).to_have_count(12)
    assert LABELS[1] in "".join(rows.all_text_contents()[:4])
    assert is_inside(rows.last, page.locator("#stage"))
    assert not page.get_by_label("Format").is_visible()
    assert "Format" not in page.locator("#curl").text_content()


# The request as code


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("node")), reason="no curl or node")
@pytest.mark.parametrize("model", ["twice", "painter", "colours"])
@pytest.mark.parametrize("name", ["-", '<img src=x> it\'s "$(touch ran)"; `a` {1,2} #1 [é]\\.png'])
def test_each_snippet_works_as_pasted(page, server, tmp_path, model, name):
    files = {name: PNG, "drop.png": GREEN, "a; b.png": LEFT_HALF}
    page.get_by_label("Output width").fill("30")
    if model == "painter":
        give_painter_its_inputs(page, name)
        page.get_by_role("textbox", name="note").fill("@'\"$x; <\\é")
        page.keyboard.press("Enter")
        choose(page, LEFT_HALF, "a; b.png", "[aria-label='File for mask']")
    else:
        pick_model(page, model)
        choose(page, name=name)
    finished(page, name)
    assert page.locator("#work img").count() <= 2
    output, expected = downloaded(page)
    for each, content in files.items():
        (tmp_path / each).write_bytes(content)
    for run in snippets(page, server, tmp_path):
        assert run("wrong").returncode and {p.name for p in tmp_path.iterdir()} == set(files)
        done = run(TOKEN)
        assert done.returncode == 0, done.stderr
        if model == "colours":
            assert json.loads(done.stdout) == json.loads(expected)
        else:
            (made,) = (path for path in tmp_path.iterdir() if path.name not in files)
            assert made.read_bytes() == expected and made.suffix == output[-4:]
            made.unlink()


# Clips and jobs


def plays_in_step(page):
    """Whether both sides mostly show the same frame while the next eight go by."""
    samples = []
    while len({before for before, _ in samples}) < 8:
        samples.append(page.evaluate(LEVELS_SHOWN))
        page.wait_for_timeout(30)
    return np.median([abs(before - after) for before, after in samples]) < 4


@pytest.mark.parametrize(
    ("browser", "name"),
    [("chromium", f"clip.{kind}") for kind in ("gif", "webp", "png", "webm")]
    + [("firefox", "clip.gif"), ("firefox", "clip.webm")],
    indirect=["browser"],
    scope="module",
)
def test_a_clip_and_its_result_play_in_step(page, tmp_path, name):
    if name.endswith("webm"):
        video(tmp_path / name, STEPS, "libvpx-vp9", times=range(0, 2000, 100))
    else:
        first, *rest = map(Image.fromarray, STEPS)
        first.save(tmp_path / name, save_all=True, append_images=rest, duration=100, lossless=True)
    page.set_input_files("#file", tmp_path / name)
    finished(page, name)
    output, content = downloaded(page)
    assert output == name.replace(".", "-twice.")
    (tmp_path / output).write_bytes(content)
    read = played if name.endswith("webm") else shown
    assert np.shape(read(tmp_path / output).pixels)[:3] == (20, 96, 128)

    if name.endswith("webm"):
        # Two videos start at different moments, so they must come into step by themselves.
        page.locator("#before").evaluate("v => { v.currentTime = (v.currentTime + 1) % 2; }")
        # Given many more loops, they would drift together with no help from the page.
        assert any(plays_in_step(page) for _ in range(8))
    else:
        assert plays_in_step(page)
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("slider", name="Position").fill("1.25")
    assert eventually(lambda: np.allclose(page.evaluate(LEVELS_SHOWN), 154, atol=4), 30)

    with rerun(page):
        page.get_by_label("Format").select_option(label="First frame")
    assert pixels_of(downloaded(page)[1]).shape[:2] == (96, 128)
    expect(page.locator("#player")).to_be_hidden()


@pytest.mark.parametrize("name", ["tape.avi", "film.vob", "camcorder.m2ts", "old.wmv", "old.mxf"])
@pytest.mark.slow
def test_a_video_that_the_browser_cannot_play_comes_back_as_one_that_it_can(page, tmp_path, name):
    page.set_input_files("#file", video(tmp_path / name, STEPS[:5], "mpeg2video", unit=FRAME))
    finished(page, name)
    output, content = downloaded(page)
    assert output.endswith("-twice.mp4") and np.shape(played(content).pixels) == (5, 96, 128, 3)
    expect(page.locator("video#after")).to_be_visible()


@in_firefox_too
def test_a_job_shows_its_progress_and_outlives_a_reload(page, server, hold, tmp_path):
    frames = [*panning(3), HELD_PIXELS[:48, :64]]
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "long.png", save_all=True, append_images=rest)
    page.get_by_label("Output width").fill("64")
    page.set_input_files("#file", tmp_path / "long.png")
    page.wait_for_function("() => document.getElementById('progress').value > 0.5")
    page.reload()
    log_in(page)
    page.wait_for_function("() => document.getElementById('progress').value > 0.5")
    expect(page.get_by_role("combobox", name="Model")).to_have_value("twice")
    expect(page.get_by_label("Output width")).to_have_value("64")
    hold.unlink()
    finished(page, "long.png")
    assert page.locator("#before").is_visible() and len(shown(downloaded(page)[1]).pixels) == 4
    assert [method for method, _ in page.sent].count("POST") == 1


@pytest.mark.parametrize("side", [520, 300], ids=["a job", "a plain request"])
@pytest.mark.slow
def test_cancelling_or_changing_a_choice_frees_the_worker(page, server, hold, side):
    earlier, slow = jobs_on(server), saved(HELD_PIXELS[:side, :side])
    choose(page, slow)
    held(server)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Cancelled.")
    expect(page.get_by_role("button", name="Run again")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    held(server)
    # It is too large to be let in as a short request, so the held one must really end.
    choose(page, saved(noise(1100, 1100)), "next.png")
    finished(page, "next.png")
    choose(page)
    finished(page)
    assert eventually(lambda: jobs_on(server) == earlier)


# Faults


def test_an_error_replaces_the_last_result_and_the_next_photo_works(page):
    choose(page)
    finished(page)
    choose(page, b"<!doctype html><title>404</title>")
    expect(page.get_by_role("alert")).to_contain_text("web page")
    assert not any(page.locator(each).is_visible() for each in ("#after", "#download", "#retry"))
    choose(page)
    finished(page)
    assert not page.locator("#problem").is_visible()


def test_a_model_that_is_loading_is_waited_for(page):
    loading = {"type": "ModelUnavailable", "status": "Loading", "message": "<i>twice</i> loads."}
    for path in ("**/ping", "**/predictions/*"):
        page.route(path, lambda route: route.fulfill(status=503, json=loading))
    choose(page)
    expect(page.get_by_role("alert")).to_have_text("<i>twice</i> loads.")
    expect(page.locator("#health")).to_have_text("Loading: <i>twice</i> loads.")
    page.unroute("**/predictions/*")
    page.unroute("**/ping")
    finished(page)


def test_a_lost_connection_is_told_and_trying_again_keeps_the_focus(page):
    page.context.set_offline(True)
    choose(page)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    retry = page.get_by_role("button", name="Try again")
    with page.expect_event("requestfailed", lambda sent: sent.method == "POST"):
        retry.press("Enter")
    expect(retry).to_be_focused()
    page.context.set_offline(False)
    page.keyboard.press("Enter")
    finished(page)
    expect(page.get_by_role("link", name="Download")).to_be_focused()


def test_it_works_behind_a_path_prefix(locked, server):
    def as_a_proxy(route):
        head, prefix, path = route.request.url.partition("/team/pix/")
        route.continue_(url=f"{head}/{path}") if prefix else route.abort()

    locked.route(f"{server.url}/**", as_a_proxy)
    locked.goto(f"{server.url}/team/pix/ui/")
    log_in(locked)
    choose(locked)
    finished(locked)
    assert f"{server.url}/team/pix/predictions/" in locked.locator("#curl").text_content()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_the_page_follows_a_server_that_stops_and_changes(browser, tmp_path, engine, caplog):
    hosting = Hosting(port=reserve("127.0.0.1", 0, 0)[0], jobs_dir=tmp_path / "jobs")
    caplog.set_level("INFO", "pixserve")
    with (
        Server(models(tmp_path, "twice"), hosting, engine=engine) as first,
        opened(browser, first.url) as page,
    ):
        expect(page.locator("#health")).to_have_text("Ready")
        first.stop()
        assert "GET /ui/ 200" in caplog.text and "/ping 200" not in caplog.text
        expect(page.locator("#health")).to_contain_text("Offline: The server cannot be reached")
        choose(page)
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
        with Server(models(tmp_path, "painter", fill="transparent"), hosting, engine=engine):
            expect(page.get_by_role("combobox", name="Model")).to_have_value("painter")
            expect(page.locator("#model-news")).to_have_text("The server no longer has twice.")
            give_painter_its_inputs(page)
            paint_two_corners(page)


@pytest.mark.slow
def test_plain_torchserve_has_the_page_without_jobs(browser, tmp_path):
    pixserve.build("upscale-x2", tmp_path / "up.mar", runtime="torch", precision="fp32")
    with plain_torchserve(tmp_path) as server, opened(browser, f"{server.url}/ui/") as page:
        expect(page.locator("#health")).to_have_text("Ready")
        page.get_by_label("Format").select_option("jpeg")
        choose(page, HELD)
        finished(page)
        name, content = downloaded(page)
    assert name == "photo-upscale-x2.jpg" and pixels_of(content).shape == (1040, 1040, 3)
