import struct

import imagecodecs
import numpy as np
import pytest
from packaging.version import Version
from PIL import Image, features

from tests.codec.files import cmyk_profile, distance, noise, read, saved, with_chunks, with_profile
from tests.viewer import through_profile

P3_POINTS = (0.3127, 0.3290, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
SRGB_POINTS = (0.3127, 0.3290, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
ADOBE_RGB = imagecodecs.cms_profile("adobergb")
GREY = imagecodecs.cms_profile("gray", gamma=1.8)
LINEAR = struct.pack(">I", 100000)


def chrm(points):
    return struct.pack(">8I", *(round(value * 1e5) for value in points))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.uint8, 1), (np.uint16, 32)])
@pytest.mark.parametrize(
    ("profile", "model"), [(ADOBE_RGB, "rgb"), (GREY, "gray")], ids=["rgb", "grey"]
)
def test_a_profile_is_applied_at_the_files_depth(profile, model, dtype, tolerance):
    samples = noise(16, 16, 3 if model == "rgb" else 1, dtype=dtype).squeeze()
    picture = read(with_profile(imagecodecs.png_encode(samples), profile))
    error = np.abs(picture.rgb.astype(int) - through_profile(samples, profile, model))
    assert np.quantile(error, 0.99) <= tolerance


def test_a_parametric_curve_is_followed_at_16_bits():
    srgb = imagecodecs.cms_profile("srgb")
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    samples = noise(16, 16, 3, dtype=np.uint16)
    picture = read(with_profile(imagecodecs.png_encode(samples), swapped))
    assert distance(picture.rgb, samples[..., ::-1]) <= 64


@pytest.mark.skipif(
    Version(features.version("littlecms2")) < Version("2.18"),
    reason="Pillow's Little CMS is older than the reference's, and differs on this table",
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.uint8, 2), (np.uint16, 400)])
def test_a_cmyk_profile_is_applied(dtype, tolerance):
    inks = noise(16, 16, 4, dtype=dtype)
    data = imagecodecs.tiff_encode(inks, photometric="separated", iccprofile=cmyk_profile())
    picture = read(data)
    error = np.abs(picture.rgb.astype(int) - through_profile(inks, cmyk_profile(), "cmyk"))
    assert np.quantile(error, 0.95) <= tolerance
    assert (picture.rgb.astype(int) % 257 != 0).mean() > 0.25


@pytest.mark.parametrize(
    "profile",
    [b"secret\n", ADOBE_RGB[:200], GREY, cmyk_profile()],
    ids=["text", "cut", "grey", "cmyk"],
)
def test_an_unusable_profile_is_noted_and_ignored(profile):
    samples = noise(4, 4, 3)
    picture = read(with_profile(saved(samples, "PNG"), profile))
    assert distance(picture.rgb, samples) == 0
    assert picture.notes["Profile"].startswith("ignored: the ICC profile is")


@pytest.mark.parametrize(
    "chunks",
    [
        {"gAMA": struct.pack(">I", 45455)},
        {"gAMA": struct.pack(">I", 45455), "cHRM": chrm(SRGB_POINTS)},
        {"gAMA": struct.pack(">I", 45455), "cHRM": bytes(32)},
        {"gAMA": bytes(4)},
        {"gAMA": LINEAR, "sRGB": b"\0"},
        {"gAMA": LINEAR, "cICP": bytes([1, 13, 0, 1])},
        {"cHRM": chrm(P3_POINTS)},
    ],
)
def test_png_chunks_that_mean_srgb_change_no_bit(chunks):
    samples = noise(8, 8, 3, dtype=np.uint16)
    assert distance(read(with_chunks(imagecodecs.png_encode(samples), **chunks)).rgb, samples) == 0


@pytest.mark.parametrize(
    ("chunks", "stored", "shown"),
    [
        ({"gAMA": LINEAR}, (128, 128, 128), (188, 188, 188)),
        # sRGB's red, in Display P3.
        ({"cICP": bytes([12, 13, 0, 1])}, (234, 51, 35), (255, 0, 0)),
        ({"gAMA": LINEAR, "cHRM": chrm(P3_POINTS)}, (210, 8, 4), (255, 0, 0)),
    ],
)
def test_png_chunks_that_mean_something_else_are_honoured(chunks, stored, shown):
    data = with_chunks(saved(Image.new("RGB", (1, 1), stored), "PNG"), **chunks)
    assert distance(read(data).rgb[0, 0], shown) <= 2


def test_avif_primaries_are_honoured():
    data = saved(Image.new("RGB", (8, 8), (234, 51, 35)), "AVIF", quality=100)
    start = data.index(b"colrnclx") + 8
    assert distance(read(data[:start] + b"\0\x0c" + data[start + 2 :]).rgb[0, 0], (255, 0, 0)) < 12


def test_hdr_is_noted():
    data = with_chunks(saved(noise(2, 2, 3), "PNG"), cICP=bytes([9, 16, 0, 1]))
    assert "HDR" in read(data).notes["Profile"]
