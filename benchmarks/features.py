"""What each feature costs round a network that changes nothing, beside a plain way to get the same.

scripts/bench features [--sizes 2000x1500 ...] [--through http python run] [--only TEXT ...]

The plain way is a few lines of Pillow in this process, at pixserve's own quality. Where Pillow has
nothing like a feature, it is pixserve without that feature.
"""

import argparse
import base64
import io
import json
import os
import tempfile
from bisect import bisect_right
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageFilter, ImageOps, ImageSequence

import pixserve
from benchmarks.harness import DATA, interleaved, post, seconds
from pixserve.handlers.host.machine import cpu_name, usable_cores
from tests.support import one_weight_model

LANCZOS = Image.Resampling.LANCZOS
SAVING = {
    "jpeg": {"quality": 90, "subsampling": "4:4:4"},
    "webp": {"quality": 90},
    "png": {"compress_level": 1},
    "avif": {"quality": 90, "subsampling": "4:4:4", "speed": 8},
    "tiff": {"compression": "tiff_adobe_deflate"},
}
FILES_A_RUN = 8


class Case(NamedTuple):
    file: str
    options: dict
    plain: object = None
    """What Pillow does between opening and saving, or the name of the case to compare with."""


def to_width(image, width):
    return image.resize((width, round(image.height * width / image.width)), LANCZOS)


def to_srgb(image):
    profile = io.BytesIO(image.info["icc_profile"])
    return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"))


def trimmed(image):
    return image.crop(image.getbbox())


def contained(image):
    return ImageOps.pad(trimmed(image), **SIZED)


def on_white(image):
    return over(contained(image), white)


def white(image):
    return Image.new("RGB", image.size, "white")


def blurred(image):
    return image.convert("RGB").filter(ImageFilter.GaussianBlur(0.02 * max(image.size)))


def scene(image):
    return ImageOps.fit(Image.open(SCENE), image.size, LANCZOS)


def over(image, behind):
    (canvas := behind(image)).paste(image, mask=image)
    return canvas


def on_its_blur(image):
    canvas, shown = blurred(ImageOps.fit(image, **SIZED)), ImageOps.contain(image, **SIZED)
    canvas.paste(shown, (0, (canvas.height - shown.height) // 2))
    return canvas


def halving(image, format, most_bytes):
    def size(quality):
        image.save(file := io.BytesIO(), format, quality=quality)
        return file.tell()

    bisect_right(range(1, 101), most_bytes, key=size)


SCENE = DATA / "images/photos/rocket.jpg"
SIZED, SQUARE = (
    {"size": (1000, 1000), "method": LANCZOS},
    {"output_width": 1000, "output_height": 1000},
)
CONTAINED, WHITE = SQUARE | {"fit": "contain"}, {"background": "white"}
JPEG, PNG = {"format": "jpeg"}, {"format": "png"}
CASES = {
    "JPEG to JPEG": Case("jpeg", JPEG),
    "output_width=800": Case("jpeg", JPEG | {"output_width": 800}, partial(to_width, width=800)),
    "max_side=400": Case("jpeg", JPEG | {"max_side": 400}, partial(to_width, width=400)),
    "JPEG to WebP": Case("jpeg", {"format": "webp"}),
    "GIF to GIF": Case("gif", {"format": "gif"}),
    "Display P3": Case("p3", JPEG, "JPEG to JPEG"),
    "Display P3 to PNG": Case("p3", PNG, "JPEG to PNG"),
    "JPEG to PNG": Case("jpeg", PNG),
    "PNG to PNG": Case("png", PNG),
    "PNG with alpha": Case("alpha", PNG),
    "alpha to JPEG": Case("alpha", JPEG, lambda image: image.convert("RGB")),
    "alpha, max_side=400": Case("alpha", PNG | {"max_side": 400}, partial(to_width, width=400)),
    "16 bits": Case("deep", PNG, "PNG to PNG"),
    "turned by EXIF": Case("turned", JPEG, ImageOps.exif_transpose),
    "grey JPEG": Case("grey", JPEG, lambda image: image.convert("RGB")),
    "progressive JPEG": Case("progressive", JPEG),
    "CMYK JPEG": Case("cmyk", JPEG, lambda image: image.convert("RGB")),
    "WebP to JPEG": Case("webp", JPEG),
    "TIFF to JPEG": Case("tiff", JPEG),
    "BMP to JPEG": Case("bmp", JPEG),
    "AVIF to JPEG": Case("avif", JPEG),
    "strength=0.5": Case("jpeg", JPEG | {"strength": 0.5}, lambda i: Image.blend(i, i, 0.5)),
    "output_scale=2": Case("jpeg", JPEG | {"output_scale": 2}, lambda i: to_width(i, 2 * i.width)),
    "metadata=keep": Case("turned", JPEG | {"metadata": "keep"}, "turned by EXIF"),
    "fit=cover": Case("jpeg", JPEG | SQUARE | {"fit": "cover"}, partial(ImageOps.fit, **SIZED)),
    "fit=contain": Case("jpeg", JPEG | CONTAINED | WHITE, partial(ImageOps.pad, **SIZED)),
    "contain, blur": Case("jpeg", JPEG | CONTAINED | {"background": "blur"}, on_its_blur),
    "trim": Case("alpha", PNG | {"trim": True}, trimmed),
    "trim, contain": Case("alpha", PNG | CONTAINED | {"trim": True}, contained),
    "trim, contain, white": Case("alpha", JPEG | CONTAINED | WHITE | {"trim": True}, on_white),
    "background=white": Case("alpha", JPEG | WHITE, partial(over, behind=white)),
    "background=blur": Case("alpha", JPEG | {"background": "blur"}, partial(over, behind=blurred)),
    "background picture": Case("alpha", JPEG | {"background": SCENE}, partial(over, behind=scene)),
    "target_bytes, JPEG": Case("jpeg", JPEG | {"target_bytes": 60_000}),
    "target_bytes, WebP": Case("jpeg", {"format": "webp", "target_bytes": 40_000}),
    "JPEG to AVIF": Case("jpeg", {"format": "avif"}),
    "JPEG to TIFF": Case("jpeg", {"format": "tiff"}),
    "GIF to WebP": Case("gif", {"format": "webp", "quality": 90}),
}


def photo(width, height):
    """It has a camera's grain, without which every codec would have an easy time."""
    with Image.open(DATA / "images/photos/coffee.png") as source:
        pixels = np.array(source.convert("RGB").resize((width, height), LANCZOS))
    grain = np.random.default_rng(0).normal(0, 2, (height, width, 1))
    return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def file_of(kind, size):
    image, file = photo(*size), io.BytesIO()
    if kind == "gif":
        wide = photo(320 + 4 * 24, 240)
        first, *rest = (wide.crop((4 * n, 0, 4 * n + 320, 240)).quantize() for n in range(24))
        first.save(file, "GIF", save_all=True, append_images=rest, duration=40)
    elif kind == "deep":
        return imagecodecs.png_encode(np.array(image).astype(np.uint16) * 257, level=1)
    elif kind == "alpha":
        disc = Image.radial_gradient("L").resize(size).point(lambda level: 8 * (160 - level))
        Image.merge("RGBA", [*image.split(), disc]).save(file, "PNG")
    elif kind in {"png", "webp", "tiff", "bmp", "avif"}:
        image.save(file, kind, **{"speed": 10} if kind == "avif" else {})
    else:
        (exif := Image.Exif())[274] = 6
        phone = pillow_heif.open_heif(DATA / "images/heic/arrow.heic").info["icc_profile"]
        more = {"turned": {"exif": exif}, "progressive": {"progressive": True}}
        more["p3"] = {"icc_profile": phone}
        image = image.convert({"grey": "L", "cmyk": "CMYK"}.get(kind, "RGB"))
        image.save(file, "JPEG", quality=90, **more.get(kind, {}))
    return file.getvalue()


def by_pillow(case, body):
    format, image = case.options["format"], Image.open(io.BytesIO(body))
    if case.file == "gif":
        image, *rest = (frame.convert("RGB") for frame in ImageSequence.Iterator(image))
        image.save(io.BytesIO(), format, save_all=True, append_images=rest, quality=90)
    elif most_bytes := case.options.get("target_bytes"):
        halving(image, format, most_bytes)
    else:
        (case.plain(image) if case.plain else image).save(io.BytesIO(), format, **SAVING[format])


def through_http(model, stack):
    url = stack.enter_context(pixserve.serve({"same": model}, port=0)).prediction_url()

    def call(case, body):
        options = dict(case.options)
        if isinstance(options.get("background"), Path):
            files = {"image": body, "background": options.pop("background").read_bytes()}
            body = json.dumps({k: base64.b64encode(v).decode() for k, v in files.items()}).encode()
        return seconds(lambda: post(f"{url}?{urlencode(options)}", body))

    return call


def through_python(model, stack):
    """The caller saves the image, so that part is Pillow's on both sides."""
    loaded, folder = (
        pixserve.load(**model),
        Path(stack.enter_context(tempfile.TemporaryDirectory())),
    )

    def call(case, body):
        format = (options := dict(case.options)).pop("format")
        if case.file != "gif":
            image = loaded(body, **options)
            image = image.convert("RGB") if (image.mode, format) == ("RGBA", "jpeg") else image
            return image.save(io.BytesIO(), format, **SAVING[format])
        (folder / "in.gif").write_bytes(body)
        return loaded.convert(folder / "in.gif", folder / f"out.{format}", **options)

    return lambda case, body: seconds(lambda: call(case, body))


def through_run(model, stack):
    """The time for each further file, which leaves the model's loading out."""
    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def run(case, body, files):
        folder = Path(tempfile.mkdtemp(dir=root))
        for number in range(files):
            (folder / f"{number}.{'gif' if case.file == 'gif' else 'png'}").write_bytes(body)
        given = model | case.options
        return seconds(lambda: pixserve.run(inputs=folder, output=f"{folder}-out/", **given))

    return lambda *given: (run(*given, 1 + FILES_A_RUN) - run(*given, 1)) / FILES_A_RUN


WAYS = {"http": through_http, "python": through_python, "run": through_run}


def compare(name, size, ways, rounds):
    case = CASES[name]
    body, cells = file_of(case.file, size), []
    for way, timed in ways.items():
        if way == "python" and "target_bytes" in case.options:  # it makes no file
            continue
        if isinstance(case.plain, str):
            plain = partial(timed, other := CASES[case.plain], file_of(other.file, size))
        else:
            plain = partial(seconds, partial(by_pillow, case, body))
        sides = {"ours": partial(timed, case, body), "plain": plain}
        interleaved(sides, 1)
        ours, theirs = interleaved(sides, rounds).values()
        cells.append(f"{way} {1000 * ours:6.1f} ms {ours / theirs:5.2f}x")
    against = case.plain if isinstance(case.plain, str) else "Pillow"
    print(f"  {name:<20} {'   '.join(cells)}   of {against}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["2000x1500", "640x427"])
    parser.add_argument("--through", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--only", nargs="+", default=[""], help="a part of a case's name")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores of {cpu_name()}; medians of {arguments.rounds} turns")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.environ["PIXSERVE_CACHE"] = folder
        weights, code = one_weight_model(Path(folder))
        model = {"model": weights, "model_file": code, "range": "0..1"}
        ways = {way: WAYS[way](model, stack) for way in arguments.through}
        for size in arguments.sizes:
            print(size)
            for name in CASES:
                if any(part in name for part in arguments.only):
                    compare(name, tuple(map(int, size.split("x"))), ways, arguments.rounds)


if __name__ == "__main__":
    main()
