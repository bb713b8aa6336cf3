"""The playground loses neither a user's jobs nor their choices."""

import numpy as np
import pytest

from tests.support import eventually, photo, pixels_of, saved
from tests.web.playground import (
    GREEN,
    HELD,
    LEFT_HALF,
    OTHER_TOKEN,
    PHONE,
    choose,
    downloaded,
    expect,
    finished,
    give_painter_its_inputs,
    held,
    jobs_on,
    log_in,
    pick_model,
    rerun,
)

MASK = "[aria-label='File for mask']"
LARGE = saved(np.zeros((520, 520, 3), np.uint8))
"""It runs as a job."""
INKED = """(canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((level, at) => at % 4 === 3 && level > 127).length * 4 / data.length;
}"""


def posts(page):
    return sum(method == "POST" and "/predictions/" in url for method, url in page.sent)


@pytest.fixture
def running(page, server, hold):
    """The page, with a job that is held in the network."""
    page.earlier_jobs = jobs_on(server)
    with page.expect_request("**/jobs/**"):
        choose(page, HELD, "long.png")
    held(server)
    return page


def still_finishes(page, hold):
    hold.unlink()
    finished(page, "long.png")
    assert posts(page) == 1 and pixels_of(downloaded(page)[1]).shape == (1040, 1040, 3)


# Jobs


def test_an_empty_file_leaves_the_job_running(running, hold):
    choose(running, b"", "empty.png")
    expect(running.get_by_role("alert")).to_contain_text("empty.png is empty")
    still_finishes(running, hold)


def test_a_duplicated_tab_leaves_the_job_to_the_first(running, hold):
    with running.expect_popup() as opening:  # which copies sessionStorage, as duplicating does
        running.evaluate("() => { window.open(location.href); }")
    log_in(twin := opening.value)
    expect(twin.locator("#status")).to_contain_text("long.png")
    pick_model(twin, "colours")
    finished(twin, "long.png")
    twin.close()
    running.reload()
    log_in(running)
    still_finishes(running, hold)
    expect(running.locator("#before")).to_be_visible()


def test_a_job_outlasts_another_token(running, hold):
    running.reload()
    log_in(running, OTHER_TOKEN)
    expect(running.get_by_role("alert")).to_contain_text("may belong to another token")
    expect(running.get_by_label("Token")).to_be_visible()
    running.reload()
    log_in(running)
    still_finishes(running, hold)


@pytest.mark.parametrize("action", ["cancel", "choose", "choose and reload"])
def test_a_job_that_is_left_while_the_server_is_away_is_stopped_later(running, server, action):
    def gone():
        running.wait_for_timeout(50)
        return jobs_on(server) == running.earlier_jobs

    running.route("**/jobs/**", lambda route: route.abort())
    running.context.set_offline(True)
    if action == "cancel":
        running.get_by_role("button", name="Cancel").click()
    else:
        running.get_by_label("Format").select_option("jpeg")
    expect(running.locator("#health")).to_contain_text("Offline")
    said = running.locator("#status").inner_text()
    running.context.set_offline(False)
    if "reload" in action:
        running.reload()
        log_in(running)
    running.unroute("**/jobs/**")
    assert eventually(gone, 30)
    assert said == "The job that you left will be stopped once the server answers."


@pytest.mark.parametrize("locked", [{}, PHONE], indirect=True, ids=["desktop", "phone"])
def test_a_slow_double_click_on_cancel_starts_nothing(running):
    button = running.get_by_role("button", name="Cancel")
    button.click()
    expect(running.locator("#status")).to_have_text("Cancelled.")
    running.mouse.down()
    running.mouse.up()
    running.wait_for_timeout(300)
    assert running.locator("#status").inner_text() == "Cancelled." and posts(running) == 1


# Masks


def open_brush(page):
    page.get_by_role("button", name="Paint mask").click()
    page.get_by_label("Brush size").fill("20")
    return page.get_by_role("application", name="Mask")


def dab(canvas, share):
    """On the diagonal."""
    box = canvas.bounding_box()
    canvas.click(position={"x": share * box["width"], "y": share * box["height"]})


def use_mask(page):
    """Says whether a quarter, a half and three quarters along the diagonal are marked."""
    with rerun(page):
        page.get_by_role("button", name="Use mask").click()
    return marked(page)


def marked(page):
    result = pixels_of(downloaded(page)[1])
    places = [(len(result) * n // 4, result.shape[1] * n // 4) for n in (1, 2, 3)]
    return [result[place].tolist() == [0, 255, 0] for place in places]


@pytest.fixture
def reloaded(page):
    """The page after a reload, with a mask that was painted before it."""
    give_painter_its_inputs(page)
    choose(page, LARGE)
    expect(page.locator("#frame")).to_have_css("aspect-ratio", "520 / 520")
    dab(open_brush(page), 0.25)
    assert use_mask(page) == [True, False, False]
    page.reload()
    log_in(page)
    finished(page)
    return page


def test_a_painted_mask_can_be_saved_after_a_reload_and_stays_with_its_photo(reloaded):
    _, mask = downloaded(reloaded, "Save mask")
    assert pixels_of(mask)[130, [130, 390], 0].tolist() == [255, 0]
    choose(reloaded, name="next.png")
    expect(reloaded.locator("#status")).to_have_text("The model also needs mask.")


def test_a_painted_mask_takes_more_strokes_after_a_reload(reloaded):
    dab(open_brush(reloaded), 0.75)
    assert use_mask(reloaded) == [True, False, True]


def test_choices_outlast_a_reload_without_a_job(page):
    give_painter_its_inputs(page)
    dab(open_brush(page), 0.5)
    use_mask(page)
    page.reload()
    log_in(page)
    page.get_by_role("button", name="Run again").click()
    finished(page)
    assert marked(page) == [False, True, False]


@pytest.mark.parametrize("key", ["Enter", "Escape"])
def test_a_key_does_not_discard_the_painting(page, key):
    give_painter_its_inputs(page)
    dab(open_brush(page), 0.5)
    page.get_by_label("Brush size").press(key)
    if key == "Enter":
        use_mask(page)
    finished(page)
    assert marked(page) == [False, True, False]


def test_strokes_can_be_undone_or_discarded(page):
    give_painter_its_inputs(page)
    canvas = open_brush(page)
    for share in 0.25, 0.5, 0.75:
        dab(canvas, share)
    page.get_by_role("button", name="Clear").click()
    page.get_by_role("button", name="Undo").click()
    page.keyboard.press("Control+z")
    assert use_mask(page) == [True, True, False]
    open_brush(page)
    page.get_by_role("button", name="Undo").click()
    assert use_mask(page) == [True, False, False]
    dab(open_brush(page), 0.5)
    page.get_by_role("button", name="Discard changes").click()
    dab(open_brush(page), 0.75)
    assert use_mask(page) == [True, False, True]


@pytest.mark.parametrize("locked", [PHONE], indirect=True)
def test_a_pinch_paints_nothing(page):
    give_painter_its_inputs(page)
    canvas, session = open_brush(page), page.context.new_cdp_session(page)
    box = canvas.bounding_box()

    def touch(kind, *shares):
        points = [
            {"x": box["x"] + share * box["width"], "y": box["y"] + 50, "id": number}
            for number, share in enumerate(shares)
        ]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})

    touch("Start", 0.1)
    touch("Move", 0.2)
    touch("End")
    painted = eventually(lambda: canvas.evaluate(INKED), 20)
    touch("Start", 0.5)
    touch("Start", 0.5, 0.7)
    touch("Move", 0.4, 0.9)
    touch("End")
    page.wait_for_timeout(200)
    assert canvas.evaluate(INKED) == pytest.approx(painted, rel=0.1)


def test_painting_goes_on_from_an_uploaded_mask(page):
    give_painter_its_inputs(page)
    choose(page, LEFT_HALF, "half.png", MASK)
    finished(page)
    canvas = open_brush(page)
    assert canvas.evaluate(INKED) == 0.5
    dab(canvas, 0.75)
    assert use_mask(page)[::2] == [True, True]


def test_the_brush_paints_on_the_next_photo_though_it_last_erased(page):
    give_painter_its_inputs(page)
    dab(open_brush(page), 0.25)
    page.get_by_label("Erase").check()
    use_mask(page)
    choose(page, name="next.png")
    expect(page.locator("#status")).to_have_text("The model also needs mask.")
    dab(open_brush(page), 0.5)
    assert use_mask(page) == [False, True, False]


def test_inputs_outlast_a_look_at_another_model(page):
    give_painter_its_inputs(page)
    page.get_by_role("checkbox", name="invert").check()
    choose(page, LEFT_HALF, "half.png", MASK)
    finished(page)
    for name in "colours", "painter":
        with rerun(page):
            pick_model(page, name)
    expected = photo()
    expected[:, :28] = pixels_of(GREEN)[0, 0]
    assert np.array_equal(pixels_of(downloaded(page)[1]), 255 - expected)
