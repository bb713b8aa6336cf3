"""Makes the manual's pictures. docs/internals/development.md lists what they may be made from."""

import io
import tempfile
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import pixserve
from tests.manual.pages import SHOWN
from tests.manual.reader import Reader
from tests.support import RLFN, ROOT, command, write
from tests.viewer import DATA
from tests.web.browser import chromium

IMAGES, PHOTOS, WEIGHTS = ROOT / "docs/images", DATA / "images/photos", DATA / "weights"
PORTRAIT, CAT = PHOTOS / "astronaut.png", PHOTOS / "chelsea.png"
SEGMENTER = WEIGHTS / "selfie_segmentation.tflite"
SIDE, GAP, LABEL = 280, 8, 28


def sheet(name, *rows):
    """Each row is a list of pictures with their labels."""
    size = len(rows[0]) * (SIDE + GAP) - GAP, len(rows) * (SIDE + LABEL)
    result = Image.new("RGB", size, "white")
    squares = np.uint8(255 - 50 * ((np.indices((SIDE, SIDE)) // 10).sum(0) % 2))
    for y, row in enumerate(rows):
        for x, (label, image) in enumerate(row):
            left, top = x * (SIDE + GAP), y * (SIDE + LABEL)
            image = image.convert("RGBA").resize((SIDE, SIDE), Image.Resampling.BICUBIC)
            result.paste(Image.fromarray(squares), (left, top + LABEL))
            result.paste(image, (left, top + LABEL), image)
            ImageDraw.Draw(result).text((left + 2, top + 5), label, "black", font_size=16)
    result.save(IMAGES / name, quality=88)


def enlargement(name, label, model, scale):
    """Of the cat, since upscale-x2 was trained on the portrait."""
    small = Image.open(CAT).convert("RGB").crop((100, 10, 380, 290))
    small = small.resize((SIDE // scale,) * 2, Image.Resampling.BICUBIC)
    sheet(name, [("Bicubic", small), (label, model(small))])


def styled(folder):
    for file in WEIGHTS.glob("style_*.tflite"):
        (folder / file.name).symlink_to(file)
    chain, style = write(folder / "painter.yaml", SHOWN["painter.yaml"]), PHOTOS / "coffee.png"
    painter, cat = pixserve.load(chain), Image.open(CAT)
    frames = [cat.crop((left, 0, left + 300, 300)) for left in (0, 75, 150)]
    sheet(
        "clip.jpg",
        [("A frame", frame) for frame in frames],
        [("Restyled", painter(frame, style_image=style)) for frame in frames],
    )
    faces = pixserve.load(chain, region="faces", face_detector=WEIGHTS / "yunet_n_dynamic.onnx")
    results = [faces(PORTRAIT, style_image=style, avatar=is_avatar) for is_avatar in (True, False)]
    labels = "The photo", "With avatar=true", "Without it"
    sheet("avatars.jpg", list(zip(labels, [Image.open(PORTRAIT), *results], strict=True)))


def cut_outs():
    model = pixserve.load(SEGMENTER, task="mask")
    row = [("The photo", Image.open(PORTRAIT)), ("cut-out.png", model(PORTRAIT))]
    sheet("cut-outs.jpg", [*row, ("passport.png", model(PORTRAIT, background="lightblue"))])


def caption(folder):
    small = Image.open(CAT).crop((75, 0, 375, 300)).resize((SIDE // 2,) * 2)
    model = pixserve.load("upscale-x2", handler=write(folder / "caption.py", SHOWN["caption.py"]))
    sheet("caption.jpg", [("The photo", small), ("The result", model(small))])


def findings(folder):
    Reader(folder).follow("sh", "python examples/beginner/pack.py broken.tar.gz")
    said = command("check", "broken.tar.gz", cwd=folder).stdout.splitlines()
    lines = [
        part for line in said for part in textwrap.wrap(line, 110, subsequent_indent="  ") or [""]
    ]
    lines = ["$ pixserve check broken.tar.gz", *lines]
    image = Image.new("L", (940, 20 * len(lines) + 24), 30)
    font = ImageFont.truetype("DejaVuSansMono.ttf", 13)
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((14, 12 + 20 * number), line, 235, font)
    image.save(IMAGES / "check.png", optimize=True)


def web_app(folder):
    reader = Reader(folder, lambda page: page.screenshot(path=IMAGES / "web-app.jpg", quality=88))
    Image.open(CAT).resize((240, 160)).save(folder / "photo.jpg", quality=95)
    with reader.servers:
        reader.follow_page(ROOT / "docs/recipes/web-app.md")


def playground():
    models = {"cut-out": {"model": SEGMENTER, "task": "mask"}}
    with pixserve.serve(models) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 720})
        page.goto(f"{server.url}/ui/")
        page.set_input_files("#file", PORTRAIT)
        page.wait_for_selector("#download")
        shot = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    shot.save(IMAGES / "playground.png", optimize=True)


if __name__ == "__main__":
    enlargement("upscaled.jpg", "upscale-x2", pixserve.load("upscale-x2"), 2)
    enlargement("rlfn.jpg", "RLFN", pixserve.load(RLFN, model_file=ROOT / "examples/rlfn.py"), 4)
    onnx = pixserve.load(WEIGHTS / "pytorch_super_resolution.onnx")
    enlargement("onnx.jpg", "The ONNX model", onnx, 3)
    cut_outs()
    for make in styled, caption, findings, web_app:
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch))
    playground()
