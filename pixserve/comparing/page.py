"""One HTML file, with no script, that shows the most different results side by side."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..handlers.errors import FileError
from ..handlers.host.files import write_atomically, writing
from ..handlers.images.picture import Picture
from .scores import IDENTICAL, planes
from .table import caption, figure, summary

MOST_PICTURES = 12
_WHOLE, _DETAIL, _ROWS = 640, 96, 256
"""The longest side of a whole picture, the side of a detail, and the rows of a band."""
_START = '<!doctype html>\n<meta name="generator" content="pixserve compare">\n'
_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>pixserve compare</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 88rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 2.5rem 0 0 }
p, figcaption { opacity: .75; margin: .3rem 0 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .3rem .8rem; text-align: right; border-bottom: 1px solid #8884 }
th:first-child { text-align: left; padding-left: 0 }
.row { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr); gap: .5rem }
figure { margin: 0; display: grid; grid-row: span 3; grid-template-rows: subgrid }
img { display: block; width: 100%;
  background: repeating-conic-gradient(#ccc 0 25%, #fff 0 50%) 0 0 / 16px 16px }
.whole { position: relative }
.whole i { position: absolute; outline: 2px solid #fc0; box-shadow: 0 0 0 3px #0008 }
.detail { image-rendering: pixelated }
</style>
<h1>pixserve compare</h1>
"""


def check_place(path: Path) -> None:
    """Only an earlier page is replaced."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise FileError(f"{path} is a folder. Name the page's file, as in -o compare.html.")
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_START)) not in {b"", _START.encode()}:
                    raise FileError(f"The page would overwrite {path}. Choose another -o.")


def write(
    path: Path, report: Mapping[str, Any], pictures_of: Callable[[str], dict[str, Picture]]
) -> None:
    heading, *rows = summary(report)
    parts = [_START, _HEAD, '<div class="scroll"><table><tr>', _tags("th", heading)]
    parts += [f"<tr>{_tags('th', row[:1])}{_tags('td', row[1:])}" for row in rows]
    shown = [
        row for row in report["pictures"][:MOST_PICTURES] if row["between"]["psnr"] < IDENTICAL
    ]
    order = "The most different come first, each with the detail in which A and B differ most."
    parts += ["</table></div>", _tags("p", [caption(report), order if shown else "All are equal."])]
    parts += [_section(row, pictures_of(row["input"])) for row in shown]
    if report["failed"]:
        failures = (f"{name}: {error}" for name, error in report["failed"].items())
        parts.append(f"<h2>Not compared</h2><ul>{_tags('li', failures)}</ul>")
    with write_atomically(path) as file:
        file.write("".join(parts).encode(errors="backslashreplace"))


def _section(row: Mapping[str, Any], pictures: dict[str, Picture]) -> str:
    gaps = _gaps(pictures["A"], pictures["B"])
    most = max(1, gaps.getextrema()[1])  # type: ignore[type-var]
    heat = ImageOps.colorize(gaps.point(lambda gap: 255 * gap / most), "black", "#ffc", "#d23")
    images = {
        f"{label} {_scores(row.get(label.lower(), {}))}": picture.to_pil()
        for label, picture in pictures.items()
    }
    images[f"Difference, up to {most} of 255"] = heat
    box = _most_different(gaps)
    return (
        _tags("h2", [row["input"]])
        + _tags("p", [f"A against B {_scores(row['between'])}"])
        + f'<div class="row">{"".join(_figure(*each, box) for each in images.items())}</div>\n'
    )


def _scores(scores: Mapping[str, Any]) -> str:
    if "psnr" not in scores:
        return ""
    ssim = f" · SSIM {figure('ssim', scores['ssim'])}" * (scores["ssim"] is not None)
    return f"· PSNR {figure('psnr', scores['psnr'])}{ssim}"


def _gaps(first: Picture, second: Picture) -> Image.Image:
    """Each pixel's largest difference in any channel."""
    has_alpha = first.alpha is not None or second.alpha is not None
    gaps = np.empty((first.height, first.width), np.uint8)
    for rows in (slice(top, top + _ROWS) for top in range(0, first.height, _ROWS)):
        difference = planes(first, rows, has_alpha) - planes(second, rows, has_alpha)
        gaps[rows] = np.abs(difference).max(axis=0).round()
    return Image.fromarray(gaps)


def _most_different(gaps: Image.Image) -> tuple[int, int, int, int]:
    step = _DETAIL // 4
    means = np.asarray(gaps.convert("F").reduce(step))
    row, column = np.unravel_index(means.argmax(), means.shape)
    width, height = min(_DETAIL, gaps.width), min(_DETAIL, gaps.height)
    left = int(np.clip(column * step + (step - width) // 2, 0, gaps.width - width))
    top = int(np.clip(row * step + (step - height) // 2, 0, gaps.height - height))
    return left, top, left + width, top + height


def _figure(title: str, image: Image.Image, box: tuple[int, int, int, int]) -> str:
    left, top, right, bottom = (100 * np.array(box) / (image.size * 2)).round(2)
    frame = f"left:{left}%;top:{top}%;width:{right - left:.2f}%;height:{bottom - top:.2f}%"
    detail = _uri(image.crop(box), lossless=True)
    image.thumbnail((_WHOLE, _WHOLE))
    title = escape(title.strip())
    return (
        f"<figure><figcaption>{title}</figcaption>"
        f'<div class="whole"><img alt="{title}" src="{_uri(image, quality=90)}">'
        f'<i style="{frame}"></i></div><img class="detail" alt="Detail" src="{detail}"></figure>'
    )


def _uri(image: Image.Image, **options: Any) -> str:
    image.save(file := io.BytesIO(), "WEBP", method=1, **options)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def _tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
