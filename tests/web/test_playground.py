"""The playground in real Chromium, against a real server."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from tests.support import noise, photo, pixels_of, saved
from tests.web.browser import CHROMIUM, chromium
from tests.web.models import LABELS, TOKEN, held_worker, twice

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

PNG = saved(photo())
TIMEOUT_MS = 240_000
GIVE = """([type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${type}.png`));
    const options = { dataTransfer: data, clipboardData: data, bubbles: true };
    document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""
# Playwright's own interception starts late, and misses a quick key press.
INSTEAD_OF_THE_DIALOG = """(input) => {
    input.onclick = () => { document.title = "asked"; return false; };
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with chromium() as running:
        yield running


@pytest.fixture
def locked(browser, server, request):
    """The page before its token is given. It must stay on its server and within its policy."""
    options = getattr(request, "param", {})
    with browser.new_context(ignore_https_errors=True, **options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said))
        page.on("request", lambda sent: urls.append(sent.url.removeprefix("blob:")))
        page.goto(server.url)
        yield page
    assert not faults and all(url.startswith(server.url) and TOKEN not in url for url in urls)


@pytest.fixture
def page(locked):
    log_in(locked)
    locked.get_by_label("Model").select_option("twice")
    return locked


def log_in(page, token=TOKEN):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def choose(page, content=PNG, name="photo.png"):
    page.set_input_files("#file", {"name": name, "mimeType": "", "buffer": content})


def finished(page, name="photo.png"):
    expect(page.locator("#status")).to_contain_text(f"Finished {name} in")


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_a_photo_goes_in_and_its_result_comes_out(page):
    choose(page)
    finished(page)
    name, content = downloaded(page)
    assert name == "photo-twice.png" and np.array_equal(pixels_of(content), twice(photo()))
    expect(page.locator("#health")).to_have_text("Ready")
    details = page.locator("#details").inner_text()
    assert all(words in details for words in ("56 × 40", "112 × 80", "torch fp32", "inference"))

    page.get_by_label("Format").select_option("jpeg")
    expect(page.locator("#download")).to_have_attribute("download", "photo-twice.jpg")
    assert downloaded(page)[1].startswith(b"\xff\xd8")


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_drop_and_paste(page, event):
    page.evaluate(GIVE, [event, list(PNG)])
    finished(page, f"{event}.png")


def test_a_wrong_token_is_asked_for_again(locked):
    expect(locked.get_by_role("alert")).to_have_text("This server needs its token.")
    choose(locked)
    log_in(locked, "wrong")
    expect(locked.get_by_role("alert")).to_have_text("The server refused that token.")
    log_in(locked)
    finished(locked)
    assert TOKEN not in locked.content()


def test_the_keyboard_and_the_mouse_move_the_slider(page):
    page.get_by_role("button", name="Choose a photo").focus()
    page.locator("#file").evaluate(INSTEAD_OF_THE_DIALOG)
    page.keyboard.press("Enter")
    expect(page).to_have_title("asked")
    choose(page)
    finished(page)
    for key in ("Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#before")).to_have_css("clip-path", "inset(0px 1% 0px 0px)")

    box = page.locator("#frame").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 99)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 99)
    expect(page.locator("#before")).to_have_css("clip-path", "inset(0px 75% 0px 0px)")
    page.mouse.up()
    page.get_by_label("Actual size").check()
    expect(page.locator("#after")).to_have_css("width", "112px")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is absent")
@pytest.mark.parametrize("name", ["-", "<img src=x> it's $(touch ran) `a` {1,2} [é]\\.png"])
def test_a_file_name_stays_text_in_the_page_and_in_the_curl_line(page, server, tmp_path, name):
    page.get_by_label("Shrink").select_option("512")
    choose(page, name=name)
    finished(page, name)
    assert page.locator("img").count() == 2
    (tmp_path / name).write_bytes(PNG)
    variables = {"PIXSERVE_TOKEN": TOKEN, "CURL_CA_BUNDLE": str(server.certificate)}
    line = page.locator("#curl").text_content()
    subprocess.run(line, shell=True, cwd=tmp_path, env=os.environ | variables, check=True)
    (made,) = set(tmp_path.iterdir()) - {tmp_path / name}
    assert np.array_equal(pixels_of(made), twice(photo())) and TOKEN not in line


def test_an_error_replaces_the_last_result_and_the_next_photo_works(page):
    choose(page)
    finished(page)
    choose(page, b"<!doctype html><title>404</title>")
    expect(page.get_by_role("alert")).to_contain_text("web page")
    assert not page.locator("#after").is_visible() and not page.locator("#download").is_visible()
    choose(page)
    finished(page)
    assert not page.locator("#problem").is_visible()


def test_a_file_that_the_browser_cannot_show_still_works(page):
    choose(page, saved(photo(), "TIFF"), "scan.tiff")
    expect(page.locator("#status")).to_contain_text("cannot show the original")
    assert page.locator("#after").is_visible() and not page.locator("#handle").is_visible()
    assert np.array_equal(pixels_of(downloaded(page)[1]), twice(photo()))


def test_a_slow_reply_never_replaces_a_later_one(page, server, hold):
    page.get_by_label("Format").select_option("webp")  # which a classifier must pass over
    choose(page, saved(np.full((9, 9, 3), (51, 204, 0), np.uint8)))
    expect(page.locator("#status")).to_contain_text("Running twice on photo.png")
    held_worker(server)
    with page.expect_event("requestfailed"):
        page.get_by_label("Model").select_option("colours")
    finished(page)
    hold.unlink()
    server.client("twice")(photo())  # behind the slow one, in the same worker
    rows = page.get_by_role("list", name="Predictions").locator("span")
    expect(rows).to_have_text([LABELS[1], LABELS[0], LABELS[2]])
    assert not page.locator("#after").is_visible() and not page.locator("#problem").is_visible()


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


def test_a_lost_connection_is_told_and_can_be_retried(page):
    page.context.set_offline(True)
    choose(page)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    finished(page)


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


PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "color_scheme": "dark"}


@pytest.mark.parametrize("locked", [PHONE], indirect=True)
def test_a_phone_needs_no_sideways_scrolling(page):
    choose(page, saved(noise(60, 900)), "x" * 200)
    finished(page, "x" * 200)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.locator("#compare").tap(position={"x": 30, "y": 5})
    expect(page.get_by_role("slider")).to_have_value("10")
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 20, 18)")
