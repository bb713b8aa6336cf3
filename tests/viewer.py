"""What a colour-managed viewer shows for a file. Shares no code with pixserve.

PNG comes from libpng, deep TIFF from libtiff and colour from Little CMS, all through imagecodecs.
The rest comes from `Image.open` and pillow-heif.
"""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")
CASES = DATA.with_name("cases")
needs_cases = pytest.mark.skipif(not CASES.is_dir(), reason="needs the files in ../shared/cases")


def valid_images(root):
    """Every image under `root` (the `images` folder) that a viewer can show."""
    files = (path for path in Path(root).rglob("*.*") if path.is_file())
    return sorted(
        path for path in files if path.suffix != ".md" and "corrupt" not in path.parent.name
    )


def as_viewed(path, exact=False):
    """H×W×4 uint8: upright, sRGB, straight alpha."""
    samples, info = _stored(Path(path))
    samples = np.atleast_3d(samples)
    samples = samples.astype(np.float32) / np.iinfo(samples.dtype).max
    has_alpha = samples.shape[2] in (2, 4)
    colour = samples[..., :-1] if has_alpha else samples
    alpha = samples[..., -1] if has_alpha else np.ones(samples.shape[:2], np.float32)
    if info.get("premultiplied"):
        colour = np.minimum(colour / np.maximum(alpha, 1e-9)[..., None], 1)
    colour = np.broadcast_to(colour, (*alpha.shape, 3))
    if info.get("icc_profile"):
        deep = np.rint(colour * 65535).astype(np.uint16)
        colour = through_profile(deep, info["icc_profile"], exact=exact) / np.float32(65535)
    elif "srgb" not in info and abs(info.get("gamma", 0.45455) - 0.45455) > 0.02:
        light = colour ** (1 / info["gamma"])
        colour = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return np.rint(np.dstack([colour, alpha]) * 255).astype(np.uint8)


def through_profile(samples, profile, model="rgb", exact=False):
    """Little CMS's conversion to sRGB, in the samples' own type."""
    return imagecodecs.cms_transform(
        np.ascontiguousarray(samples),
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace=model,
        outcolorspace="rgb",
        # Unoptimised is exact, and too slow for a whole photo.
        flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE if exact or samples.size < 1e6 else 0,
    )


def assert_looks_like(actual, path):
    """`actual` is H×W×4 uint8. Colour counts as far as it is visible."""
    expected = as_viewed(path)
    assert actual.dtype == np.uint8
    assert actual.shape == expected.shape, f"{path}: {actual.shape}, not {expected.shape}"
    error = np.maximum(actual, expected) - np.minimum(actual, expected)
    assert error[..., 3].max() <= 1, f"{path}: alpha is off by {error[..., 3].max()}"
    seen = error[..., :3] * (expected[..., 3:] / np.float32(255))
    assert seen.mean() <= 0.5, f"{path}: colour is off by {seen.mean():.2f} on average"
    # Colour engines differ by a few levels at the edge of the gamut.
    assert (seen > 3).mean() <= 0.001, f"{path}: colour is off by up to {seen.max():.0f}"


def _stored(path):
    data = path.read_bytes()
    if path.suffix in (".heic", ".heif"):
        heif = pytest.importorskip("pillow_heif").open_heif(path, convert_hdr_to_8bit=False)
        return np.asarray(heif), heif.info
    image = Image.open(io.BytesIO(data))
    if image.format == "TIFF" and image.tag_v2.get(258, (1,))[0] == 16:
        premultiplied = image.tag_v2.get(338) == (1,)
        return imagecodecs.tiff_decode(data), {**image.info, "premultiplied": premultiplied}
    if image.format == "PNG" and image.getexif().get(274, 1) == 1:
        return imagecodecs.png_decode(data), image.info
    return np.asarray(ImageOps.exif_transpose(image).convert("RGBA")), image.info
