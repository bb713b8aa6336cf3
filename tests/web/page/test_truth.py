"""The playground says and shows only what is so."""

import io
import os
import shutil

import numpy as np
import pytest
import requests
from PIL import Image

from tests.clips.media import shown, video
from tests.support import eventually, noise, photo, pixels_of, saved
from tests.web.models import TOKEN, twice
from tests.web.playground import (
    GREEN,
    HELD,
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
    in_firefox_too,
    jobs_on,
    log_in,
    pick_model,
    rerun,
    seen,
    snippets,
)

MASK, STYLE = "[aria-label='File for mask']", "[aria-label='File for style']"
RECORD = """async () => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 64, height: 48 });
    const context = canvas.getContext("2d");
    const recorder = new MediaRecorder(canvas.captureStream(), { mimeType: "video/webm" });
    const pieces = [];
    recorder.ondataavailable = ({ data }) => pieces.push(data);
    recorder.start(100);
    for (let step = 0; step < 15; step++) {
        context.fillStyle = `rgb(0, ${10 + 16 * step}, 0)`;
        context.fillRect(0, 0, 64, 48);
        await new Promise((resolve) => setTimeout(resolve, 100));
    }
    await new Promise((resolve) => { recorder.onstop = resolve; recorder.stop(); });
    return [...new Uint8Array(await new Blob(pieces).arrayBuffer())];
}"""
runs_code = pytest.mark.skipif(
    not (shutil.which("curl") and shutil.which("node")), reason="no curl or node"
)


def gif():
    first, *rest = map(Image.fromarray, STEPS)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=100)
    return file.getvalue()


def shows(page, level):
    return eventually(lambda: np.allclose(page.evaluate(LEVELS_SHOWN), level, atol=4), 20)


def scrub(page, seconds):
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("slider", name="Position").fill(seconds)


def test_a_file_that_is_chosen_before_the_token_is_run_in_place_of_the_saved_job(page):
    choose(page, HELD, "old.png")
    finished(page, "old.png")
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()
    choose(page, name="new.png")
    log_in(page)
    finished(page, "new.png")
    assert np.array_equal(pixels_of(downloaded(page)[1]), twice(photo()))


@in_firefox_too
def test_a_file_that_has_changed_on_disk_is_named(page, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(PNG)
    (mask := tmp_path / "mask.png").write_bytes(LEFT_HALF)
    give_painter_its_inputs(page)
    page.set_input_files(MASK, mask)
    finished(page)
    mask.rename(tmp_path / "moved.png")
    page.set_input_files("#file", path)
    expect(page.get_by_role("alert")).to_contain_text("mask.png has changed on disk, or has been")
    page.set_input_files(MASK, tmp_path / "moved.png")
    finished(page)
    path.write_bytes(saved(noise(40, 56)))
    os.utime(path, (1, 1))
    page.get_by_role("checkbox", name="invert").check()
    expect(page.get_by_role("alert")).to_contain_text("photo.png has changed on disk")
    page.set_input_files("#file", path)
    finished(page)


@pytest.mark.parametrize("name", ["clip.gif", "clip.webm"])
def test_the_first_frame_is_shown_on_both_sides(page, tmp_path, name):
    clip = video(tmp_path / "clip.webm", STEPS, "libvpx-vp9", times=range(0, 2000, 100))
    choose(page, gif() if name == "clip.gif" else clip.read_bytes(), name)
    finished(page, name)
    scrub(page, "1.25")
    assert shows(page, 154)
    with rerun(page):
        page.get_by_label("Format").select_option(label="First frame")
    assert shows(page, 10)


def test_a_recording_that_states_no_length_plays(page):
    choose(page, bytes(page.evaluate(RECORD)), "recording.webm")
    finished(page, "recording.webm")
    with rerun(page):  # the recording itself then keeps the time
        page.get_by_label("Format").select_option("gif")
    expect(page.locator("#time")).to_contain_text(" s")
    length = float(page.locator("#time").inner_text().split()[-2])
    assert 0.5 < length < 60
    scrub(page, f"{0.9 * length:.1f}".removesuffix(".0"))
    assert eventually(lambda: min(page.evaluate(LEVELS_SHOWN)) > 100, 20)


@pytest.mark.parametrize(("name", "codec"), [("late.mp4", "libx264"), ("late.mkv", "libx264")])
def test_a_clip_that_starts_late_can_be_scrubbed(page, tmp_path, name, codec):
    times = range(10_000, 12_000, 100)
    page.set_input_files("#file", video(tmp_path / name, STEPS, codec, times=times))
    finished(page, name)
    scrub(page, "1.25")
    assert shows(page, 154)
    assert float(page.locator("#time").inner_text().split()[-2]) == pytest.approx(2, abs=0.15)


def test_jobs_in_six_tabs_leave_the_server_in_reach(page, server, hold):
    tabs = [page, *(page.context.new_page() for _ in range(5))]
    for tab in tabs[1:]:
        tab.goto(server.url)
        log_in(tab)
        pick_model(tab, "twice")
    for tab in tabs:
        with tab.expect_request("**/jobs/**"):
            choose(tab, HELD)
    for _ in range(2):
        page.wait_for_event("requestfinished", lambda sent: sent.url.endswith("/ping"))
    expect(page.locator("#health")).to_have_text("Ready")
    hold.unlink()
    for tab in tabs:
        finished(tab)


@runs_code
def test_code_tells_two_files_of_one_name_apart(page, server, tmp_path):
    give_painter_its_inputs(page)
    choose(page, GREEN, "photo.png", STYLE)
    choose(page, LEFT_HALF, "half.png", MASK)
    finished(page)
    output, expected = downloaded(page)
    (tmp_path / "photo.png").write_bytes(PNG)
    (tmp_path / "half.png").write_bytes(LEFT_HALF)
    for link in page.locator("#shell").get_by_role("link").all():
        with page.expect_download() as download:
            link.click()
        download.value.save_as(tmp_path / download.value.suggested_filename)
    for run in snippets(page, server, tmp_path):
        assert run().returncode == 0 and (tmp_path / output).read_bytes() == expected
        (tmp_path / output).unlink()


@runs_code
def test_the_code_for_a_clip_makes_a_job(page, server, tmp_path):
    (tmp_path / "clip.gif").write_bytes(gif())
    page.set_input_files("#file", tmp_path / "clip.gif")
    finished(page, "clip.gif")
    for run in snippets(page, server, tmp_path):
        earlier, output = jobs_on(server), tmp_path / "clip-twice.gif"
        assert run("wrong").returncode and not output.exists()
        assert run().returncode == 0 and jobs_on(server) == earlier + 1
        assert np.shape(shown(output).pixels)[:3] == (20, 96, 128)
        output.unlink()


def test_an_upload_shows_its_progress(page):
    network = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 5e5}
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", network)
    choose(page, saved(noise(500, 500)))
    page.wait_for_function("""() => {
        const { value } = document.getElementById("progress");
        return value > 0 && value < 1 && document.body.innerText.includes("Uploading photo.png");
    }""")
    finished(page)


def test_a_heic_is_shown_and_can_be_painted_on(page):
    pixels = photo(80, 112)
    heif = pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(pixels))
    heif.save(file := io.BytesIO(), quality=95)
    give_painter_its_inputs(page)
    choose(page, file.getvalue(), "photo.heic")
    expect(page.locator("#frame")).to_have_css("aspect-ratio", "112 / 80")
    expect(page.locator("#welcome")).to_be_hidden()
    assert np.allclose(seen(page.locator("#before")).mean((0, 1)), pixels.mean((0, 1)), atol=4)
    page.get_by_role("button", name="Paint mask").click()
    page.get_by_role("application", name="Mask").click()
    page.get_by_role("button", name="Use mask").click()
    finished(page, "photo.heic")
    assert pixels_of(downloaded(page)[1])[40, 56].tolist() == [0, 255, 0]


def test_a_file_with_no_preview_is_named(page, tmp_path):
    give_painter_its_inputs(page)
    page.set_input_files("#file", video(tmp_path / "tape.avi", STEPS[:2], "mpeg4"))
    expect(page.locator("#stage strong:visible")).to_have_text("tape.avi")


def test_a_preview_is_the_upright_photo_and_needs_a_token(server):
    (exif := Image.Exif())[0x112] = 3
    body, url = saved(photo(), "TIFF", exif=exif), f"{server.url}/ui/preview/painter"

    def post(body, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"}
        return requests.post(url, body, headers=headers, verify=server.certificate)

    assert np.array_equal(pixels_of(post(body).content), photo()[::-1, ::-1])
    assert post(body, "wrong").status_code == 401 and post(b"no photo").status_code in {400, 415}


def test_both_sides_line_up_when_the_result_is_stretched(page):
    page.get_by_label("Output width").fill("60")
    page.get_by_label("Output height").fill("120")
    page.keyboard.press("Enter")
    choose(page)
    finished(page)
    sides = []
    for share in "0", "100":
        page.get_by_role("slider", name="Share").fill(share)
        sides.append(seen(page.locator("#frame")))
    assert np.abs(sides[0] - sides[1]).mean() < 10


def test_an_empty_style_file_is_called_empty(page):
    give_painter_its_inputs(page)
    choose(page, LEFT_HALF, "half.png", MASK)
    finished(page)
    choose(page, b"", "style.png", STYLE)
    expect(page.get_by_role("alert")).to_contain_text("style.png is empty. If it is still being")
    expect(page.get_by_role("button", name="style drop.png")).to_be_visible()


def test_the_slider_of_an_empty_box_shows_the_default(page):
    pick_model(page, "painter")
    box = page.get_by_role("textbox", name="amount")
    for text, position in ("0.5", "0.5"), ("", "1"):
        box.fill(text)
        box.press("Enter")
        expect(page.get_by_role("slider", name="amount")).to_have_value(position)
    expect(box).to_have_attribute("placeholder", "1")


@pytest.mark.parametrize("locked", [PHONE], indirect=True)
def test_large_text_keeps_each_score_on_one_line(page):
    page.evaluate("document.body.style.fontSize = '200%'")
    pick_model(page, "colours")
    choose(page)
    finished(page)
    lines = page.locator("#predictions b").evaluate_all("""(scores) => scores.map((score) => {
        const range = new Range();
        range.selectNodeContents(score);
        return range.getClientRects().length;
    })""")
    assert lines == [1] * 12
