"""Drives the playground as a user does, and knows the models that its tests serve."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import requests

from pixserve.archiver.model import resolve
from tests.support import eventually, one_weight_model, photo, pixels_of, saved, write
from tests.web.models import LABELS, TOKEN

expect = pytest.importorskip("playwright.sync_api").expect
in_firefox_too = pytest.mark.parametrize(
    "browser", ["chromium", pytest.param("firefox", marks=pytest.mark.slow)], indirect=True
)

OTHER_TOKEN = "another-token-for-the-web"
PNG = saved(photo())
GREEN = saved(np.full((9, 9, 3), (0, 255, 0), np.uint8))
LEFT_HALF = saved(np.uint8(255) * (np.indices((40, 56))[1] < 28))
HELD_PIXELS = np.full((520, 520, 3), 201, np.uint8)
HELD = saved(HELD_PIXELS)
STEPS = [np.full((48, 64, 3), 10 + 12 * number, np.uint8) for number in range(20)]
TIMEOUT_MS = 60_000
PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "color_scheme": "dark"}
GIVE = """(target, [type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${type}.png`));
    const options = { dataTransfer: data, clipboardData: data, bubbles: true };
    target.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""
LEVELS_SHOWN = """() => ["before", "after"].map((id) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(document.getElementById(id), 0, 0, 1, 1);
    return context.getImageData(0, 0, 1, 1).data[1];
})"""
_PLAIN = {"runtime": "torch", "precision": "fp32", "range": "0..1", "device": "cpu"}
_HELD = """
    import pathlib, time
    HOLD, LAYER = pathlib.Path({hold!r}), torch.nn.Identity()
"""
# A picture whose first level is 201 stays in the network, and can be cancelled there. The
# network must not write to the file that holds it, or it could put back one that was just removed.
_TWICE = """
    while HOLD.exists() and round(255 * float(image[0, 0, 0, 0])) == 201:
        HOLD.with_name("held").touch()
        time.sleep(0.01)
        LAYER(image)
    return torch.nn.functional.interpolate(image * self.gain, scale_factor=2)
"""
_PAINTER = """
    from typing import Literal
    import torch

    class Painter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(1))

        def forward(self, image, mask, style, amount=1.0, invert=False, note="",
                    channel: Literal["all", "red"] = "all"):
            colour = style.mean((2, 3), keepdim=True) * self.gain / (1 + len(note))
            image = image + (colour - image) * mask * amount
            image = torch.cat([image[:, :1]] * 3, 1) if channel == "red" else image
            return 1 - image if invert else image
"""


def models(folder, *names, fill="white"):
    """`twice` enlarges, `colours` names the channels, and `painter` fills a mask with a colour."""

    def twice():
        top = _HELD.format(hold=str(folder / "hold"))
        return *one_weight_model(folder / "twice", _TWICE, top), {}

    def colours():
        body = "return image.mean((2, 3)).repeat(1, 4) * self.gain"
        labels = [*LABELS, *(f"another label with many words, number {n}" for n in range(9))]
        settings = {"labels": labels, "input_size": "8x8", "top_k": 12, "range": "0..1"}
        return *one_weight_model(folder / "colours", body), settings

    def painter():
        inputs = {"amount": {"min": 0, "max": 1}, "note": {"kind": "text"}, "mask": {"fill": fill}}
        weights = one_weight_model(folder / "painter")[0]
        return weights, write(folder / "painter/painter.py", _PAINTER), {"inputs": inputs}

    makers = {"twice": twice, "colours": colours, "painter": painter}
    return [
        resolve(weights, folder, name=name, model_file=code, settings=_PLAIN | settings)
        for name in names
        for weights, code, settings in [makers[name]()]
    ]


@contextmanager
def opened(browser, url, **options):
    """The page must raise no error, stay on its server, and keep within its policy."""
    expect.set_options(timeout=TIMEOUT_MS)
    with browser.new_context(ignore_https_errors=True, **options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page, faults = context.new_page(), []
        page.sent = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: page.sent.append((sent.method, sent.url)))
        page.goto(url)
        yield page
    origin = "/".join(url.split("/")[:3])
    assert not faults, faults
    assert all(
        each.removeprefix("blob:").startswith(origin) and TOKEN not in each for _, each in page.sent
    )


def log_in(page, token=TOKEN):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def pick_model(page, name):
    page.get_by_role("combobox", name="Model").select_option(name)


def choose(page, content=PNG, name="photo.png", box="#file"):
    page.set_input_files(box, {"name": name, "mimeType": "", "buffer": content})


def finished(page, name="photo.png"):
    expect(page.locator("#status")).to_contain_text(f"Finished {name} in")


def downloaded(page, name="Download"):
    link = page.get_by_role("link", name=name)
    if folder := getattr(page.context.browser, "downloads", None):
        link.click()
        # Until it is whole, it is an empty file beside one that ends in .part.
        eventually(lambda: [file.stat().st_size > 0 for file in folder.iterdir()] == [True])
        (file,) = folder.iterdir()
        content = file.read_bytes()
        file.unlink()
        return file.name, content
    with page.expect_download() as download:
        link.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


@contextmanager
def rerun(page):
    """Waits for the result of the run that the block starts."""
    earlier = page.locator("#download").get_attribute("href")
    yield
    expect(page.locator("#download")).not_to_have_attribute("href", earlier or "")
    expect(page.locator("#download")).to_be_visible()


def give_painter_its_inputs(page, name="photo.png"):
    pick_model(page, "painter")
    choose(page, name=name)
    expect(page.locator("#status")).to_have_text("The model also needs mask and style.")
    page.get_by_role("button", name="style Drop").evaluate(GIVE, ["drop", list(GREEN)])
    expect(page.locator("#status")).to_have_text("The model also needs mask.")


def snippets(page, server, folder):
    """For each language, a function that runs the page's code in this folder with a token."""
    trust = ("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
    variables = os.environ | dict.fromkeys(trust, str(server.certificate))
    programs = {"curl": ["sh"], "Python": [sys.executable, "-"], "JavaScript": ["node", "-"]}
    for language, program in programs.items():
        page.get_by_role("radio", name=language).check()
        code = page.locator("#shell pre:visible").text_content()
        assert TOKEN not in code

        def run(token=TOKEN, code=code, program=program):
            given = {"cwd": folder, "env": variables | {"PIXSERVE_TOKEN": token}}
            return subprocess.run(program, input=code.encode(), capture_output=True, **given)

        yield run


def held(server):
    """Waits until a picture is held in the network."""
    mark = server.hold.with_name("held")
    mark.unlink(missing_ok=True)
    eventually(mark.exists)


def jobs_on(server):
    lines = requests.get(f"{server.metrics_url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("PixserveJobs{"))


def is_inside(inner, outer):
    inner, outer = inner.bounding_box(), outer.bounding_box()
    return all(
        outer[start] - 1 <= inner[start]
        and inner[start] + inner[size] <= outer[start] + outer[size] + 1
        for start, size in (("x", "width"), ("y", "height"))
    )


def seen(locator):
    return pixels_of(locator.screenshot())[..., :3].astype(int)
